"""MLPs whose activation is in the quantizer, and weights that travel transposed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.formats.mxfp8 import fused
from jaxprec.models.mlp import Mlp, SwiGLU, gelu, squared_relu
from jaxprec.ops.flops import training_flops
from support import BF16, normal, relative_error
from support.training import dna_batch, step_gradients, tiny_llama

pytestmark = [
    pytest.mark.usefixtures("xla_on_cpu"),
    pytest.mark.skipif(bool(fused.obstacle()), reason=str(fused.obstacle())),
]


@pytest.fixture
def functions(xla_on_cpu, monkeypatch):
    """Those that reach the quantizer. Its twin stands in for the interpreter, which is slow."""
    seen = []

    def launch(job, interpret):
        seen.extend([job.fn] if job.fn else [])
        return functools.partial(fused._twin, job)

    monkeypatch.setattr(fused, "_Launch", launch)
    return seen


def make(cls, *arguments, inner=128, **options):
    layer = cls(40, inner, *arguments, std=0.2, out_std=0.1, rngs=nnx.Rngs(0), **options)
    jp.apply_policy(layer, jp.Policy.named("bf16", overrides={"*": "mxfp8"}))
    return layer


@pytest.mark.parametrize("kind", [(SwiGLU,), (Mlp, squared_relu)], ids=["SwiGLU", "squared ReLU"])
def test_it_gives_what_the_layers_give_one_by_one(kind, functions):
    layer, x, dy = make(*kind), normal(0, (2, 64, 40), BF16), normal(1, (2, 64, 40), BF16)

    def run(backend):
        def passes(layer, x):
            y, pullback = jax.vjp(lambda layer, x: layer(x), layer, x)
            return jax.tree.leaves((y, pullback(dy)))

        with jp.mxfp8.use_backend(backend):
            return jax.jit(passes)(layer, x), training_flops(layer, x)

    (right, flops), (found, fused_flops) = run("portable"), run("xla")
    assert len(set(functions)) == 2
    assert fused_flops == flops
    for one, other in zip(found, right, strict=True):
        assert relative_error(one, other) < 2**-8


def test_what_the_kernel_cannot_take_is_left_to_the_layers(functions):
    class Own(jp.nn.Linear):
        pass

    subclassed = make(SwiGLU)
    subclassed.down.__class__ = Own
    cases = [
        (make(SwiGLU), 100),
        (make(SwiGLU, inner=96), 128),
        (make(SwiGLU, use_bias=True), 128),
        (make(Mlp, gelu), 128),
        (subclassed, 128),
    ]
    with jp.mxfp8.use_backend("xla"):
        for layer, rows in cases:
            assert jax.eval_shape(layer, jnp.ones((1, rows, 40), BF16)).shape == (1, rows, 40)
    assert not functions


@pytest.mark.exhaustive
def test_a_sharded_step_has_the_portable_ones_gradients(functions):
    """Tensor parallelism shards the down projections by columns."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_layers": 1, "num_kv_heads": 2}
    batch, results = dna_batch(0, rows=4, length=64), []
    for backend in ("portable", "xla"):
        model = tiny_llama("mxfp8", remat="keep_matmuls", **sizes)
        with jp.mxfp8.use_backend(backend), jax.numpy_dtype_promotion("standard"):
            results.append(step_gradients(model, batch, data=1, fsdp=2, tensor=2))
    assert len(set(functions)) == 2
    for one, other in zip(*map(jax.tree.leaves, results), strict=True):
        assert relative_error(np.asarray(one), np.asarray(other)) < 2**-5
