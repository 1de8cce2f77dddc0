"""Each rule on programs that break it, and on their corrected twins.

A program takes `low`: BF16 in the buggy one, and FP32 in its twin.
"""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import audit
from support import AXIS_TYPES, BF16, F32, user_mesh

E4M3 = jnp.float8_e4m3fn
X, W, IDS = (
    jax.ShapeDtypeStruct(shape, dtype)
    for shape, dtype in [((512, 64), BF16), ((64, 64), F32), ((512,), jnp.int32)]
)
CASES = {}


def breaks(rule):
    def register(program):
        CASES[program.__name__] = rule, program
        return program

    return register


def rules_of(program, *args):
    return {finding.rule for finding in audit.check(program, *args, measure=False).findings}


def frequencies():
    return 1e4 ** -(jnp.arange(64, dtype=F32) / 64)


def rotated(x, angles):
    return x * jnp.cos(angles).astype(BF16) + x[:, ::-1] * jnp.sin(angles).astype(BF16)


@breaks("narrow-rope")
def positions_widened_again(low, x, w, ids):
    return rotated(x, jnp.outer(ids.astype(low).astype(F32), frequencies()))


@breaks("narrow-rope")
def frequencies_in_a_matmul(low, x, w, ids):
    return rotated(x, ids.astype(F32)[:, None] @ frequencies().astype(low).astype(F32)[None])


@breaks("narrow-rope")
def frequencies_rounded_before_the_trace(low, x, w, ids):
    table = (1e4 ** -(np.arange(64) / 64)).astype(low).astype(np.float32)
    return rotated(x, ids[:, None] * table)


@breaks("narrow-rope")
def complex_phases(low, x, w, ids):
    return jnp.exp(1j * (ids[:, None] * frequencies()).astype(low).astype(F32))


@breaks("narrow-rope")
def angles_that_come_in_ready(low, x, w, ids):
    return rotated(x[:64], w.astype(low))


@breaks("narrow-scatter")
def segment_sum(low, x, w, ids):
    return jax.ops.segment_sum(x.astype(low), ids, 4).astype(BF16)


@breaks("narrow-scatter")
def gradient_of_a_lookup(low, x, w, ids):
    return jax.grad(lambda w: (w.astype(low)[ids].astype(BF16) * x).astype(F32).sum())(w)


@breaks("narrow-scatter")
def tokens_added_back_from_their_experts(low, x, w, ids):
    return jnp.zeros(x.shape, low).at[jnp.argsort(ids) // 2].add(x)


@breaks("narrow-softmax")
def softmax(low, x, w, ids):
    return jax.nn.softmax(x.astype(low)).astype(BF16)


@breaks("narrow-softmax")
def log_sum_exp(low, x, w, ids):
    return jax.nn.logsumexp(x.astype(low), axis=1)


@breaks("narrow-softmax")
def squared_error(low, x, w, ids):
    return jnp.square((x @ w.astype(BF16)).astype(low) - 1).mean()


@breaks("narrow-softmax")
def logarithm_of_rounded_probabilities(low, x, w, ids):
    return -jnp.log(jax.nn.softmax(x.astype(F32)).astype(low)[:, 0]).astype(F32).mean()


@breaks("narrow-variance")
def rms_norm(low, x, w, ids):
    y = x.astype(low)
    return (y * lax.rsqrt((y * y).mean(1, keepdims=True) + 1e-6)).astype(BF16)


@breaks("narrow-variance")
def layer_norm(low, x, w, ids):
    y = x.astype(low)
    return (y - y.mean(1, keepdims=True)) / jnp.sqrt(y.var(1, keepdims=True) + 1e-5)


@breaks("narrow-variance")
def clipping(low, x, w, ids):
    return optax.clip_by_global_norm(1.0).update([x.astype(low), w.astype(low)], ())[0]


@breaks("narrow-routing")
def logits_widened_too_late(low, x, w, ids):
    logits = jnp.dot(x, w.astype(BF16), preferred_element_type=low)
    return lax.top_k(jax.nn.softmax(logits.astype(F32)), 2)[1]


@breaks("narrow-routing")
def balancing_bias(low, x, w, ids):
    return jnp.argsort(jax.nn.sigmoid(x.astype(F32) @ w) + w[0].astype(low))[:, -2:]


@breaks("narrow-accumulator")
def cumulative_sum(low, x, w, ids):
    return jnp.cumsum(x.astype(low), 0)


@breaks("narrow-accumulator")
def microbatch_gradients(low, x, w, ids):
    def add(total, rows):
        return total + (rows.T @ rows).astype(low), None

    return lax.scan(add, jnp.zeros(w.shape, low), x.reshape(8, 64, 64))[0]


@breaks("narrow-accumulator")
def state_rounded_after_each_step(low, x, w, ids):
    def step(carry):
        index, state = carry
        return index + 1, (0.999 * state.astype(F32) + x[index]).astype(low)

    return lax.while_loop(lambda carry: carry[0] < ids[0], step, (0, jnp.zeros(64, low)))


@breaks("narrow-accumulator")
def decay_of_a_wide_state(low, x, w, ids):
    decay = jnp.exp(-x.astype(low)) * (ids[:, None] != 0)
    return lax.scan(lambda state, a: (a * state + 1, None), jnp.zeros(64), decay)[0]


@breaks("narrow-accumulator")
def associative_scan(low, x, w, ids):
    return lax.associative_scan(jnp.add, x[:8].astype(low))


@breaks("unsaturated-fp8")
def plain_cast(low, x, w, ids):
    return (x if low == BF16 else jnp.clip(x, -448, 448)).astype(E4M3)


@breaks("unsaturated-fp8")
def clipped_for_the_other_format(low, x, w, ids):
    return jnp.clip(x, -57344, 57344).astype(E4M3 if low == BF16 else jnp.float8_e5m2)


@breaks("unsaturated-fp8")
def scale_from_another_tensor(low, x, w, ids):
    return (w * (448 / jnp.abs(x if low == BF16 else w).max())).astype(E4M3)


@breaks("narrow-collective")
def psum_by_hand(low, x, w, ids):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(AXIS_TYPES[0],))
    add = jax.shard_map(
        lambda x: lax.psum(x.astype(low), "rows"), mesh=mesh, in_specs=P("rows"), out_specs=P()
    )
    return add(x)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_finds_its_bug_on_the_right_lines_and_passes_the_twin(name):
    rule, program = CASES[name]
    report = audit.check(functools.partial(program, BF16), X, W, IDS)
    assert {finding.rule for finding in report.findings} == {rule}
    assert {finding.file for finding in report.findings} == {__file__}
    assert not report.not_checked
    assert not rules_of(functools.partial(program, F32), X, W, IDS)


def step_with(optimizer, dtype):
    def step(params, state, x):
        gradients = jax.grad(lambda p: jnp.tanh(x @ p.astype(BF16)).astype(F32).sum())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = W.update(dtype=dtype)
    return step, params, jax.eval_shape(optimizer.init, params), X


@pytest.mark.parametrize(
    ("optimizer", "dtype", "is_buggy"),
    [
        (optax.sgd(0.1), BF16, True),
        (optax.adamw(optax.cosine_decay_schedule(1e-3, 9)), BF16, True),
        (optax.adam(1e-3, mu_dtype=BF16), F32, False),
        (optax.sgd(0.1, 0.9, accumulator_dtype=BF16), F32, False),
        (optax.sgd(0.1, 0.99, accumulator_dtype=BF16), F32, True),
        (jp.optim.adamw(1e-3, rounding="nearest"), F32, True),
        (optax.adamw(1e-3), F32, False),
        (optax.MultiSteps(optax.lion(1e-3), 2), F32, False),
        (jp.optim.adamw(1e-3), F32, False),
    ],
)
def test_narrow_updates(optimizer, dtype, is_buggy):
    assert rules_of(*step_with(optimizer, dtype)) == ({"narrow-update"} if is_buggy else set())


@pytest.mark.parametrize(("low", "expected"), [(BF16, {"narrow-update"}), (F32, set())])
@pytest.mark.parametrize("rate", [1e-3, 0.5])
def test_an_update_inside_a_loop(low, expected, rate):
    def train(w, x):
        gradient = jax.grad(lambda w: jnp.tanh(x @ w.astype(BF16)).astype(F32).sum())
        return lax.fori_loop(0, 100, lambda _, w: w - rate * gradient(w), w.astype(low))

    assert rules_of(train, W, X) == expected


def test_a_gradient_that_is_added_with_no_rate_is_an_update():
    def step(x):
        return x - jax.grad(lambda x: ((x + 1) * x).astype(F32).sum())(x)

    assert rules_of(step, X) == {"narrow-update"}


def test_a_tensors_scale_is_not_taken_for_a_learning_rate():
    def residual_block(x, w):
        return x + jp.fp8.dot_general(x, w, (((1,), (0,)), ((), ())))

    def step(x, w, rate):
        return x + rate * (x @ w)

    x, w, rate = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(8, 64), (64, 64), ()])
    assert not audit.check(residual_block, x, w).findings
    assert [found.rule for found in audit.check(step, x, w, rate).findings] == ["narrow-update"]


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_the_partitioners_own_sum_is_found_at_the_forward_line(axis_type):
    mesh = user_mesh(axis_type)
    x = X.update(sharding=NamedSharding(mesh, P("rows")))

    def stock(w, x):
        return jnp.square((x @ w.astype(BF16)).astype(F32)).sum()

    def mended(w, x):
        return jnp.square(jp.mxfp8.dot_general(x, w, (((1,), (0,)), ((), ())))).sum()

    with jax.set_mesh(mesh):
        (finding,) = audit.check(jax.grad(stock), W, x).findings
        assert not rules_of(jax.grad(mended), W, x)
    assert (finding.rule, finding.file) == ("narrow-collective", __file__)
    assert finding.line == stock.__code__.co_firstlineno + 1
    assert not rules_of(jax.grad(stock), W, X)


def residual_layers(x, w, ids):
    def layer(x, w):
        return x + 0.5 * jax.nn.gelu(x @ w.astype(BF16) + w[0].astype(BF16)), None

    def loss(stack):
        return lax.scan(jax.checkpoint(layer), x, stack)[0].astype(F32).mean()

    return jax.value_and_grad(loss)(jnp.stack([w] * 12)), layer(x, w)[0]


def with_gradient(fn):
    return lambda x, w, ids: jax.value_and_grad(lambda x: fn(x, w, ids).astype(F32).sum())(x)


ORDINARY = {
    "a scanned residual stream": residual_layers,
    "attention": with_gradient(
        lambda x, w, ids: jax.nn.dot_product_attention(*[x[None, :, None]] * 3)
    ),
    "the sine of an activation": with_gradient(
        lambda x, w, ids: x * jnp.sin(30 * x @ w.astype(BF16))
    ),
    "the sine of an input": with_gradient(lambda x, w, ids: jnp.sin(x)),
    "gates": with_gradient(lambda x, w, ids: jax.nn.silu(x) * jax.nn.softplus(x) * jax.nn.elu(x)),
    "a polynomial": with_gradient(lambda x, w, ids: (x + 1) * (x + 2)),
    "two gradients, added": lambda x, w, ids: (
        jax.grad(lambda x: (x * x).sum())(x) + jax.grad(lambda x: (x * x * x).sum())(x)
    ),
    "one label a row": with_gradient(lambda x, w, ids: jnp.take_along_axis(x, ids[:, None], 1)),
    "one label a row, indexed": with_gradient(lambda x, w, ids: x[jnp.arange(512), ids]),
    "a permutation": with_gradient(lambda x, w, ids: x[jnp.argsort(ids)]),
    "chosen experts": with_gradient(
        lambda x, w, ids: jnp.take_along_axis(x, lax.top_k(x @ w, 2)[1], 1)
    ),
    "a cache": lambda x, w, ids: lax.fori_loop(0, 9, lambda i, c: c.at[i].set(x[i] * 2), x),
    "a sort of values": lambda x, w, ids: jnp.sort(x),
    "a greedy choice": lambda x, w, ids: x.argmax(1),
    "rounded tables": lambda x, w, ids: rotated(x, ids[:, None] * frequencies()),
    "ours": lambda x, w, ids: (
        jp.segment_sum(x, ids, 4),
        jp.mxfp8.quantize(x).data,
        jp.apply_rope(x[:, None], jp.rope_table(ids, 64)),
        jp.cross_entropy(x, ids).mean(),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_mixed_precision_raises_no_alarm(name):
    report = audit.check(ORDINARY[name], X, W, IDS)
    assert (report.findings, report.not_checked) == ((), ())


def test_the_fp8_rule_says_what_the_cast_really_does():
    (finding,) = audit.check(lambda x: x.astype(E4M3), X).findings
    assert "past 448 becomes NaN" in finding.problem
    assert np.isnan(np.float32(465).astype(ml_dtypes.float8_e4m3fn))


def test_the_advice_for_learned_positions_on_a_mesh_works():
    mesh = user_mesh(AXIS_TYPES[0])
    ids = jax.ShapeDtypeStruct((8, 64), jnp.int32, sharding=NamedSharding(mesh, P("rows")))

    def findings(added_in):
        def loss(tables, ids):
            tokens, positions = (
                jp.gather(*x).astype(BF16) for x in zip(tables, (ids, np.arange(64)), strict=True)
            )
            x = (tokens.astype(added_in) + positions.astype(added_in)).astype(BF16)
            return jnp.square(x.astype(F32)).sum()

        with jax.set_mesh(mesh):
            return audit.check(jax.grad(loss), (W, W), ids).findings

    (finding,) = findings(BF16)
    assert "add or multiply in FP32" in finding.fix
    assert "apply_policy" not in finding.fix
    assert not findings(F32)


def test_a_running_sum_is_found_in_a_python_loop_but_a_residual_stream_is_not():
    def total(x, w, ids):
        return sum(jnp.unstack(x[:9]))

    def stream(x, w, ids):
        for _ in range(9):
            x = x + x @ w.astype(BF16)
        return x

    assert (rules_of(total, X, W, IDS), rules_of(stream, X, W, IDS)) == (
        {"narrow-accumulator"},
        set(),
    )
