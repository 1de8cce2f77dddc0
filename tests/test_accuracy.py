"""Each operation against NumPy in FP64, over wide ranges. The examples are seeded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st

import jaxprec as jp
from jaxprec.ops.state_space import state_space_scan
from support import BF16, F32, f64, relative_error, seeded, with_gradients

pytestmark = pytest.mark.optimized
RNGS = st.integers(0, 2**32).map(np.random.default_rng)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def powers_of_ten(low, high):
    return st.integers(low, high).map(lambda exponent: 10.0**exponent)


@functools.partial(jax.jit, static_argnums=2)
def scatters(values, ids, segments):
    table = jnp.zeros(segments, values.dtype)
    (gradient,) = jax.vjp(lambda table: jp.gather(table, ids), table)[1](values)
    return jp.segment_sum(values, ids, segments), gradient


ROWS = 60_000
PATTERNS = {
    "one segment": lambda rng, segments: np.full(ROWS, segments - 1),
    "in turn": lambda rng, segments: np.arange(ROWS) % rng.choice([2, 3, 64, 128]),
    "a hub": lambda rng, segments: np.arange(ROWS) * (np.arange(ROWS) % 2) % segments,
    "sorted runs": lambda rng, segments: np.sort(rng.integers(0, 110, ROWS)),
    "words": lambda rng, segments: rng.zipf(1.3, ROWS).clip(0, segments + 9),
}


@pytest.mark.parametrize("segments", [300, slow(70_000)])
@seeded(30)
@given(RNGS, st.sampled_from(list(PATTERNS)), powers_of_ten(-30, 30), st.sampled_from([0, 1e-3, 9]))
def test_a_segment_of_any_size_is_added_to_fp32s_accuracy(segments, rng, pattern, size, spread):
    ids = PATTERNS[pattern](rng, segments).astype(np.int32)
    values = (size * (rng.uniform(0.1, 1) + spread * rng.normal(size=ROWS))).astype(F32)
    exact, bound = (np.bincount(ids, x, segments)[:segments] for x in (f64(values), abs(values)))
    for result in scatters(values, ids, segments):
        assert (abs(f64(result) - exact) <= 1e-5 * bound).all()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "value"), [(10**7, 0.1), (2**25, 1)])
def test_tens_of_millions_of_equal_values_have_that_mean(count, value):
    values, ids = np.full(count, value, F32), np.zeros(count, np.int32)
    np.testing.assert_allclose(jp.segment_mean(values, ids, 1), [value], rtol=3e-6)
    _, gradient = with_gradients(lambda x: jp.gather(x, ids), jnp.zeros(1), cotangent=values)
    np.testing.assert_allclose(gradient, [count * value], rtol=3e-6)


@jax.jit
def loss_and_gradient(logits, labels):
    loss, pullback = jax.vjp(lambda x: jp.cross_entropy(x, labels), logits)
    return loss, *pullback(jnp.ones_like(loss))


@pytest.mark.parametrize("classes", [2, slow(50_000)])
@seeded(20)
@given(RNGS, powers_of_ten(-3, 1), st.sampled_from([0, -1e3, 1e5]), st.sampled_from([0, 9, 60]))
def test_a_loss_and_its_gradient_keep_their_digits_however_small(classes, rng, size, offset, lead):
    labels = rng.integers(classes, size=4)
    chosen = np.arange(classes) == labels[:, None]
    logits = (offset + size * rng.normal(size=chosen.shape) + lead * chosen).astype(F32)
    odds = np.where(chosen, 0, np.exp(f64(logits) - f64(logits)[chosen][:, None]))
    against = odds.sum(1, keepdims=True)
    loss, gradient = loss_and_gradient(logits, labels)
    np.testing.assert_allclose(loss, np.log1p(against[:, 0]), rtol=1e-5, atol=1e-36)
    expected = np.where(chosen, -against, odds) / (1 + against)
    np.testing.assert_allclose(gradient, expected, rtol=2e-5, atol=1e-36)


@pytest.mark.parametrize("theta", [1e4, slow(5e6)])
@seeded(20)
@given(RNGS, st.integers(1, 31))
def test_rope_is_as_accurate_at_any_position(theta, rng, bits):
    positions = rng.integers(-(2**bits), 2**bits, 50)
    cos, sin = jp.rope_table(positions, 64, theta)
    exact = np.exp(1j * np.outer(positions, theta ** (-np.arange(32) / 32)))
    np.testing.assert_allclose(f64(cos) + 1j * f64(sin), exact, atol=2e-6)


def recurrence(x, dt, a, b, c, segment_ids):
    """Of one row and one group. Complex steps through it give exact derivatives."""
    state, y = 0, []
    for t, opens in enumerate(np.diff(segment_ids[0], prepend=-1) != 0):
        kept = 0 if opens else np.exp(dt[0, t] * a)[:, None, None] * state
        state = kept + (dt[0, t, :, None] * x[0, t])[..., None] * b[0, t, 0]
        y.append(state @ c[0, t, 0])
    return np.array(y)[None]


@jax.jit
def scan_and_gradient(x, dt, a, b, c, segment_ids):
    skip = np.zeros(2, F32)
    y, pullback = jax.vjp(lambda a: state_space_scan(x, dt, a, b, c, skip, segment_ids, 128), a)
    return y, *pullback(x)


@seeded(25)
@given(RNGS, st.integers(-6, 14), st.sampled_from([1, 6, 12]), st.integers(0, 299))
@example(np.random.default_rng(0), 12, 6, 0)
def test_the_state_space_scan_is_the_recurrence_at_any_decay(rng, a_log, spread, boundary):
    x, b, c = (rng.normal(size=(1, 300, *shape)).astype(F32) for shape in [(2, 3), (1, 4), (1, 4)])
    dt = np.logaddexp(0, spread * rng.normal(size=(1, 300, 2)) - 4).astype(F32)
    a, segment_ids = -np.exp(np.array([a_log, a_log - 1], F32)), np.arange(300)[None] >= boundary
    y, da = scan_and_gradient(x, dt, a, b, c, segment_ids)
    exact = recurrence(f64(x), f64(dt), f64(a) + 1e-30j, f64(b), f64(c), segment_ids)
    # By token, since a model normalises each: a faint one matters as much as the rest.
    bound = recurrence(*(f64(v) for v in (abs(x), dt, a, abs(b), abs(c))), segment_ids)
    assert (abs(f64(y) - exact.real) <= 1e-5 * bound + 1e-35).all()
    slopes = exact.imag * 1e30 * x
    assert (abs(f64(da) - slopes.sum((0, 1, 3))) <= 1e-2 * abs(slopes).sum((0, 1, 3)) + 1e-35).all()


def softmax_attention(q, k, v, segment_ids, causal):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    visible = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tril(visible) if causal else visible, scores, -np.inf)
    weights = np.exp(scores - scores.real.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


@functools.partial(jax.jit, static_argnums=0)
def attend(causal, qkv, segment_ids, dy):
    y, pullback = jax.vjp(lambda x: jp.nn.AttentionCore(causal=causal)(*x, segment_ids), qkv)
    return y, *pullback(dy)


def attention_inputs(rng, length=260):
    *qkv, dy = (rng.normal(size=(1, length, heads, 4)).astype(F32) for heads in (2, 1, 1, 2))
    return qkv, np.sort(rng.integers(0, 3, (1, length))), dy


@pytest.mark.parametrize("causal", [True, slow(False)])
@seeded(8)
@given(RNGS, powers_of_ten(-20, 1), powers_of_ten(-15, 30))
def test_attention_is_a_softmax_at_any_scale(causal, rng, of_queries, of_values):
    qkv, segment_ids, dy = attention_inputs(rng)
    qkv = [x * F32(size).item() for x, size in zip(qkv, (of_queries, 1, of_values), strict=True)]
    y, gradients = attend(causal, qkv, segment_ids, dy)
    assert relative_error(y, softmax_attention(*map(f64, qkv), segment_ids, causal)) < 1e-5
    for at, gradient in enumerate(map(f64, gradients)):
        step = gradient / np.linalg.norm(gradient) + rng.normal(size=gradient.shape) / 99
        moved = [f64(x) + 1e-40j * step * (own == at) for own, x in enumerate(qkv)]
        slope = (softmax_attention(*moved, segment_ids, causal).imag * dy).sum() * 1e40
        np.testing.assert_allclose((gradient * step).sum(), slope, rtol=1e-4)


@pytest.mark.parametrize("causal", [True, slow(False)])
@seeded(16)
@given(RNGS, st.integers(0, 3), st.integers(0, 259), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_what_is_not_finite_reaches_only_the_tokens_that_see_it(causal, rng, which, token, poison):
    qkv, segment_ids, dy = attention_inputs(rng)
    clean = attend(causal, qkv, segment_ids, dy)
    [*qkv, dy][which][0, token, :, 0] = poison
    y, gradients = attend(causal, qkv, segment_ids, dy)
    index, document = np.arange(260), segment_ids[0] == segment_ids[0, token]
    sees = document & (index >= token * causal)
    spoilt = [index == token, sees, sees, index < 0][which]
    np.testing.assert_array_equal(y, np.where(spoilt[None, :, None, None], np.nan, clean[0]))
    for gradient, expected in zip(gradients, clean[1], strict=True):
        np.testing.assert_array_equal(f64(gradient)[0, ~document], f64(expected)[0, ~document])
        assert np.isnan(f64(gradient)[0, token]).all()


@functools.partial(jax.jit, static_argnums=0)
def normalized(norm, x, dy):
    y, pullback = jax.vjp(norm(x.shape[-1], epsilon=1e-6, rngs=nnx.Rngs(0)), x)
    return y, *pullback(dy)


@pytest.mark.parametrize("norm", [jp.nn.RMSNorm, jp.nn.LayerNorm])
@seeded(30)
@given(RNGS, powers_of_ten(-30, 22), st.sampled_from([1, -1e6]))
def test_a_norm_and_its_gradient_at_any_size(norm, rng, size, offset):
    x, dy = ((scale * rng.normal(size=(3, 5000))).astype(F32) for scale in (size, 1))
    x, dy = x + F32(size * offset).item(), dy + x / F32(size).item()

    def centred(v):
        return f64(v) - f64(v).mean(1, keepdims=True) * (norm is jp.nn.LayerNorm)

    root = np.sqrt(np.square(centred(x)).mean(1, keepdims=True) + 1e-6)
    y = centred(x) / root
    dx = (centred(dy) - y * (y * dy).mean(1, keepdims=True)) / root
    for result, expected in zip(normalized(norm, x, dy), (y, dx), strict=True):
        assert relative_error(result, expected) < 3e-6


@jax.jit
def experts(x, kernels, sizes, dy):
    y, pullback = jax.vjp(lambda *xw: jp.grouped_dot(*xw, sizes), x, kernels)
    return y, *pullback(dy)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-6), slow(BF16, 2**-8)])
@seeded(15)
@given(RNGS, st.lists(st.integers(0, 150), min_size=4, max_size=4), powers_of_ten(-30, 30))
def test_the_experts_matmul_for_any_groups(dtype, tolerance, rng, sizes, size):
    shapes, sizes[0] = [(300, 9), (4, 9, 5), (300, 5)], sizes[0] + 1
    x, w, dy = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    x = (f64(x) * size).astype(dtype)
    member = f64(np.searchsorted(np.cumsum(sizes), np.arange(300), "right")[:, None] == range(4))
    expected = (
        np.einsum("mg,mk,gkn->mn", member, f64(x), f64(w)),
        np.einsum("mg,mn,gkn->mk", member, f64(dy), f64(w)),
        np.einsum("mg,mk,mn->gkn", member, f64(x), f64(dy)),
    )
    for result, exact in zip(experts(x, w, np.array(sizes), dy), expected, strict=True):
        assert relative_error(result, exact) < tolerance


@functools.partial(jax.jit, static_argnums=0)
def round_trip(format, x):
    quantized = [getattr(jp, format).quantize(x, role=role) for role in ("x", "dy")]
    return [q.dequantize(dtype) for q in quantized for dtype in {x.dtype, np.dtype(F32)}]


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block", "fp8"])
@pytest.mark.parametrize("dtype", [F32, slow(BF16), slow(jnp.float16)])
def test_a_format_gives_back_every_size_that_a_dtype_holds(format, dtype):
    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    top = float(info.max) * (1 - np.arange(40) * float(info.epsneg))
    sizes = np.geomspace(float(info.tiny) * 4, float(info.max), 200)
    for size in [*top, 0.97 * top[0], *sizes]:
        x = (size * np.array([1, -1, *rng.uniform(0.5, 1, 6)])).astype(dtype)
        for values in round_trip(format, x):
            np.testing.assert_allclose(f64(values), f64(x), rtol=2**-3)
