import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.formats.power_of_two import round_blocks
from support import AXIS_TYPES, BF16, F32, exhaustive, f64, normal, raw_bytes, slow_but, user_mesh
from support import mxfp8_reference as reference

pytestmark = pytest.mark.optimized
quantize = jax.jit(jp.mxfp8.quantize, static_argnames="axis")
SMALLEST_NORMAL = 2.0**-126


def assert_matches_definition(x, axis):
    q = quantize(x, axis=axis)
    elements, scales, _ = reference.quantize(x, axis)
    np.testing.assert_array_equal(raw_bytes(q.scale), scales)
    np.testing.assert_array_equal(raw_bytes(q.data), raw_bytes(elements))


def every_bf16_below(ceilings):
    """Blocks that pair each ceiling with every BF16 value that is no larger, of both signs."""
    blocks = []
    for ceiling in ceilings:
        below = np.resize(np.arange(ceiling + 1), (ceiling // 31 + 1, 31))
        blocks.append(np.insert(below, 7, ceiling, axis=1))
    bits = np.concatenate(blocks).astype(np.uint16)
    return np.concatenate([bits, bits | 0x8000]).view(BF16)


# On both sides of 1.75 in the binades at either end and in the middle, subnormals included.
CEILINGS = [e << 7 | m for e in (0, 1, 7, 8, 9, 14, 20, 127, 240, 253) for m in (0, 96, 97, 127)]


@pytest.mark.parametrize("case", reference.CASES)
@pytest.mark.parametrize(("layout", "axis"), [("row", 1), ("col", 0)])
@pytest.mark.parametrize("fn", slow_but([jp.mxfp8.quantize, quantize], 1), ids=["eager", "jit"])
def test_bytes_equal_transformer_engines(case, layout, axis, fn):
    q = fn(reference.TE[f"{case}/x"].view(BF16), axis=axis)
    chex.assert_type([q.data, q.scale], [jnp.float8_e4m3fn, jnp.float8_e8m0fnu])
    np.testing.assert_array_equal(raw_bytes(q.data), reference.TE[f"{case}/{layout}_q"])
    np.testing.assert_array_equal(raw_bytes(q.scale), reference.TE[f"{case}/{layout}_scale"])


def test_every_bf16_value_rounds_as_defined():
    assert_matches_definition(every_bf16_below(CEILINGS), -1)


def test_every_finite_maximum_gets_the_scale_that_rounds_up():
    maxima = np.arange(0x7F80, dtype=np.uint16).view(BF16)
    assert_matches_definition(maxima[:, None], -1)


@pytest.mark.parametrize("axis", [exhaustive(0), 1])
def test_both_ways_to_the_values_agree_with_the_definition(axis):
    x = np.moveaxis(every_bf16_below(CEILINGS), 1, axis)
    expected = reference.quantize(x, axis)[2]
    is_normal = (np.abs(f64(x)) >= SMALLEST_NORMAL) & (np.abs(expected) >= SMALLEST_NORMAL)
    for values in (
        quantize(x, axis=axis).dequantize(BF16),
        round_blocks(jnp.asarray(x), [axis], 32),
    ):
        np.testing.assert_array_equal(f64(values)[is_normal], expected[is_normal])
        np.testing.assert_allclose(f64(values), expected, rtol=0, atol=SMALLEST_NORMAL)


@pytest.mark.parametrize(("largest", "scale"), [(448, 1), (449, 2), (464, 2), (465, 2), (500, 2)])
def test_values_near_the_top_neither_clip_nor_become_nan(largest, scale):
    q = quantize(jnp.array([largest, -largest], F32))
    assert f64(q.scale) == scale
    np.testing.assert_allclose(q.dequantize(), [largest, -largest], rtol=2**-4)


@pytest.mark.parametrize("dtype", slow_but([BF16, F32, jnp.float16], 0))
@pytest.mark.parametrize(
    ("shape", "axis"), [((5,), 0), ((3, 70), -1), ((33, 2, 3), 0), ((2, 64, 3), -2)]
)
def test_any_shape_axis_and_dtype(shape, axis, dtype):
    x = normal(0, shape, dtype)
    assert_matches_definition(x, axis)
    np.testing.assert_array_equal(
        quantize(x, axis=axis).dequantize(), reference.quantize(x, axis)[2]
    )


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("shape", [exhaustive((128, 64)), (72, 200)])
@pytest.mark.parametrize("axis", [exhaustive(0), 1])
def test_the_bytes_do_not_depend_on_the_sharding(axis_type, shape, axis):
    x = normal(0, shape, BF16)
    with jax.set_mesh(user_mesh(axis_type)):
        sharded = jax.device_put(x, jax.P("rows", "model"))
        assert_matches_definition(sharded, axis)
        values = quantize(sharded, axis=axis).dequantize()
    np.testing.assert_array_equal(values, reference.quantize(x, axis)[2])


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_own_block_only(poison, dtype):
    values = quantize(jnp.ones(64, dtype).at[40].set(poison)).dequantize()
    np.testing.assert_array_equal(values, [1] * 32 + [np.nan] * 32)


@pytest.mark.parametrize(
    ("x", "axis", "message"), [(np.arange(4), 0, "floats"), (np.ones(4, F32), 1, "out of range")]
)
def test_bad_arguments(x, axis, message):
    with pytest.raises(ValueError, match=message):
        jp.mxfp8.quantize(x, axis)
