import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxprec.ops.attention import attention
from jaxprec.ops.packing import document_positions
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    normal,
    relative_error,
    slow_but,
    user_mesh,
    with_gradients,
)

SEGMENTS = np.array([[1] * 3 + [2] * 20 + [3] * 9 + [0] * 5, [1] * 18 + [2] * 19] * 2)


def inputs(dtype=F32):
    return [normal(seed, (4, 37, heads, 8), dtype) for seed, heads in enumerate((6, 2, 2, 6))]


def stock(q, k, v, causal=True):
    mask = (SEGMENTS[:, :, None] == SEGMENTS[:, None, :])[:, None]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.nn.dot_product_attention(q, k, v, mask=jnp.asarray(mask), is_causal=causal)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("tile", slow_but([5, 16, 512], 0))
def test_it_equals_jaxs_attention_with_gradients(causal, tile):
    *qkv, dy = inputs()
    ours = functools.partial(attention, segment_ids=SEGMENTS, causal=causal, tile=tile)
    expected = with_gradients(functools.partial(stock, causal=causal), *qkv, cotangent=dy)
    chex.assert_trees_all_close(with_gradients(ours, *qkv, cotangent=dy), expected, atol=2e-5)


@pytest.mark.parametrize("max_scores", [1, 1100, 2100])  # A head, a row, and two rows at a time.
def test_rows_and_heads_in_turn_give_the_same(max_scores):
    *qkv, dy = inputs()
    ours = functools.partial(attention, segment_ids=SEGMENTS, tile=16, max_scores=max_scores)
    expected = with_gradients(stock, *qkv, cotangent=dy)
    chex.assert_trees_all_close(with_gradients(ours, *qkv, cotangent=dy), expected, atol=2e-5)


def test_unrolled_it_equals_jaxs_attention_with_gradients():
    *qkv, dy = inputs()
    ours = functools.partial(attention, segment_ids=SEGMENTS, tile=16, unrolled=True)
    expected = with_gradients(stock, *qkv, cotangent=dy)
    chex.assert_trees_all_close(with_gradients(ours, *qkv, cotangent=dy), expected, atol=2e-5)


def test_unrolled_a_nan_stays_in_its_document():
    attend = functools.partial(attention, segment_ids=SEGMENTS, tile=16, unrolled=True)
    run = jax.jit(lambda *arrays: with_gradients(attend, *arrays[:3], cotangent=arrays[3]))
    clean, others = run(*inputs()), SEGMENTS != 2
    for index in range(4):
        arrays = inputs()
        arrays[index] = arrays[index].at[:, 20].set(jnp.nan)
        found = run(*arrays)
        assert np.isnan(found[1][:, 20]).all()
        for x, expected in zip(found, clean, strict=True):
            np.testing.assert_array_equal(np.asarray(x)[others], np.asarray(expected)[others])


@pytest.mark.parametrize("options", [{"tile": 8}, {"tile": 16, "unrolled": True, "max_scores": 1}])
def test_bf16_is_within_its_rounding(options):
    *qkv, dy = inputs(BF16)
    ours = with_gradients(
        functools.partial(attention, segment_ids=SEGMENTS, **options), *qkv, cotangent=dy
    )
    chex.assert_type(ours, BF16)
    expected = with_gradients(stock, *(x.astype(F32) for x in qkv), cotangent=dy.astype(F32))
    assert relative_error(ours, expected) < 2**-8


@pytest.mark.parametrize("tile", [8, 512])
def test_a_huge_last_value_leaves_earlier_outputs_alone(tile):
    q, k, v, _ = inputs(BF16)
    attend = jax.jit(functools.partial(attention, tile=tile))
    chex.assert_trees_all_equal(
        attend(q, k, v)[:, :-1], attend(q, k, v.at[:, -1].set(1e30))[:, :-1]
    )


def test_memory_is_linear_in_the_sequence():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 32), BF16)
        gradient = jax.grad(lambda *qkv: attention(*qkv).astype(F32).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(32768) <= 8 * temporaries(4096)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_under_a_users_mesh(axis_type):
    arrays = inputs()
    with jax.set_mesh(user_mesh(axis_type)):
        *qkv, dy = (jax.device_put(x, P("rows", None, "model")) for x in arrays)
        ours = with_gradients(lambda *qkv: attention(*qkv, SEGMENTS, tile=16), *qkv, cotangent=dy)
    assert relative_error(ours, with_gradients(stock, *arrays[:3], cotangent=arrays[3])) < 1e-5


def test_positions_restart_in_each_run_of_ids():
    positions = document_positions(jnp.array([[1, 1, 2, 2, 2, 1, 0, 0], [5] * 8]))
    assert positions.tolist() == [[0, 1, 0, 1, 2, 0, 0, 1], list(range(8))]
