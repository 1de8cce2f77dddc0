import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    MATRIX_PRODUCT,
    assert_within_bf16_step,
    f64,
    normal,
    relative_error,
    user_mesh,
    with_gradients,
)
from support import mxfp8_reference as reference

product = functools.partial(jp.mxfp8.dot_general, dimension_numbers=MATRIX_PRODUCT)


def operands(m, k, n, dtype=F32):
    return normal(0, (m, k), dtype), normal(1, (k, n), dtype), normal(2, (m, n), dtype)


def test_product_and_gradients_match_transformer_engine():
    golden = reference.DENSE
    results = with_gradients(product, golden["x"], golden["w"], cotangent=golden["dy"])
    chex.assert_type(results, BF16)
    for result, name in zip(results, ("y", "dx", "dw"), strict=True):
        assert_within_bf16_step(result, golden[name])


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 5), (64, 96, 32), (250, 31, 65)])
def test_any_shape_matches_the_definition(shape):
    x, w, dy = operands(*shape)
    results = with_gradients(product, x, w, cotangent=dy)
    chex.assert_trees_all_close(results, reference.dense(x, w, dy), atol=1e-4)


def test_no_rows():
    x, w, dy = operands(0, 8, 4)
    y, _, dw = with_gradients(product, x, w, cotangent=dy)
    assert y.shape == (0, 4)
    np.testing.assert_array_equal(dw, np.zeros((8, 4)))


@pytest.mark.parametrize(
    ("lhs", "rhs", "dims"),
    [
        ((2, 5, 40), (40, 3, 4), (((2,), (0,)), ((), ()))),
        ((6, 5, 7), (3, 7, 6), (((2, 0), (1, 2)), ((), ()))),
        ((5, 2, 40), (40, 2, 3), (((2,), (0,)), ((1,), (1,)))),
        ((40,), (40,), (((0,), (0,)), ((), ()))),
        ((3,), (4,), (((), ()), ((), ()))),
    ],
)
def test_dimension_numbers_mean_what_they_do_in_lax(lhs, rhs, dims):
    # Small integers are exact in MXFP8, so the answers must be equal.
    def integers(seed, shape):
        return jnp.round(2 * normal(seed, shape))

    a, b = integers(0, lhs), integers(1, rhs)
    dy = integers(2, lax.dot_general(a, b, dims).shape)
    ours, theirs = (
        with_gradients(functools.partial(dot, dimension_numbers=dims), a, b, cotangent=dy)
        for dot in (jp.mxfp8.dot_general, lax.dot_general)
    )
    chex.assert_trees_all_equal(ours, theirs)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("culprit", range(3))
def test_non_finite_operands_give_non_finite_results(culprit, poison):
    arrays = [array * 1e-3 for array in operands(40, 40, 40, BF16)]
    arrays[culprit] = arrays[culprit].at[3, 5].set(poison)
    results = with_gradients(product, *arrays[:2], cotangent=arrays[2])
    # x reaches y and dw, w reaches y and dx, and dy reaches dx and dw.
    untouched = [1, 2, 0][culprit]
    assert [bool(np.isfinite(f64(r)).all()) for r in results] == [i == untouched for i in range(3)]


def test_fits_the_dot_general_argument_of_flax_layers():
    x = normal(0, (6, 40), BF16)
    options = {"use_bias": False, "dtype": BF16, "dot_general": jp.mxfp8.dot_general}
    layer = nnx.Linear(40, 9, **options, rngs=nnx.Rngs(0))
    kernel = layer.kernel[...]
    expected = reference.dense(x, kernel, np.zeros((6, 9)))[0]
    assert_within_bf16_step(layer(x), expected)
    assert_within_bf16_step(
        linen.Dense(9, **options).apply({"params": {"kernel": kernel}}, x), expected
    )


def per_shard_reference(x, w, dy, shards):
    parts = [
        reference.dense(a, w, b)
        for a, b in zip(np.split(x, shards), np.split(dy, shards), strict=True)
    ]
    y, dx, dw = zip(*parts, strict=True)
    return np.concatenate(y), np.concatenate(dx), sum(dw)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("rows", "shards"), [(32, 2), (200, 4), (8, 8)])
def test_shards_that_are_not_whole_blocks_are_padded(rows, shards, check_vma):
    x, w, dy = operands(rows, 48, 40)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:shards]), ("rows",))
    sharded = jax.shard_map(
        product, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"), check_vma=check_vma
    )
    results = with_gradients(sharded, x, w, cotangent=dy)
    chex.assert_trees_all_close(results, per_shard_reference(x, w, dy, shards), atol=1e-4)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize(
    "specs",
    [
        (P("rows"), P(), P("rows")),
        (P("rows"), P("rows", None), P("rows")),
        (P("rows"), P(None, "model"), P("rows", "model")),
        (P("rows", "model"), P("model"), P("rows")),
    ],
    ids=["replicated", "fsdp", "columns", "contraction"],
)
def test_under_a_users_mesh(axis_type, specs):
    arrays = operands(128, 64, 64)
    with jax.set_mesh(user_mesh(axis_type)):
        x, w, dy = map(jax.device_put, arrays, specs)
        results = with_gradients(product, x, w, cotangent=dy)
    assert relative_error(results, reference.dense(*arrays)) < 1e-6


def test_a_second_derivative_is_refused_rather_than_zero():
    x, w, _ = operands(4, 4, 4)
    gradient = jax.grad(lambda w: jnp.square(product(x, w)).sum())
    with pytest.raises(ValueError, match="first derivatives only"):
        jax.grad(lambda w: gradient(w).sum())(w)


def test_mismatched_shapes_are_not_hidden_by_padding():
    with pytest.raises(ValueError, match=r"contracting dimensions.*\(4, 30\).*\(31, 4\)"):
        product(jnp.ones((4, 30)), jnp.ones((31, 4)))
