import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxprec as jp
from support import AXIS_TYPES, BF16, F32, equations, f64, normal, user_mesh, with_gradients

pytestmark = pytest.mark.optimized
NARROW = [BF16, jnp.float16]


def exact_sums(data, ids, segments):
    total = np.zeros((segments, *data.shape[ids.ndim :]))
    np.add.at(total, ids, f64(data))
    return total


@pytest.mark.parametrize("dtype", NARROW)
def test_4096_ones_sum_to_4096(dtype):
    ones, ids = jnp.ones(4096, dtype), jnp.zeros(4096, int)
    total = jp.segment_sum(ones, ids, 1)
    assert (total.dtype, float(total[0])) == (dtype, 4096)
    assert float(jp.segment_mean(ones, ids, 1)[0]) == 1


@pytest.mark.parametrize("param_dtype", [F32, BF16])
@pytest.mark.parametrize("dtype", NARROW)
def test_an_embeddings_gradient_counts_4096_repeats(dtype, param_dtype):
    embed = jp.nn.Embed(5, 3, dtype=dtype, param_dtype=param_dtype, rngs=nnx.Rngs(0))
    ids = jnp.full((64, 64), 2)
    assert embed(ids).dtype == dtype
    gradient = nnx.grad(lambda embed: embed(ids).astype(F32).sum())(embed).embedding[...]
    assert gradient.dtype == param_dtype
    np.testing.assert_array_equal(f64(gradient), np.outer([0, 0, 4096, 0, 0], np.ones(3)))


@pytest.mark.slow
def test_a_million_updates_into_ten_slots_are_rounded_once():
    data, ids = normal(0, (10**6,), BF16) + 1, np.random.default_rng(1).integers(0, 10, 10**6)
    expected = exact_sums(data, ids, 10)
    np.testing.assert_allclose(f64(jp.segment_sum(data, ids, 10)), expected, rtol=2**-8 + 1e-4)
    _, gradient = with_gradients(
        lambda table: jp.gather(table, ids), jnp.ones(10, BF16), cotangent=data
    )
    np.testing.assert_allclose(f64(gradient), expected, rtol=2**-8 + 1e-4)


@pytest.mark.slow
def test_buckets_count_past_the_reach_of_fp32():
    count = 2**24 + 2**20
    ones, ids = jnp.ones(count, BF16), jnp.zeros(count, jnp.int8)
    assert float(jp.segment_sum(ones, ids, 1, bucket_size=2**22)[0]) == count
    assert float(jp.segment_mean(ones, ids, 1, bucket_size=2**22)[0]) == 1


def test_no_derivative_scatters_narrow():
    ids = jnp.array([0, 1, 1, 2])

    def energy(x):
        return jnp.square(jp.segment_mean(jp.gather(x, ids), ids[::-1], 3)).astype(F32).sum()

    def force_loss(x):
        return jnp.square(jax.grad(energy)(x)).astype(F32).sum()

    program = jax.make_jaxpr(jax.grad(force_loss))(jnp.ones((3, 2), BF16))
    dtypes = {
        e.outvars[0].aval.dtype.name for e in equations(program) if "scatter" in e.primitive.name
    }
    assert dtypes == {"float32", "int32"}


def test_means_of_empty_segments_and_ids_out_of_range():
    data, ids = np.array([[1, 2], [3, 8], [5, 5], [7, 7]]), np.array([0, 0, -1, 9])
    chex.assert_trees_all_equal(jp.segment_sum(data, ids, 2), jnp.array([[4, 10], [0, 0]]))
    chex.assert_trees_all_equal(jp.segment_mean(data, ids, 2), jnp.array([[2.0, 5.0], [0, 0]]))
    assert jp.segment_mean(data[:2], np.array([2, 0])).shape == (3, 2)
    assert np.isnan(jp.gather(jnp.ones(3), jnp.array(3)))


def test_fp64_stays_fp64_and_second_derivatives_are_right():
    ids = np.array([0, 2, 2, 1, 0])
    with jax.enable_x64():
        x = normal(0, (3, 2), np.float64)
        assert jp.segment_sum(jnp.array([1, 1e-12]), ids[1:3], 3)[2] == 1 + 1e-12
        check_grads(lambda x: jp.segment_mean(jp.gather(x, ids) ** 3, ids[::-1], 4), (x,), order=2)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_under_a_users_mesh(axis_type):
    ids = np.arange(8192) % 2
    with jax.set_mesh(user_mesh(axis_type)):
        ones = jax.device_put(np.ones((8192, 2), BF16), P("rows", "model"))
        table = jax.device_put(np.ones((4, 2), BF16), P("rows", "model"))
        ids = jax.device_put(ids, P("rows"))
        total, mean = (
            jax.jit(fn, static_argnums=2)(ones, ids, 4) for fn in (jp.segment_sum, jp.segment_mean)
        )
        _, gradient = with_gradients(lambda table: jp.gather(table, ids), table, cotangent=ones)
    expected = np.outer([4096, 4096, 0, 0], [1, 1])
    chex.assert_trees_all_equal((f64(total), f64(gradient), f64(mean) * 4096), (f64(expected),) * 3)


def test_bad_ids():
    with pytest.raises(ValueError, match="must be integers"):
        jp.gather(jnp.ones(3), jnp.ones(3, BF16))
    with pytest.raises(ValueError, match=r"\(4, 2\).*\(3,\)"):
        jp.segment_sum(jnp.ones((4, 2)), jnp.zeros(3, int), 1)


def test_a_large_sum_equals_numpys_and_so_does_its_gradient():
    rng = np.random.default_rng(0)
    data, ids = rng.integers(0, 4, (20_011, 3, 11)), rng.integers(-2, 9, 20_011)
    kept = (ids >= 0) & (ids < 7)
    expected = np.zeros((7, 3, 11))
    np.add.at(expected, ids[kept], data[kept])
    total, pullback = jax.vjp(lambda x: jp.segment_sum(x, ids, 7), jnp.asarray(data, BF16))
    np.testing.assert_array_equal(total, expected.astype(BF16))
    rows = np.where(kept[:, None, None], np.asarray(total, float)[ids.clip(0, 6)], 0)
    np.testing.assert_array_equal(pullback(total)[0], rows.astype(BF16))


def test_a_large_lookups_gradient_is_accurate_whether_or_not_a_row_is_crowded():
    count, table = 2**17, jnp.zeros((2**10, 8))
    gradient = jax.jit(jax.grad(lambda table, ids: jp.gather(table, ids).sum() * 0.1))
    for ids in (np.arange(count) % len(table), np.zeros(count, int)):
        # One running FP32 sum of all these tenths would be 1e-3 off.
        expected = np.bincount(ids, minlength=len(table)) / 10
        np.testing.assert_allclose(gradient(table, ids)[:, 0], expected, rtol=1e-5)
