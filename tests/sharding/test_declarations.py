"""Layers and subclasses from outside the package get their sharding from what they declare."""

import functools
import runpy

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models, train
from jaxprec.sharding.gradient_step import GradientStep
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import split_model
from support import ROOT, equations, normal, relative_error
from support.training import (
    TINY,
    dna_batch,
    loss_and_gradients,
    make_steps,
    step_gradients,
    tiny_nemotron,
)

pytestmark = pytest.mark.whole_steps

OwnModel = runpy.run_path(str(ROOT / "examples" / "own_layer.py"))["Model"]
BATCH = dna_batch(0)


def traced(model, **axes):
    steps = make_steps(model, **axes)
    return steps, list(equations(steps.trace(steps.abstract_state, BATCH).jaxpr))


def tokens_in_norms(program):
    return {e.invars[0].aval.shape[1] for e in program if e.primitive.name == "rsqrt"}


def abstract(cls):
    return nnx.eval_shape(lambda: cls(models.LlamaConfig(**TINY), rngs=nnx.Rngs(0)))


class Plain(models.Llama):
    pass


class Extended(models.Llama):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.extra = jp.nn.Linear(4, 4, rngs=rngs)

    def describe(self):
        return "mine"


class Scaled(models.Llama):
    sequence_parallel = True

    def logits(self, hidden):
        return super().logits(hidden) / 2


class Centred(models.Llama):
    def logits(self, hidden):
        return super().logits(hidden - hidden.mean(1, keepdims=True))


class Looping(models.Llama):
    """`apply_policy` wraps the call of a model with a loop."""

    sequence_parallel = True

    def logits(self, hidden):
        return super().logits(jax.lax.fori_loop(0, 2, lambda _, x: x / 2, hidden))


@pytest.mark.parametrize("cls", [Plain, Extended, Scaled, Looping])
def test_a_subclass_keeps_tensor_parallelism(cls):
    steps, program = traced(abstract(cls), tensor=2)
    assert tokens_in_norms(program) == {12}
    assert not list(steps.layout.remarks())


def test_a_subclass_with_undeclared_code_sees_whole_sequences():
    steps, program = traced(abstract(Centred), tensor=2)
    assert tokens_in_norms(program) == {24}
    assert "since Centred is not declared" in "".join(steps.layout.remarks())


def test_a_layer_of_ones_own_is_sharded_as_it_declares():
    model = nnx.eval_shape(lambda: OwnModel(rngs=nnx.Rngs(0)))
    steps, program = traced(model, fsdp=2, expert=2, tensor=2)
    block = steps.abstract_state.params["layers"][0]
    kernels = block["mix"]["up"]["kernel"], block["routed"]["experts"]["up"]["kernel"]
    assert [x.sharding.shard_shape(x.shape) for x in kernels] == [(6, 96), (1, 24, 48)]
    assert tokens_in_norms(program) == {12}
    operands = {
        v.aval.shape for e in program if e.primitive.name == "dot_general" for v in e.invars
    }
    assert (24, 48) in operands
    assert (48, 96) not in operands


@functools.cache
def own_model_alone():
    model = OwnModel(rngs=nnx.Rngs(0))
    loss, gradients = loss_and_gradients(model, BATCH)
    return model, jax.device_get((loss, nnx.to_pure_dict(gradients)))


@pytest.mark.parametrize(
    "axes",
    [
        {"fsdp": 2, "expert": 2, "tensor": 2},
        pytest.param({"data": 2, "tensor": 3, "microbatches": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"data": 2, "expert": 4, "distributed_optimizer": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_layer_of_ones_own_gives_plain_jaxs_gradients_on_every_axis(axes):
    model, expected = own_model_alone()
    chex.assert_trees_all_close(step_gradients(model, BATCH, **axes), expected, atol=1e-5)


@pytest.mark.exhaustive
def test_a_layer_of_ones_own_trains_in_a_format(tmp_path):
    axes = {"data": 2, "expert": 2, "tensor": 2}
    model = OwnModel(rngs=nnx.Rngs(0))
    jp.apply_policy(model, jp.Policy.named("fp8"))
    options = {"steps": 8, "run_dir": tmp_path, "mesh": train.make_mesh(**axes), "log_every": 1}
    records = train.fit(model, train.CausalLM(), jp.optim.adamw(1e-2), dna_batch, **options)
    assert records[0]["loss"] > 5
    assert records[-1]["loss"] < 2


class Nested(nnx.Module):
    """`dense/kernel` ends `inner/dense/kernel`, which has another shape and sharding."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = jp.nn.Linear(5, 8, rngs=rngs)
        self.inner = nnx.Dict(dense=nnx.Linear(8, 5, rngs=rngs))

    def __call__(self, x):
        return self.inner["dense"](jnp.tanh(self.dense(x)))


def squared_error(model, rows, count):
    return jnp.square(model(rows) - rows).sum() / count, {}


def test_the_gradient_step_serves_a_loop_of_ones_own_and_tells_like_paths_apart():
    model, x, optimizer = Nested(), normal(0, (8, 5)), optax.sgd(0.1, momentum=0.9)
    layout = Layout(model, train.make_mesh(data=2, fsdp=2))
    step = GradientStep(model, layout, grad_dtype=jnp.float32, microbatches=2)

    def sharded(params):
        return step.gradients(squared_error, params, {}, x, 8.0, jnp.int32(0))[0]

    def plain(params):
        return jax.grad(lambda p: squared_error(step.model(p, {}), x, 8.0)[0])(params)

    @functools.partial(jax.jit, static_argnums=0)
    def two_steps(gradient, params):
        state = optimizer.init(params)
        for _ in range(2):
            updates, state = optimizer.update(gradient(params), state)
            params = optax.apply_updates(params, updates)
        return params, state

    params = split_model(model)[0]
    found = two_steps(sharded, layout.pad(params))
    chex.assert_trees_all_close(*jax.device_get((found, two_steps(plain, params))), atol=1e-6)
    trace = layout.specs(found[1])[0].trace
    assert (trace["dense"]["kernel"], trace["inner"]["dense"]["kernel"]) == (
        jax.P(None, "fsdp"),
        jax.P(),
    )


@pytest.mark.slow
def test_shard_latent_gathers_the_latent_kernels_for_each_matmul_and_changes_no_gradient():
    model = functools.partial(tiny_nemotron, pattern="E", mtp_depth=0, latent_size=20)

    def gathers(shard_latent):
        program = traced(model(shard_latent=shard_latent), fsdp=2)[1]
        shapes = [e.outvars[0].aval.shape for e in program if e.primitive.name == "all_gather"]
        return shapes.count((32, 20))

    # `to_latent`, once a step or for both passes. The experts' kernels have three dimensions.
    assert (gathers(False), gathers(True)) == (1, 2)
    found = step_gradients(model(shard_latent=True), BATCH, fsdp=2)
    assert relative_error(found, step_gradients(model(), BATCH)) < 1e-5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jp.nn.ColumnParallel((6, 4), 3), r"units must divide each of \(6, 4\), but is 3"),
        (
            lambda: jp.nn.Linear(2, 8, parallel=jp.nn.ColumnParallel((6,), 3), rngs=nnx.Rngs(0)),
            r"must add up to 8, not \(6,\)",
        ),
        (lambda: jp.nn.RoutedExperts(nnx.List([]), 4, 2), "must hold GroupedLinear layers"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
