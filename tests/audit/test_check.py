"""Findings in code that we did not write, what they say, and what is measured."""

import contextlib
import inspect
import json
import re
import sys

import e3nn_jax as e3nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import audit, testing
from jaxprec.formats import FORMATS
from support import (
    AXIS_TYPES,
    BF16,
    F32,
    MATRIX_PRODUCT,
    f64,
    normal,
    relative_error,
    slow_but,
    user_mesh,
)
from support.training import dna_batch, tiny_llama

IDS = jnp.arange(2048) % 4
ONES = jnp.ones(1024, BF16)


def marked(mark):
    """The number of this file's line that ends in that comment."""
    lines = inspect.getsource(inspect.getmodule(marked)).splitlines()
    return next(at for at, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))


class Reader(nnx.Module):
    def __init__(self):
        self.tables = nnx.List(nnx.Embed(4, 8, dtype=BF16, rngs=nnx.Rngs(n)) for n in range(3))

    def __call__(self, ids):
        return sum(table(ids) for table in self.tables).astype(F32).sum()  # nnx lookup


class LinenReader(linen.Module):
    @linen.compact
    def __call__(self, ids):
        return linen.Embed(4, 8, dtype=BF16, name="bases")(ids).astype(F32).sum()  # linen lookup


def test_stock_nnx_embeddings_are_one_finding_at_the_forward_line():
    report = audit.check(nnx.jit(nnx.grad(lambda model, ids: model(ids))), Reader(), IDS)
    (finding,) = report.findings
    assert (finding.rule, finding.file) == ("narrow-scatter", __file__)
    assert finding.line == marked("nnx lookup")
    assert finding.modules == tuple(f"Reader/tables/{n}" for n in range(3))
    assert finding.inside.startswith("Embed.__call__ (flax/nnx/nn/linear.py:")
    assert "2,048 values into 4 rows" in finding.problem
    # Each row should get 512, and stops at 256.
    assert report.errors == {f"result/tables/{n}/embedding": 0.5 for n in range(3)}
    assert "result/tables/0/embedding is 50% wrong" in str(report)


@pytest.mark.parametrize("decorate", [lambda call: call, nnx.remat, nnx.jit])
def test_layers_are_named_with_no_change_to_a_class_or_to_a_debugger(decorate):
    class Block(Reader):
        @decorate
        def __call__(self, ids):
            assert vars(nnx.Embed)["__call__"] is original
            return super().__call__(ids)

    class Outer(nnx.Module):
        def __init__(self):
            self.reader = Block()

        def __call__(self, ids):
            with contextlib.suppress(AttributeError):
                self.reader(None)  # Its scope must end although it raises.
            return self.reader(ids)

    original, debugger = vars(nnx.Embed)["__call__"], sys.gettrace()
    graphdef, state = nnx.split(Outer())
    gradient = jax.grad(lambda state, ids: nnx.merge(graphdef, state)(ids))
    (finding,) = audit.check(gradient, state, IDS, measure=False).findings
    assert finding.modules == tuple(f"Outer/reader/tables/{n}" for n in range(3))
    assert sys.gettrace() is debugger


def test_the_stock_linen_embedding_from_shapes_alone():
    variables = jax.eval_shape(LinenReader().init, jax.random.key(0), IDS)
    report = audit.check(jax.grad(LinenReader().apply), variables, IDS)
    (finding,) = report.findings
    assert (finding.line, finding.module) == (marked("linen lookup"), "LinenReader/bases")
    assert not report.errors


def test_e3nns_scatter_and_optaxs_cross_entropy():
    def messages(x, receivers):
        return e3nn.scatter_sum(x, dst=receivers, output_size=4)

    (finding,) = audit.check(messages, jnp.ones((2048, 3), BF16), IDS).findings
    assert (finding.rule, finding.file) == ("narrow-scatter", __file__)
    assert "e3nn_jax" in finding.inside

    def loss(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[:8]).mean()

    logits = jnp.zeros((8, 100), BF16)
    for program in (loss, jax.grad(loss)):
        assert {f.rule for f in audit.check(program, logits).findings} == {"narrow-softmax"}
    assert audit.check(loss, logits).errors["result"] == pytest.approx(
        1 - 4.59375 / np.log(100), 1e-3
    )


class Rotary(nnx.Module):
    def __init__(self, cast_on_entry=False):
        self.inv_freq = nnx.Variable(1e4 ** -jnp.linspace(0, 1, 16))
        self.cast_on_entry = cast_on_entry

    def __call__(self, x):
        angles = jnp.outer(jnp.arange(len(x), dtype=F32), self.inv_freq[...].astype(F32))
        inputs = x, angles
        if self.cast_on_entry:
            inputs = jax.tree.map(lambda x: x.astype(BF16), inputs)  # entry cast
        return self.layer(*inputs)

    def layer(self, x, angles):
        return x * jnp.cos(angles.astype(F32)) + x[:, ::-1] * jnp.sin(angles.astype(F32))


def test_both_forms_of_the_rope_bug():
    x = normal(0, (8192, 16), BF16)
    assert not audit.check(Rotary(), x).findings
    (whole,) = audit.check(jax.tree.map(lambda x: x.astype(BF16), Rotary()), x).findings
    assert whole.rule == "narrow-rope"
    assert re.search(r"input args/0/inv_freq .* position 8,192", whole.problem)
    report = audit.check(Rotary(cast_on_entry=True), x)
    assert [(f.rule, f.line) for f in report.findings] == [("narrow-rope", marked("entry cast"))]
    assert report.errors["result"] > 0.3


def add_up(x):
    return jnp.zeros(1, x.dtype).at[jnp.zeros(len(x), int)].add(x)[0]  # the sum


@jax.custom_vjp
def with_own_gradient(x):
    return x


with_own_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.full_like(g, add_up(g)),))


def on_each_device(x):
    mesh = user_mesh(AXIS_TYPES[0])
    return jax.shard_map(
        lambda x: add_up(x)[None], mesh=mesh, in_specs=P("model"), out_specs=P("model")
    )(jnp.tile(x, 2))


NESTINGS = {
    "jit": jax.jit(add_up),
    "remat": jax.checkpoint(add_up),
    "scan": lambda x: lax.map(add_up, jnp.stack([x, x])),
    "while": lambda x: lax.while_loop(lambda s: s < 9, lambda s: add_up(x), x[0]),
    "cond": lambda x: lax.cond(x[0] > 0, add_up, lambda x: x[0], x),
    "shard_map": on_each_device,
    "custom_jvp": jax.custom_jvp(add_up),
    "custom_vjp": lambda x: jax.vjp(with_own_gradient, x)[1](x)[0],
}
NESTINGS["custom_jvp"].defjvps(lambda tangent, _, x: tangent.sum())


@pytest.mark.parametrize("name", NESTINGS)
def test_it_sees_and_widens_what_is_inside(name):
    report = audit.check(NESTINGS[name], ONES)
    assert [finding.line for finding in report.findings] == [marked("the sum")]
    assert (report.errors, report.not_checked) == ({"result": pytest.approx(0.75)}, ())


@pytest.mark.exhaustive
@pytest.mark.whole_steps
def test_the_measured_error_of_an_mxfp8_model_is_its_distance_from_the_fp32_model():
    ids = dna_batch(0)["input_ids"]
    narrow, wide = (tiny_llama(preset, num_layers=1) for preset in ("mxfp8", "fp32"))
    report = audit.check(lambda model: model(ids), narrow)
    run = nnx.jit(lambda model: model(ids))
    assert report.errors["result"] == pytest.approx(relative_error(run(narrow), run(wide)), 0.02)
    assert not report.findings
    kernels = ("attention/out", "attention/qkv", "mlp/down", "mlp/gate_up")
    assert list(report.layer_decibels) == [f"layers/0/{name}" for name in kernels]


def test_a_gradients_products_count_when_the_function_takes_one():
    model, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), 30 + normal(0, (96, 64), F32)
    # Over the tokens these add up to zero, so the inputs' offset cancels in the kernel's gradient.
    weights = (noise := normal(1, (96, 64), F32)) - noise.mean(0)
    gradient = nnx.jit(nnx.grad(lambda model: (model(x) * weights).sum()))
    assert (
        audit.check(gradient, model).layer_decibels[""]
        < 10
        < audit.check(model, x).layer_decibels[""]
    )


def test_an_update_in_place_is_seen():
    model = nnx.Linear(4, 4, param_dtype=BF16, rngs=nnx.Rngs(0))

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    before = f64(model.kernel[...])
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    (finding,) = audit.check(step, model, optimizer, jnp.ones((2, 4))).findings
    assert (finding.rule, finding.count) == ("narrow-update", 2)
    np.testing.assert_array_equal(f64(model.kernel[...]), before)


def test_a_formats_noise_is_in_the_errors_and_is_no_finding():
    x, w = (np.asarray(normal(seed, (32, 32), BF16)) for seed in range(2))
    report = audit.check(lambda x, w: jp.mxfp8.dot_general(x, w, MATRIX_PRODUCT, None, F32), x, w)
    a, b = (FORMATS["mxfp8"].reference(*operand).values for operand in [(x, 1, "x"), (w, 0, "w")])
    assert report.errors["result"] == pytest.approx(relative_error(a @ b, f64(x) @ f64(w)), 1e-3)
    assert not report.findings


def test_a_wide_layers_noise_is_sampled_where_its_outlier_is():
    model = jp.nn.Linear(32, 8, matmul="fp8", rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(1024, 32)).astype(F32)
    # The kernel ignores this feature, but its size sets the scale for all the others.
    x[700, 0], model.kernel[0] = 1e6, 0
    assert audit.check(model, x).layer_decibels[""] < 10


@pytest.mark.slow
def test_a_layer_whose_products_cancel_is_noisy_and_is_left_in_bf16():
    model = nnx.Sequential(*(nnx.Linear(64, 64, rngs=nnx.Rngs(n)) for n in range(2)))
    # A large offset, which the second layer's kernel subtracts away.
    model.layers[0].bias.set_value(30 + 9 * normal(1, (64,), F32))
    unit, kernel = (
        model.layers[0].bias[...] / jnp.linalg.norm(model.layers[0].bias[...]),
        model.layers[1].kernel[...],
    )
    model.layers[1].kernel.set_value(kernel - jnp.outer(unit, unit @ kernel))
    x = normal(0, (96, 64), F32)
    report = audit.check(model, x)

    hidden, kernel = model.layers[0](x), model.layers[1].kernel[...]
    error = relative_error(
        jp.mxfp8.dot_general(hidden, kernel, (((1,), (0,)), ((), ()))), hidden @ kernel
    )
    assert report.layer_decibels["layers/1"] == pytest.approx(-20 * np.log10(error), abs=0.05)
    assert report.layer_decibels["layers/1"] < 10 < 27 < report.layer_decibels["layers/0"]
    assert [report.policy.at(f"layers/{n}").matmul for n in range(2)] == ["mxfp8", "native"]
    assert 'overrides={"layers/1": "bf16"}' in str(report)
    assert type(model.layers[0]) is nnx.Linear
    with pytest.raises(AssertionError, match="layers/1"):
        testing.assert_survives_mxfp8(model, x)


@pytest.mark.parametrize("name", slow_but(FORMATS, 0))
def test_the_noise_is_that_of_the_models_own_format_or_the_one_asked_for(name):
    x, dy = normal(0, (256, 128)), normal(1, (256, 128))

    def gradient(model):
        return nnx.grad(lambda model: (model(x).astype(F32) * dy).sum())(model)

    own = audit.check(gradient, jp.nn.Linear(128, 128, matmul=name, rngs=nnx.Rngs(0)))
    assert own.layer_decibels[""] == pytest.approx(FORMATS[name].gaussian_decibels, abs=0.4)
    assert (own.policy.matmul, own.findings) == (name, ())
    assert f"Signal to noise in {FORMATS[name].title}" in str(own)
    dense = linen.Sequential([linen.Dense(8)])
    arguments = dense.init(jax.random.key(0), x), x
    assert audit.check(dense, *arguments, matmul=name).policy.matmul == name
    converted = jp.linen.apply_policy(dense, jp.Policy.named(name))
    assert audit.check(converted, *arguments).policy.matmul == name


def test_a_linen_models_layers_are_measured_too():
    model, x = linen.Sequential([linen.Dense(64), linen.Dense(8)]), normal(0, (96, 64), F32)
    report = audit.check(model, model.init(jax.random.key(0), x), x)
    assert report.layer_decibels == pytest.approx({"layers_0": 28.5, "layers_1": 28.5}, abs=1)


def test_a_finding_can_be_waived_but_only_with_a_reason():
    def both(x):
        # jaxprec: waive narrow-accumulator: eight terms at most
        return jnp.cumsum(x[:8]), add_up(x)

    report = audit.check(both, ONES)
    assert [f.rule for f in report.findings] == ["narrow-scatter"]
    assert [f.waiver for f in report.waived] == ["eight terms at most"]
    here = f"narrow-scatter@test_check.py:{marked('the sum')}"
    for key, left in [("narrow-scatter", 0), (here, 0), (f"{here}0", 1), ("narrow-rope", 1)]:
        assert len(audit.check(both, ONES, waive={key: "small"}, measure=False).findings) == left
    gradient = jax.grad(lambda model: model(IDS))
    for place, left in [("tables", 0), ("tables/1", 1)]:
        waive = {f"narrow-scatter@{place}": "frozen"}
        assert len(audit.check(gradient, Reader(), waive=waive, measure=False).findings) == left
    with pytest.raises(ValueError, match="needs a reason"):
        audit.check(both, ONES, waive={"narrow-scatter": " "})
    with pytest.raises(ValueError, match="Did you mean 'narrow-scatter'"):
        audit.check(both, ONES, waive={"narrow-scater": "small"})


def test_what_it_cannot_see_into_is_listed():
    def kernel(x, y):
        y[...] = jnp.cumsum(x[...])

    def program(x):
        y = pallas.pallas_call(kernel, out_shape=x, interpret=True)(x)
        return jax.pure_callback(np.cumsum, x, y)  # callback

    report = audit.check(program, jax.ShapeDtypeStruct((8,), BF16))
    line = marked("callback")
    assert report.not_checked == (
        f"pallas_call at {__file__}:{line - 1}",
        f"pure_callback at {__file__}:{line}",
    )
    assert json.loads(report.to_json())["not_checked"] == list(report.not_checked)


def test_a_function_that_cannot_be_traced_gives_its_line_and_the_way_out():
    def branches(x):
        return x if x.sum() > 0 else -x  # python if

    expected = rf"branches cannot be traced: .*test_check.py:{marked('python if')}.* use jnp.where"
    with pytest.raises(jp.JaxprecError, match=expected):
        audit.check(branches, ONES)
    with pytest.raises(jp.JaxprecError, match="takes a function and its arguments"):
        audit.check(ONES)


def test_the_assertions():
    def mended(x):
        return jp.segment_sum(x, jnp.zeros(len(x), int), 1)

    for assertion in (testing.assert_audits_clean, testing.assert_close_to_fp32):
        assertion(mended, ONES)
        with pytest.raises(AssertionError, match="narrow-scatter"):
            assertion(add_up, ONES)
    with pytest.raises(ValueError, match="needs real arrays"):
        testing.assert_close_to_fp32(mended, jax.ShapeDtypeStruct((4,), BF16))


def test_state_is_followed_in_a_tuple_in_an_optimizer_and_in_a_model():
    def step(state, extra, x):
        count, total = state
        return (count + 1, total + x), {"sum": extra["sum"] + 2 * x}, count

    zero, one = np.zeros((), BF16), np.ones((), BF16)
    report = audit.check(step, (0, zero), {"sum": zero}, one, steps=512)
    assert report.errors == {"result/0/0": 0, "result/0/1": 0.5, "result/1/sum": 0.5, "result/2": 0}
    assert not audit.check(step, (0, zero), {"sum": zero}, one, steps=200).findings

    def count(model):
        model.seen[...] += 1

    model = nnx.Dict(seen=nnx.Variable(jnp.asarray(zero)))
    (finding,) = audit.check(count, model, steps=512).findings
    assert (finding.error, finding.stored, model.seen[...]) == (0.5, "args/0/seen", 0)


@pytest.mark.parametrize(
    ("fn", "steps", "message"),
    [
        (jnp.sum, 2, r"fed back as the first argument.* bfloat16\[1024\].* bfloat16\[\]"),
        (lambda x: x.astype(F32), 2, "must keep its shape and dtype"),
        (jnp.abs, 0, "1 or more"),
        (jnp.abs, 2.5, "a whole number"),
    ],
)
def test_steps_need_a_result_that_can_be_fed_back(fn, steps, message):
    with pytest.raises(jp.JaxprecError, match=message):
        audit.check(fn, ONES, steps=steps)


def test_a_rounded_constant_is_seen_in_a_function_traced_before_and_jax_is_left_as_it_was():
    decay = jax.jit(lambda w: w * 0.999)
    before = str(decay.trace(ONES).jaxpr), jnp.array, jax.custom_vjp.__call__
    assert "becomes exactly 0 or 1" in str(audit.check(decay, ONES))
    assert (str(decay.trace(ONES).jaxpr), jnp.array, jax.custom_vjp.__call__) == before
