"""Each layer with a Flax namesake, in NNX and in Linen, against Flax's over random arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxprec as jp
from support import BF16, F32, drop_in, normal

NAMES = ["Linear", "LinearGeneral", "Einsum", "Embed", "RMSNorm", "LayerNorm"]


def run_nnx(library, case):
    shape, options, args = case.shape, dict(case.options), case.shape.values()
    if case.name == "LinearGeneral":
        args, options["batch_axis"] = (shape["in"], shape["out"]), shape["batch"]
    if case.name == "Einsum":
        args = (
            shape["equation"],
            shape["kernel"],
            shape["bias"] if options.pop("use_bias") else None,
        )
    graphdef, params = nnx.split(getattr(library, case.name)(*args, **options, rngs=nnx.Rngs(0)))

    def apply(params, x):
        return getattr(nnx.merge(graphdef, params), case.method)(x, **case.call)

    return drop_in.with_gradients(apply, params, case.x)


def run_linen(library, case):
    shape, options, args = case.shape, dict(case.options), ()
    if case.name.startswith("Linear"):
        options.pop("preferred_element_type", None)
        options["features"] = shape["out"]
    if case.name == "LinearGeneral":
        options["batch_dims"] = tuple(shape["batch"])
    if case.name == "Einsum":
        args = shape["kernel"], shape["equation"]
    layer = getattr(library, case.name.replace("Linear", "Dense"))(*args, **options)
    call = case.call | {"method": case.method}
    variables = layer.init(jax.random.key(0), jnp.asarray(case.x), **call)
    return drop_in.with_gradients(lambda v, x: layer.apply(v, x, **call), variables, case.x)


both_libraries = pytest.mark.parametrize(
    "sides", [(run_nnx, jp.nn, nnx), (run_linen, jp.linen, linen)], ids=["nnx", "linen"]
)


def seeds(quick, slow, exhaustive):
    return pytest.mark.parametrize(
        "seeds",
        [
            pytest.param(range(quick), id="few"),
            pytest.param(range(quick, slow), id="more", marks=pytest.mark.slow),
            pytest.param(range(slow, exhaustive), id="many", marks=pytest.mark.exhaustive),
        ],
    )


@both_libraries
@pytest.mark.parametrize("name", NAMES)
@seeds(4, 24, 100)
def test_parameters_results_and_gradients_have_flaxs_shapes_and_dtypes(sides, name, seeds):
    for seed in seeds:
        drop_in.assert_same_types(*sides, drop_in.draw(name, seed))


@both_libraries
@pytest.mark.parametrize("name", NAMES)
@seeds(1, 6, 30)
def test_results_and_gradients_have_flaxs_values(sides, name, seeds):
    drop_in.assert_same_numbers(*sides, [drop_in.draw(name, seed) for seed in seeds])


def test_a_table_of_one_row_gives_it_for_every_id():
    layer = jp.nn.Embed(1, 3, embedding_init=drop_in.fixed, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(layer(np.array([0, 1, 7])), np.tile(layer.embedding[...], (3, 1)))


@pytest.mark.parametrize("use_bias", [False, True])
def test_a_norms_dtype_comes_from_the_parameters_that_it_has(use_bias):
    x, options = jnp.ones((2, 4), BF16), {"use_scale": False, "use_bias": use_bias}
    found = jax.eval_shape(
        lambda: (
            jp.nn.LayerNorm(4, **options, rngs=nnx.Rngs(0))(x),
            jp.linen.LayerNorm(**options).init_with_output(jax.random.key(0), x)[0],
        )
    )
    assert {y.dtype for y in found} == {jnp.dtype(F32 if use_bias else BF16)}


@pytest.mark.parametrize("name", ["Dense", "LayerNorm"])
def test_a_linen_layers_dtype_comes_from_the_variables_that_it_is_given(name):
    x, args = jnp.ones((2, 4), BF16), (4,) * (name == "Dense")
    narrow = getattr(jp.linen, name)(*args, param_dtype=BF16)
    variables = jax.eval_shape(narrow.init, jax.random.key(0), x)
    assert jax.eval_shape(getattr(jp.linen, name)(*args).apply, variables, x).dtype == BF16


def test_a_layers_fp32_result_can_be_transposed():
    """On a CPU with BF16 instructions, XLA could find no kernel for it."""
    layer = jp.nn.Linear(128, 8, use_bias=False, matmul="fp8-block", rngs=nnx.Rngs(0))
    x = normal(0, (16, 128))
    np.testing.assert_allclose(jax.jit(lambda x: layer(x).T)(x), layer(x).T, atol=1e-5)


def test_an_einsums_input_is_quantized_as_one_whatever_the_order_of_the_result():
    """In `fp8-block` a kernel's rows share a scale, and one token must not set another's."""
    x = normal(0, (4, 128)) * np.float32([[1e6], [1], [1], [1]])

    @jax.jit
    def run(x):
        options = {"matmul": "fp8-block", "kernel_init": drop_in.fixed, "rngs": nnx.Rngs(0)}
        return [jp.nn.Einsum(f"td,dh->{out}", (128, 8), **options)(x) for out in ("th", "ht")]

    straight, transposed = run(x)
    np.testing.assert_array_equal(transposed.T, straight)
