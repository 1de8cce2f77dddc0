import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.ops.state_space import causal_convolution, state_space_scan
from support import BF16, F32, equations, f64, normal, relative_error, slow_but, with_gradients

# Documents that end inside a chunk and at its edge, that span several, and that reuse an id.
SEGMENTS = np.array([np.repeat([1, 2, 3, 1, 0], [3, 5, 1, 24, 4]), np.ones(37)], np.int32)
scan = jax.jit(state_space_scan, static_argnames="chunk_size")


def inputs(length=37, dtype=F32):
    x, b, c = (
        normal(0, (2, length, 4, 3)),
        normal(1, (2, length, 2, 5)),
        normal(2, (2, length, 2, 5)),
    )
    dt, a = jnp.exp(normal(3, (2, length, 4)) - 2), -jnp.exp(normal(4, 4))
    return x.astype(dtype), dt, a, b.astype(dtype), c.astype(dtype)


def token_by_token(x, dt, a, b, c):
    def step(state, token):
        x, dt, b, c, opens = token
        kept = jnp.where(opens[:, None], 0, jnp.exp(dt * a[None]))
        state = kept[..., None, None] * state + jnp.einsum("bh,bhp,bhn->bhpn", dt, x, b)
        return state, jnp.einsum("bhpn,bhn->bhp", state, c)

    opens = np.diff(SEGMENTS, prepend=-1) != 0
    tokens = [v.swapaxes(0, 1) for v in (x, dt, b.repeat(2, 2), c.repeat(2, 2), opens)]
    return jax.lax.scan(step, jnp.zeros((2, 4, 3, 5)), tokens)[1].swapaxes(0, 1)


@pytest.mark.parametrize("chunk_size", slow_but([1, 4, 8, 64], 2))
def test_chunks_give_the_recurrence_and_its_gradients(chunk_size):
    chunked = functools.partial(state_space_scan, segment_ids=SEGMENTS, chunk_size=chunk_size)
    cotangent = normal(5, (2, 37, 4, 3))
    results = (with_gradients(f, *inputs(), cotangent=cotangent) for f in (chunked, token_by_token))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_the_convolution_is_numpys_on_each_document():
    x, kernel = normal(0, (2, 37, 2), BF16), normal(1, (4, 2))
    y = causal_convolution(x, kernel, SEGMENTS)
    for start, end in [(0, 3), (3, 8), (8, 9), (9, 33)]:
        expected = np.convolve(f64(x)[0, start:end, 1], f64(kernel)[::-1, 1])[: end - start]
        np.testing.assert_allclose(y[0, start:end, 1], expected, atol=1e-6)


@pytest.mark.parametrize("chunk_size", [1, 128])
def test_a_decay_that_bf16_rounds_to_one_still_decays(chunk_size):
    ones = jnp.ones((1, 1001, 1, 1), BF16)
    pulse, rate = jnp.zeros_like(ones).at[0, 0].set(1), jnp.log(jnp.array([0.999]))
    segments = jnp.ones((1, 1001), int)
    y = scan(pulse, jnp.ones((1, 1001, 1)), rate, ones, ones, segments, chunk_size)
    np.testing.assert_allclose(y.ravel(), 0.999 ** np.arange(1001), rtol=1e-4)


def test_a_decay_that_underflows_gives_finite_gradients():
    x, dt, a, b, c = inputs()
    chunked = functools.partial(state_space_scan, segment_ids=SEGMENTS, chunk_size=16)
    results = with_gradients(chunked, x, dt * 1000, a, b, c, cotangent=x)
    assert all(np.isfinite(result).all() for result in results)


def test_nothing_in_it_is_narrow_or_tf32():
    program = jax.make_jaxpr(lambda *v: state_space_scan(*v, SEGMENTS, 8))(*inputs(dtype=BF16))
    sums = [e for e in equations(program) if e.primitive.name in ("dot_general", "exp", "scan")]
    assert {v.aval.dtype for e in sums for v in e.invars} == {np.dtype(F32)}
    precisions = {p for e in sums for p in e.params.get("precision", ())}
    assert precisions == {jax.lax.Precision.HIGHEST}


@pytest.mark.parametrize("narrowed", [1, 2])
def test_a_narrow_time_step_or_rate_is_refused(narrowed):
    values = [v.astype(BF16) if index == narrowed else v for index, v in enumerate(inputs())]
    with pytest.raises(jp.JaxprecError, match="must be FP32"):
        state_space_scan(*values, SEGMENTS, 8)


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    def temporaries(length):
        segments = jnp.ones((2, length), int)
        gradient = jax.grad(lambda *v: state_space_scan(*v, segments, 64).sum(), range(5))
        return (
            jax.jit(gradient).lower(*inputs(length)).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporaries(16384) < 17 * temporaries(1024)
