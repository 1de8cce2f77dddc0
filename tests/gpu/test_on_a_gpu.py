"""What is compiled only elsewhere, run for real by `pytest -m gpu`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.formats.mxfp8 import MXFP8
from jaxprec.formats.mxfp8.native import plain
from jaxprec.hardware.gpus import gpu_generation
from jaxprec.ops import kernels
from jaxprec.ops.fused_attention import width_obstacle
from support import (
    BF16,
    MATRIX_PRODUCT,
    assert_within_bf16_step,
    f64,
    normal,
    raw_bytes,
    relative_error,
    with_gradients,
)
from support import mxfp8_reference as reference
from support.projection import assert_split_equals_plain
from support.training import dna_batch, tiny_deepseek, tiny_llama, tiny_nemotron

pytestmark = [pytest.mark.gpu, pytest.mark.optimized, pytest.mark.usefixtures("gpu")]
product = functools.partial(jp.mxfp8.dot_general, dimension_numbers=MATRIX_PRODUCT)


@pytest.fixture(params=MXFP8.backends)
def backend(request, gpu):
    if reason := MXFP8.backends[request.param].obstacle(jax.devices()[0]):
        pytest.skip(reason)
    with jp.mxfp8.use_backend(request.param):
        yield MXFP8.backends[request.param]


def needs(kernel):
    if reason := kernels.obstacle(kernel, jax.devices()[0]):
        pytest.skip(reason)


@pytest.mark.parametrize("case", ["normal", "wide", "zeros", "boundary", "tiny", "huge"])
def test_bytes_are_the_golden_ones(backend, case):
    x = jnp.asarray(reference.TE[f"{case}/x"].view(BF16))
    results = [backend.quantize(x, "x", stored=True)]
    if backend.name != "portable":
        padded = jnp.pad(x, [(0, -size % 128) for size in x.shape])
        results.append(map(plain, backend.quantize_joined(jnp.split(padded, 2, axis=1))))
    for layouts in results:
        for q, name in zip(layouts, ("row", "col"), strict=True):
            for found, part in [(q.data, "q"), (q.scale, "scale")]:
                golden = reference.TE[f"{case}/{name}_{part}"]
                found = raw_bytes(found)[: golden.shape[0], : golden.shape[1]]
                np.testing.assert_array_equal(found, golden)


def test_the_product_and_its_gradients_are_the_golden_ones(backend):
    golden = reference.DENSE
    results = with_gradients(product, golden["x"], golden["w"], cotangent=golden["dy"])
    for result, name in zip(results, ("y", "dx", "dw"), strict=True):
        assert_within_bf16_step(result, golden[name])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_input_comes_out_non_finite(backend, poison):
    y = product(normal(0, (50, 70), BF16).at[3, 5].set(poison), normal(1, (70, 9), BF16) * 1e-6)
    assert not np.isfinite(f64(y[3])).any()


@pytest.mark.parametrize("factor", [1 / 64, 1 / 72])
def test_the_lean_backward_equals_the_plain_one(backend, factor):
    assert_split_equals_plain([256, 96, 128], factor, rows=256)


def test_experts_agree_with_portable_and_empty_ones_get_zero(backend):
    x, w, dy = (
        normal(0, (700, 200), BF16),
        normal(1, (5, 200, 72), BF16),
        normal(2, (700, 72), BF16),
    )

    def run(sizes):
        return with_gradients(lambda *xs: jp.grouped_dot(*xs, sizes, "mxfp8"), x, w, cotangent=dy)

    run(jnp.full(5, 140))  # So that the buffers are dirty.
    actual = run(sizes := jnp.array([0, 530, 0, 128, 7]))
    np.testing.assert_array_equal(f64(actual[2])[[0, 2]], 0)
    with jp.mxfp8.use_backend("portable"):
        assert relative_error(actual, run(sizes)) < 2**-8


@pytest.mark.parametrize("kernel", ["te", "cudnn"])
@pytest.mark.parametrize(
    ("causal", "width", "documents"), [(True, 192, 3), (False, 128, 3), (True, 128, 40)]
)
def test_fused_attention_keeps_documents_apart(kernel, causal, width, documents):
    needs(kernel)
    if reason := width_obstacle(kernel, gpu_generation(jax.devices()[0]), width, 128):
        pytest.skip(reason)
    segments = np.sort(np.random.default_rng(0).integers(0, documents + 1, (2, 256)))[:, ::-1]
    shapes = [(4, width), (2, width), (2, 128), (4, 128)]
    *qkv, dy = (normal(seed, (2, 256, *shape), BF16) for seed, shape in enumerate(shapes))
    core, results = functools.partial(jp.nn.AttentionCore(causal=causal), segment_ids=segments), []
    for name in (kernel, "tiled"):
        with jp.use_kernels(attention=name, max_documents=8):
            results.append(with_gradients(core, *qkv, cotangent=dy))
    assert relative_error(*results) < 0.01


@pytest.mark.parametrize("cls", [jp.nn.RMSNorm, jp.nn.LayerNorm])
def test_cudnn_norms_agree_with_xlas(cls):
    needs("te")
    norm, x = cls(512, dtype=BF16, rngs=nnx.Rngs(0)), normal(0, (2, 64, 512), BF16) + 1
    results = []
    for name in ("cudnn", "xla"):
        with jp.use_kernels(norm=name):
            results.append(with_gradients(lambda norm, x: norm(x), norm, x, cotangent=x[::-1]))
    assert relative_error(*results) < 2**-7


@pytest.mark.parametrize("build", [tiny_llama, tiny_deepseek, tiny_nemotron])
def test_training_on_every_gpu_in_cuda_graphs_follows_the_plain_kernels(build, tmp_path):
    def losses(name, **options):
        mesh, optimizer = train.make_mesh(fsdp=jax.device_count()), optax.adam(1e-2)
        batches = functools.partial(dna_batch, rows=2 * mesh.size, length=64)
        options |= {"steps": 5, "run_dir": tmp_path / name, "mesh": mesh, "log_every": 1}
        records = train.fit(build("mxfp8"), train.CausalLM(), optimizer, batches, **options)
        return [record["loss"] for record in records]

    fast = losses("fast", cuda_graphs=["fusion", "cublas", "cublaslt", "cudnn", "custom_call"])
    with jp.mxfp8.use_backend("portable"), jp.use_kernels(attention="tiled"):
        np.testing.assert_allclose(fast, losses("plain", cuda_graphs=[]), rtol=0.03)
