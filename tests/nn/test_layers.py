import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec.nn.stacking import stack_runs, unstack_runs
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    assert_within_bf16_step,
    equations,
    f64,
    normal,
    relative_error,
    user_mesh,
)
from support import mxfp8_reference as reference

RANDOM = nnx.initializers.normal(1.0)
LAYERS = {
    "Linear": ((12, 6), {"bias_init": RANDOM}),
    "RMSNorm": ((12,), {"scale_init": RANDOM}),
    "LayerNorm": ((12,), {"scale_init": RANDOM, "bias_init": RANDOM}),
    "Embed": ((12, 6), {}),
}


def build(library, name, **options):
    sizes, inits = LAYERS[name]
    return getattr(library, name)(*sizes, **inits, **options, rngs=nnx.Rngs(0))


def example(name):
    return jnp.arange(20).reshape(4, 5) % 12 if name == "Embed" else normal(0, (4, 5, 12))


@nnx.jit
def output_and_gradients(layer, x):
    return layer(x), nnx.grad(lambda layer: jnp.sin(layer(x).astype(F32)).sum())(layer)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (BF16, 0.02)])
def test_each_layer_stands_in_for_flaxs(name, dtype, tolerance):
    ours = output_and_gradients(build(jp.nn, name, dtype=dtype), example(name))
    with jax.numpy_dtype_promotion("standard"):
        theirs = output_and_gradients(build(nnx, name, dtype=dtype), example(name))
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    assert relative_error(ours, theirs) < tolerance


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_each_layer_works_under_a_users_mesh(name, axis_type):
    expected = output_and_gradients(build(jp.nn, name), example(name))
    with jax.set_mesh(user_mesh(axis_type)):
        actual = output_and_gradients(build(jp.nn, name), jax.device_put(example(name), P("rows")))
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.slow
def test_an_mxfp8_linear_layer_follows_the_definition():
    layer = jp.nn.Linear(40, 9, use_bias=False, dtype=BF16, matmul="mxfp8", rngs=nnx.Rngs(0))
    x, dy = normal(0, (3, 15, 40), BF16), normal(1, (3, 15, 9), BF16)
    gradients, dx = nnx.grad(lambda f, x: (f(x) * dy).astype(F32).sum(), argnums=(0, 1))(layer, x)
    expected = reference.dense(x.reshape(45, 40), layer.kernel[...], dy.reshape(45, 9))
    for actual, wanted in zip((layer(x), dx, gradients.kernel[...]), expected, strict=True):
        assert_within_bf16_step(actual.reshape(wanted.shape), wanted)


def test_fp32_matmuls_ask_for_full_precision_forward_and_backward():
    program = jax.make_jaxpr(output_and_gradients)(build(jp.nn, "Linear"), example("Linear"))
    dots = [e for e in equations(program) if e.primitive.name == "dot_general"]
    assert len(dots) >= 3
    assert {e.params["precision"] for e in dots} == {(jax.lax.Precision.HIGHEST,) * 2}


def test_a_bias_gradient_is_summed_in_fp32():
    layer, x = build(jp.nn, "Linear", dtype=BF16), jnp.ones((4099, 12))
    gradient = nnx.grad(lambda layer: layer(x).astype(F32).sum())(layer).bias[...]
    np.testing.assert_array_equal(gradient, np.full(6, 4099))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("mean", [0, 1e4, -1e6])
def test_layer_norm_is_right_on_rows_with_a_large_mean(mean, dtype):
    norm = jp.nn.LayerNorm(2, dtype=dtype, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(
        f64(norm(jnp.array([[mean - 1, mean + 1]], F32))), [[-1, 1]], atol=1e-5
    )


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_norms_round_once(name, dtype):
    # The squares overflow FP16, and their sum outgrows BF16's significand.
    x = (normal(0, (3, 4096)) * 300 + 100).astype(dtype)
    centred = f64(x) - (f64(x).mean(-1, keepdims=True) if name == "LayerNorm" else 0)
    expected = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True))
    y = getattr(jp.nn, name)(4096, dtype=dtype, rngs=nnx.Rngs(0))(x)
    np.testing.assert_allclose(f64(y), expected, rtol=float(jnp.finfo(dtype).eps) / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build(jp.nn, "Linear", matmul="mxpf8"), "Did you mean 'mxfp8'"),
        (lambda: build(jp.nn, "Linear", dot_general=jnp.dot), "does not support dot_general"),
        (lambda: build(jp.nn, "Linear")(jnp.ones((2, 11))), "takes 12 features"),
        (lambda: build(jp.nn, "RMSNorm")(jnp.ones((2, 1))), "takes 12 features"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("pattern", "bodies"), [("ababcababc", 5), ("aaab", 2), ("abc", 3)])
def test_a_repeating_pattern_is_traced_once_and_keeps_its_order(pattern, bodies):
    traced = []

    class Layer(nnx.Module):
        def __init__(self, kind, number):
            self.kind, self.number = kind, nnx.Param(jnp.float32(number))

        def __call__(self, x):
            traced.append(self.kind)
            return 2 * x + self.number[...], x

    stack = jp.nn.Stack([Layer(kind, n) for n, kind in enumerate(pattern)], remat="full")
    expected, state = stack.with_side_outputs(jnp.float32(1)), nnx.state(stack)
    stack_runs(stack)
    traced.clear()
    chex.assert_trees_all_equal(stack.with_side_outputs(jnp.float32(1)), expected)
    assert len(traced) == bodies
    unstack_runs(stack)
    chex.assert_trees_all_equal(nnx.state(stack), state)
