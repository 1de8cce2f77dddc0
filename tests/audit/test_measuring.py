"""Faults that only a measurement finds, on the line where each is born, and `mend` on each.

A program takes `low`: a narrow float in the faulty one, and FP32 in its twin.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import softmax

from jaxprec import audit
from jaxprec.optim.rounding import round_stochastically
from support import BF16, F32

F16, E4M3 = jnp.float16, jnp.float8_e4m3fn
KEY = np.array([0, 7], np.uint32)


class Fault(NamedTuple):
    program: Callable
    args: tuple
    low: object
    steps: int
    is_stored: bool


FAULTS = {}


def fault(*args, low=BF16, steps=1, is_stored=False):
    """An argument that is a function gets `low`."""

    def register(program):
        FAULTS[program.__name__] = Fault(program, args, low, steps, is_stored)
        return program

    return register


def gaussian(seed, *shape, mean=0.0, std=1.0):
    return np.random.default_rng(seed).normal(mean, std, shape).astype(F32)


def stored(x):
    return lambda low: x.astype(low)


@fault(gaussian(0, 512, 8, mean=1, std=0.1))
def gradients_summed_in_a_python_loop(low, gradients):
    total = jnp.zeros(8, low)
    for gradient in jnp.unstack(gradients.astype(low)):
        total = total + gradient  # born
    return total


@fault(gaussian(0, 8, 256, mean=30))
def variance_as_a_difference(low, x):
    x = x.astype(low)
    return (x * x).mean(1) - x.mean(1) ** 2  # born


@fault(*(gaussian(n, 64, 32, mean=6).astype(BF16) for n in range(2)), gaussian(2, 64, 8))
def logits_rounded_before_the_softmax(low, q, k, v):
    logits = jnp.einsum("qd,kd->qk", q, k, preferred_element_type=low)  # born
    weights = jax.nn.softmax(logits.astype(F32))
    return weights @ v


@fault(gaussian(0, 4, 4096))
def alibi(low, scores):
    bias = (0.25 * jnp.arange(4096.0)).astype(low)  # born
    masked = jnp.where(jnp.arange(4096) < 4000, scores + bias.astype(F32), -1e9)
    return jax.nn.softmax(masked)


@fault(gaussian(0, 64, mean=-80, std=9), gaussian(1, 64, std=0.02))
def ratio_of_log_probabilities(low, old, change):
    kept = old.astype(low)  # born
    return jnp.exp(old + change - kept.astype(F32))


@fault(stored(gaussian(0, 64, mean=-80, std=9)), gaussian(0, 64, mean=-80, std=9), is_stored=True)
def ratio_of_stored_log_probabilities(low, old, new):
    difference = new - old.astype(F32)  # born
    return jnp.exp(difference)


@fault(*(gaussian(n, 16, 64, std=90) for n in range(3)), low=F16)
def scores_overflow(low, q, k, v):
    q, k = q.astype(low), k.astype(low)
    scores = q @ k.T  # born
    return jax.nn.softmax(scores.astype(F32) / 8e4) @ v


@fault(gaussian(0, 16, 16), gaussian(1, 32, 16), low=F16)
def gradients_underflow(low, w, x):
    def loss(w):
        y = jnp.tanh(x.astype(low) @ w.astype(low))
        return 1e-8 * jnp.square(y.astype(F32)).sum()  # born

    return jax.grad(loss)(w)


@fault(gaussian(0, 512).astype(BF16), gaussian(1, 512, std=0.01), KEY)
def decay_before_a_stochastic_rounding(low, w, update, key):
    decayed = w.astype(low) * 0.999  # born
    return round_stochastically(decayed.astype(F32) + update, jax.random.bits(key, w.shape))


@fault(stored(np.zeros(4)), np.arange(4), steps=600, is_stored=True)
def tokens_counted_from_call_to_call(low, counts, experts):
    return counts + jax.nn.one_hot(experts, 4, dtype=low).sum(0)  # born


@fault(KEY)
def a_draw_from_equal_logits(low, key):
    return jax.random.categorical(key, jnp.zeros((32, 2000), low))  # born


@fault(KEY)
def a_rare_event(low, key):
    u = jax.random.uniform(key, (8192,), low)  # born
    return u < 1e-3


@fault(gaussian(0, 16, 64, std=200), low=F16)
def an_overflow_that_ends_as_zeros(low, x):
    x = x.astype(low)
    squares = x * x  # born
    return x.astype(F32) / squares.astype(F32).mean(1, keepdims=True)


@fault(gaussian(0, 64, 16) * (np.arange(64) > 0)[:, None].astype(F32), low=F16)
def an_epsilon_that_is_zero(low, x):
    size = jnp.abs(x).max(1, keepdims=True).astype(low)
    size = size + 1e-8  # born
    return x / size.astype(F32)


@fault(gaussian(0, 8, 16), np.arange(8) > 0, low=F16)
def a_mask_that_is_infinite(low, scores, valid):
    masked = jnp.where(valid[:, None], scores.astype(low), -1e9)  # born
    return jax.nn.softmax(masked.astype(F32))


@fault(np.r_[1, np.linspace(0.1, 0.9, 63)].astype(F32))
def a_clip_that_does_not_clip(low, p):
    p = p.astype(low)
    clipped = jnp.minimum(p, 1 - 1e-6)  # born
    return -jnp.log1p(-clipped.astype(F32))


@fault(gaussian(0, 256, mean=7))
def one_less_a_probability(low, logits):
    p = jax.nn.sigmoid(logits).astype(low)  # born
    return 1 - p.astype(F32)


@fault(np.arange(1000, 1256), gaussian(0, 2048, 4))
def ids_that_pass_through_floats(low, ids, table):
    packed = ids.astype(low)  # born
    return table[packed.astype(jnp.int32)]


@fault(gaussian(0, 600))
def a_causal_mask_from_positions(low, x):
    positions = jnp.arange(600, dtype=low)  # born
    return jnp.where(positions[:, None] >= positions, x, 0).sum(1)


@fault(np.arange(64, dtype=F32) * 60 + 1e6)
def timestamps(low, times):
    times = times.astype(low)  # born
    return jnp.diff(times.astype(F32))


@fault(gaussian(0, 32, 32, std=1e-3), gaussian(1, 32, 32), low=E4M3)
def fp8_with_no_scale(low, w, x):
    w = jnp.clip(w, -448, 448).astype(low)  # born
    return x @ w.astype(F32)


@fault(gaussian(0, 32, 32, std=900), gaussian(1, 32, 32), low=E4M3)
def fp8_that_saturates(low, w, x):
    largest = float(jnp.finfo(low).max)
    w = jnp.clip(w, -largest, largest)  # born
    return x @ w.astype(low).astype(F32)


@fault(gaussian(0, 16, 3, mean=40))
def distances_by_a_matmul(low, x):
    x, squares = x, jnp.square(x).sum(1)
    products = (x @ x.T).astype(low)  # born
    return squares[:, None] + squares - 2 * products.astype(F32)


@fault(gaussian(0, 64, 8) + 9 * gaussian(1, 64, 1), gaussian(2, 8))
def a_solve(low, x, b):
    gram = (x.T @ x).astype(low)  # born
    return jnp.linalg.solve(gram.astype(F32), b)


@fault(gaussian(0, 64))
def a_rate_that_becomes_one(low, x):
    rate = jnp.asarray(0.999, low)  # born
    return lax.fori_loop(0, 500, lambda _, x: x * rate.astype(F32), x)


@fault(F32(0))
def a_loop_that_never_ends(low, start):
    def step(time):
        return time + 1  # born

    return lax.while_loop(lambda time: time < 300, step, start.astype(low))


@fault(
    gaussian(0, 64).astype(BF16), gaussian(1, 64, 2), gaussian(2, 2, 1, std=1e-3), is_stored=True
)
def an_adapter_merged_into_its_weight(low, w, a, b):
    return w.astype(low) + (a @ b)[:, 0].astype(low)  # born


@fault(stored(gaussian(0, 64, mean=2, std=0.1)), gaussian(1, 64), steps=50, is_stored=True)
def a_slow_average(low, average, x):
    wide = average.astype(F32) + 1e-3 * (x - average.astype(F32))
    return wide.astype(low)  # born


def called(name, low):
    program, args, *_ = FAULTS[name]
    return functools.partial(program, low), *(x(low) if callable(x) else x for x in args)


def born(program):
    lines, first = inspect.getsourcelines(program)
    return next(at for at, line in enumerate(lines, first) if line.endswith("# born\n"))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_where_it_is_born_and_its_twin_passes(name):
    program, _, low, steps, _ = FAULTS[name]
    report = audit.check(*called(name, low), steps=steps)
    assert [(f.file, f.line) for f in report.findings[:1]] == [(__file__, born(program))], report
    assert not audit.check(*called(name, F32), steps=steps).findings


def distance(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# As it is written: XLA would otherwise skip some of the roundings.
exactly = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
RANDOM = {"a_draw_from_equal_logits", "a_rare_event"}
USUAL = {"logits_rounded_before_the_softmax", "a_rate_that_becomes_one", "gradients_underflow"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in USUAL else pytest.mark.exhaustive)
        for name, case in FAULTS.items()
        if not case.is_stored and name not in RANDOM
    ],
)
def test_the_mended_function_gives_what_its_fp32_twin_does(name):
    fn, *args = called(name, FAULTS[name].low)
    mended = audit.mend(fn, *args)
    result = exactly(mended)(*args)
    assert (mended.left, result.dtype) == ((), jax.eval_shape(fn, *args).dtype)
    assert distance(result, jax.jit(called(name, F32)[0])(*args)) < 0.02
    assert not audit.check(mended, *args).findings


@pytest.mark.parametrize("name", [name for name, case in FAULTS.items() if case.is_stored])
def test_a_fault_in_stored_state_is_named_and_nothing_is_changed(name):
    fn, *args = called(name, BF16)
    with pytest.warns(UserWarning, match="stored state, args/0"):
        mended = audit.mend(fn, *args, steps=FAULTS[name].steps)
    assert str(jax.make_jaxpr(mended)(*args)) == str(jax.make_jaxpr(fn)(*args))
    assert [finding.stored for finding in mended.left] == ["args/0"]


def test_the_error_is_that_of_the_roundings_which_xla_would_skip():
    fn, *args = called("logits_rounded_before_the_softmax", BF16)
    q, k, v = (x.astype(float) for x in args)
    rounded, exact = (softmax(x.astype(float), 1) @ v for x in ((q @ k.T).astype(BF16), q @ k.T))
    error = distance(rounded, exact)
    assert 0.1 < error == pytest.approx(audit.check(fn, *args).errors["result"], 1e-3)


@pytest.mark.slow
def test_mended_draws_reach_every_class():
    fn, key = called("a_draw_from_equal_logits", BF16)
    with warnings.catch_warnings(action="error"):
        mended = audit.mend(fn, key)
    before, after = jax.jit(lambda key: (fn(key), mended(key)))(key)
    assert before.max() < 1000 < np.quantile(after, 0.75)
