import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.matmul import dot
from jaxprec.ops.state_space import state_space_scan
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
    return x.astype(dtype), dt, a, b.astype(dtype), c.astype(dtype), normal(6, 4)


def token_by_token(x, dt, a, b, c, skip):
    def step(state, token):
        x, dt, b, c, opens = token
        kept = jnp.where(opens[:, None], 0, jnp.exp(dt * a[None]))
        state = kept[..., None, None] * state + jnp.einsum("bh,bhp,bhn->bhpn", dt, x, b)
        return state, jnp.einsum("bhpn,bhn->bhp", state, c) + skip[None, :, None] * x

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


def test_in_bf16_only_its_matmuls_operands_and_its_results_are_rounded():
    narrow, cotangent = inputs(dtype=BF16), normal(5, (2, 37, 4, 3), BF16)
    chunked = functools.partial(state_space_scan, segment_ids=SEGMENTS, chunk_size=8)
    wide = [v.astype(F32) for v in narrow]
    actual = with_gradients(chunked, *narrow, cotangent=cotangent)
    expected = with_gradients(token_by_token, *wide, cotangent=cotangent.astype(F32))
    assert [v.dtype for v in actual] == [BF16, *(v.dtype for v in narrow)]
    assert max(map(relative_error, actual, expected)) < 1e-2


@pytest.mark.parametrize("chunk_size", [1, 128])
def test_a_decay_that_bf16_rounds_to_one_still_decays(chunk_size):
    ones = jnp.ones((1, 1001, 1, 1), BF16)
    pulse, rate = jnp.zeros_like(ones).at[0, 0].set(1), jnp.log(jnp.array([0.999]))
    segments = jnp.ones((1, 1001), int)
    y = scan(pulse, jnp.ones((1, 1001, 1)), rate, ones, ones, jnp.zeros(1), segments, chunk_size)
    # Two roundings to BF16, of the state's copy and of y, and none that compounds.
    np.testing.assert_allclose(f64(y).ravel(), 0.999 ** np.arange(1001), rtol=2**-7)


def test_a_decay_that_underflows_gives_finite_gradients():
    x, dt, *rest = inputs()
    chunked = functools.partial(state_space_scan, segment_ids=SEGMENTS, chunk_size=16)
    results = with_gradients(chunked, x, dt * 1000, *rest, cotangent=x)
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_matmuls_take_the_activations_dtype_and_all_else_is_fp32(dtype, monkeypatch):
    monkeypatch.setattr(dot, "_emulates_bf16", lambda: False)
    gradient = jax.grad(lambda *v: state_space_scan(*v, SEGMENTS, 8).astype(F32).sum(), range(6))
    found = list(equations(jax.make_jaxpr(gradient)(*inputs(dtype=dtype))))
    matmuls = [e for e in found if e.primitive.name == "dot_general"]
    wide = [e for e in matmuls if any(v.aval.dtype != BF16 for v in e.invars)]
    # In BF16, only the decays' two running sums, twice, and their gradient.
    assert len(wide) == (5 if dtype == BF16 else len(matmuls))
    assert {p for e in wide for p in e.params["precision"]} == {jax.lax.Precision.HIGHEST}
    sums = [e for e in found if e.primitive.name in ("dot_general", "exp", "reduce_sum", "add")]
    assert BF16 not in [e.outvars[0].aval.dtype for e in sums]


def test_the_backward_pass_keeps_no_decay_matrix():
    segments = jnp.ones((2, 256), int)
    kept = jax.eval_shape(
        lambda *v: jax.vjp(lambda *v: state_space_scan(*v, segments, 64), *v)[1], *inputs(256)
    )
    # The largest is a mask that the four heads share.
    assert max(v.size for v in jax.tree.leaves(kept)) <= 2 * 256 * 64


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
