"""What must hold for any input. The examples are seeded."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxprec as jp
from support import BF16, f64, mxfp8_reference, seeded


@st.composite
def finite_floats(draw, shape):
    """Bit patterns, with exponents near enough to each other that most elements survive."""
    dtype, bits, mantissa = draw(
        st.sampled_from([(BF16, np.uint16, 7), (np.float32, np.uint32, 23)])
    )
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    top, spread = draw(st.integers(0, 254)), draw(st.sampled_from([1, 4, 20, 255]))
    exponent = np.maximum(top - random.integers(spread, size=shape), 0)
    # With its low bits cleared, a value is often a tie, or exactly 448 times a scale.
    cleared = draw(st.integers(0, mantissa))
    fraction = random.integers(1 << mantissa, size=shape) >> cleared << cleared
    sign = random.integers(2, size=shape)
    return ((sign << 8 | exponent) << mantissa | fraction).astype(bits).view(dtype)


quantize = jax.jit(jp.mxfp8.quantize, static_argnums=1)


@seeded(200)
@given(finite_floats((33, 70)), st.integers(0, 1))
def test_the_quantizer_gives_the_bytes_of_the_definition(x, axis):
    elements, scales, _ = mxfp8_reference.quantize(x, axis)
    q = quantize(x, axis)
    np.testing.assert_array_equal(np.asarray(q.data).view(np.uint8), elements.view(np.uint8))
    np.testing.assert_array_equal(np.asarray(q.scale).view(np.uint8), scales)


@seeded(50)
@given(
    finite_floats((33, 70)),
    st.integers(0, 32),
    st.integers(0, 69),
    st.sampled_from([np.nan, np.inf, -np.inf]),
)
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(x, row, column, value):
    x[row, column] = value
    spoilt = np.zeros(x.shape, bool)
    spoilt[row, column // 32 * 32 :][:32] = True
    np.testing.assert_array_equal(np.isnan(quantize(x, 1).dequantize()), spoilt)


@jax.jit
def scatters(values, ids):
    table = jax.numpy.zeros((7, 2), values.dtype)
    (gradient,) = jax.vjp(lambda table: jp.gather(table, ids), table)[1](values)
    return jp.segment_sum(values, ids, 7), gradient, jp.segment_mean(values, ids, 7)


@seeded(60)
@given(
    arrays(np.int16, (1500, 2), elements=st.integers(-256, 256)),
    arrays(np.int32, 1500, elements=st.integers(0, 8)),
    st.sampled_from([BF16, np.float16, np.float32]),
)
def test_a_scatter_is_the_exact_sum_rounded_once(integers, ids, dtype):
    # FP32 adds these sixteenths exactly, in any order. Ids 7 and 8 are past the end.
    values = (integers / 16).astype(dtype)
    member = f64(np.arange(7)[:, None] == ids[None])
    exact = member @ f64(values)
    total, gradient, mean = scatters(values, ids)
    np.testing.assert_array_equal(f64(total), f64(exact.astype(dtype)))
    np.testing.assert_array_equal(f64(gradient), f64(exact.astype(dtype)))
    exact_mean = exact / np.maximum(member.sum(1, keepdims=True), 1)
    eps = float(jax.numpy.finfo(dtype).eps)
    np.testing.assert_allclose(f64(mean), exact_mean, rtol=eps, atol=1e-7)
