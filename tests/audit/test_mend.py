"""What `mend` leaves alone, and that its result is a function like any other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jaxprec import audit
from support import BF16, F32, equations, relative_error

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 16, 16)).astype(F32)


def attend(x, w, low=BF16):
    h = x.astype(BF16) @ w.astype(BF16) / 8 + 6
    scores = jnp.einsum("qd,kd->qk", h.astype(low), h.astype(low))
    weights = jax.nn.softmax(scores.astype(F32))
    return weights.astype(BF16) @ x.astype(BF16)


def matmul_dtypes(fn, *args):
    found = equations(jax.make_jaxpr(fn)(*args))
    return [e.outvars[0].aval.dtype for e in found if e.primitive.name == "dot_general"]


def test_only_the_faulty_matmul_is_widened_at_any_shape():
    h = X.astype(BF16)
    assert matmul_dtypes(attend, h, W) == [BF16] * 3
    mended = audit.mend(attend, h, W)
    assert matmul_dtypes(mended, h[:5], W)[1:] == [F32, BF16]
    assert "measured-error is widened" in str(mended)


def test_a_sound_or_waived_function_is_unchanged():
    def same(fn, **options):
        return str(jax.make_jaxpr(audit.mend(fn, X, W, **options))(X, W)) == str(
            jax.make_jaxpr(fn)(X, W)
        )

    assert same(lambda x, w: x.astype(BF16) @ w.astype(BF16))
    assert same(attend, waive={"measured-error": "known"})
    assert not same(attend)


@pytest.mark.slow
def test_it_is_differentiated_through_a_widened_loop_and_a_custom_rule():
    def total(x, low=BF16):
        def add(total, _):
            return total + jax.nn.relu(x.astype(low)), None

        sums = lax.scan(add, jnp.zeros(x.shape, low), length=600)[0]
        return jax.nn.softplus(sums.astype(F32).astype(low) / 64 - 9).astype(F32).sum()

    mended = audit.mend(total, X)
    fns = total, mended, lambda x: total(x, F32)
    before, after, exact = jax.jit(lambda x: [jax.value_and_grad(fn)(x) for fn in fns])(X)
    assert relative_error(before, exact) > 0.3 > 0.01 > relative_error(after, exact)


def test_a_narrow_argument_that_stalls_in_a_loop_is_carried_wide():
    def drift(x):
        return lax.fori_loop(0, 100, lambda _, x: x + 1e-3, x)

    x = np.ones(4, BF16)
    mended = audit.mend(drift, x)
    assert not mended.left
    np.testing.assert_array_equal(jax.jit(mended)(x), np.full(4, 1.1, BF16))


def test_a_models_variables_are_changed_in_place_and_other_results_are_kept():
    class Counter(nnx.Module):
        def __init__(self):
            self.counts = nnx.BatchStat(np.zeros(2, F32))

        def __call__(self, bins):
            ones = jnp.ones(len(bins), BF16)
            self.counts[...] += jax.ops.segment_sum(ones, bins, 2).astype(F32)
            return {"rows": len(bins), "name": "counter"}

    model, bins = Counter(), np.zeros(1024, int)
    assert audit.mend(model, bins)(bins) == {"rows": 1024, "name": "counter"}
    assert model.counts[...].tolist() == [1024, 0]


def test_a_rules_finding_is_mended_from_shapes_alone():
    def loss(logits):
        norm = lax.rsqrt(jnp.square(logits).mean(1, keepdims=True))
        return jax.nn.log_softmax(logits * norm).astype(F32), jax.nn.softmax(logits)

    shape = jax.ShapeDtypeStruct((4, 99), BF16)
    mended = audit.mend(loss, shape)
    assert {finding.rule for finding in mended.widened} == {"narrow-softmax", "narrow-variance"}
    assert not audit.check(mended, shape).findings
