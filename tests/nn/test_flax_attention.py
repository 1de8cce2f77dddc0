"""Converted attention on a GPU's kernels. Here JAX's own attention stands in for cuDNN's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.hardware import te
from jaxprec.nn import flax_attention
from jaxprec.ops import kernels
from jaxprec.plan.driverless import compile_quickly, without_a_driver
from jaxprec.plan.targets import TARGETS
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    exhaustive,
    faults,
    normal,
    relative_error,
    user_mesh,
    with_gradients,
)
from support.gpu import calls
from support.hlo import Program

POLICY = jp.Policy.named("bf16")


@pytest.fixture(autouse=True)
def _as_flax_needs():
    kernels.announce.cache_clear()
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """The options of each call to cuDNN, on a CPU that passes for an H100."""
    seen = []
    monkeypatch.setattr(te, "missing", lambda: "it is absent")
    monkeypatch.setattr(kernels, "gpu_generation", lambda device: 9)
    faults.cudnn_on_cpu(monkeypatch, lambda options: seen.append(options) or options)
    return seen


def compare(batch, queries, keys, mask, causal, place=lambda x: x):
    q, dy = (place(normal(seed, (*batch, queries, 4, 8), BF16)) for seed in (0, 1))
    k, v = (place(normal(seed, (*batch, keys, 2, 8), BF16)) for seed in (2, 3))

    def ours(*qkv):
        return flax_attention.attention(*qkv, mask=mask, is_causal=causal)

    def flaxs(q, k, v):
        weights = nnx.nn.attention.dot_product_attention_weights(
            q, k.repeat(2, -2), mask=mask, is_causal=causal
        )
        return jnp.einsum("...hqk,...khd->...qhd", weights, v.repeat(2, -2))

    found = with_gradients(ours, q, k, v, cotangent=dy)
    q, k, v, dy = (np.asarray(x, F32) for x in (q, k, v, dy))
    with jax.set_mesh(None):
        expected = with_gradients(flaxs, q, k, v, cotangent=dy)
    assert max(map(relative_error, found, expected)) < 0.01


def padded(*shape):
    """A random mask, in which the last query sees nothing."""
    mask = np.random.default_rng(0).random(shape) < 0.6
    mask[..., -1, :] = False
    return mask.astype(np.float32)


@pytest.mark.parametrize(
    "case",
    [
        ((2,), 5, 5, None, True),
        ((2,), 5, 7, padded(2, 1, 5, 7), False),
        pytest.param(((2,), 5, 5, None, False), marks=pytest.mark.slow),
        pytest.param(((), 6, 6, padded(1, 6, 6), True), marks=pytest.mark.exhaustive),
        pytest.param(((2, 3), 4, 6, None, True), marks=pytest.mark.exhaustive),
        pytest.param(((2, 3), 4, 4, padded(3, 4, 4, 4), False), marks=pytest.mark.exhaustive),
    ],
)
def test_any_mask_and_length_gives_flaxs_result_and_gradients(kernel_calls, case):
    compare(*case)
    assert len(kernel_calls) == 1
    assert (kernel_calls[0]["mask"] is None) == (
        case[3] is None and case[1:3] == (5, 5) and case[4]
    )


@pytest.mark.whole_steps
@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [exhaustive(AXIS_TYPES[0]), AXIS_TYPES[1]])
def test_under_a_mesh_the_kernel_sees_one_devices_rows_and_heads(kernel_calls, axis_type):
    mesh = user_mesh(axis_type)
    sharding = NamedSharding(mesh, P("rows", None, "model"))
    with jax.set_mesh(mesh):
        compare((4,), 6, 6, padded(4, 1, 6, 6), False, lambda x: jax.device_put(x, sharding))
    assert kernel_calls[0]["mask"].shape == (1, 1, 6, 6)


@pytest.mark.parametrize(
    ("options", "policy", "reason"),
    [
        ({"dropout_rate": 0.1}, POLICY, "it drops attention weights"),
        ({"qkv_features": 6}, POLICY, "a multiple of 8 wide"),
        ({}, jp.Policy(), "16-bit floats, not float32"),
    ],
)
def test_it_says_why_it_is_not_fused(kernel_calls, capsys, options, policy, reason):
    layer = jp.linen.apply_policy(linen.MultiHeadAttention(2, **options), policy)

    def run(deterministic=False):
        x = jnp.ones((1, 4, 16))
        jax.eval_shape(lambda: layer.init(jax.random.key(0), x, deterministic=deterministic))

    run()
    assert (kernel_calls, capsys.readouterr().err.count(reason)) == ([], 1)
    with jp.use_kernels(attention="cudnn"), pytest.raises(ValueError, match=reason):
        run()
    run(deterministic=True)
    assert bool(kernel_calls) == ("dropout_rate" in options)


def nnx_loss(x, **call):
    layer = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 128, decode=False, rngs=nnx.Rngs(0)))
    jp.apply_policy(layer, POLICY)
    return layer, lambda layer, x: layer(x, **call).sum(dtype=F32)


def linen_loss(x, **call):
    layer = jp.linen.apply_policy(linen.MultiHeadAttention(2), POLICY)
    variables = jax.eval_shape(linen.MultiHeadAttention(2).init, jax.random.key(0), x)
    return variables, lambda variables, x: layer.apply(variables, x, **call).sum(dtype=F32)


@pytest.mark.te
@pytest.mark.parametrize(
    ("make", "call", "choice"),
    [
        (nnx_loss, {"is_causal": True}, "auto"),
        (linen_loss, {"mask": np.tri(320, dtype=bool)}, "auto"),
        exhaustive(nnx_loss, {}, "te"),
    ],
)
def test_compiled_for_h100_both_passes_are_fused_and_no_scores_are_stored(make, call, choice):
    mesh = train.make_mesh(devices=TARGETS["h100"].devices(1)[:1])
    x = jax.ShapeDtypeStruct((3, 320, 128), BF16)
    weights, loss = make(x, **call)
    shapes = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, P())), (weights, x))
    with without_a_driver(mesh), jp.use_kernels(attention=choice, device=mesh.devices.flat[0]):
        traced = jax.jit(jax.grad(loss)).trace(*shapes)
        program = Program(compile_quickly(traced.lower(lowering_platforms=("cuda",))))
    kernel = "te_fused_attn" if choice == "te" else "fmha"
    assert sum(count for target, count in calls(program).items() if kernel in target) == 2
    shapes = (shape.dims for instruction in program.named.values() for shape in instruction.shapes)
    assert not [dims for dims in shapes if dims.count(320) == 2 and 3 in dims]


@pytest.mark.te
@pytest.mark.parametrize(
    ("spec", "call"),
    [
        (P("rows"), {"is_causal": True}),
        exhaustive(P("rows"), {"mask": np.ones((4, 1, 64, 64))}),
        exhaustive(P(None, "rows"), {"mask": np.tri(64)}),
    ],
)
def test_on_auto_axes_the_kernel_keeps_the_users_tensor_parallelism(spec, call):
    mesh = jax.sharding.Mesh(np.reshape(TARGETS["h100"].devices(4)[:4], (2, 2)), ("rows", "model"))
    x = jax.ShapeDtypeStruct((4, 64, 128), BF16, sharding=NamedSharding(mesh, spec))
    weights, loss = nnx_loss(x, **call)

    def by_heads(x):
        return x.update(
            sharding=NamedSharding(mesh, P(*("model" if n == 2 else None for n in x.shape)))
        )

    with without_a_driver(mesh), jp.use_kernels(device=mesh.devices.flat[0]):
        traced = jax.jit(jax.grad(loss)).trace(jax.tree.map(by_heads, weights), x)
        program = Program(compile_quickly(traced.lower(lowering_platforms=("cuda",))))
    operands = [program.operand_shapes(i)[0] for i in program.named.values() if "fmha" in i.target]
    assert [x.dims[1:] for x in operands] == [(64, 1, 64)] * 2
