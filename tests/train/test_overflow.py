"""Steps that assume the usual case, and are taken again where that was wrong."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.ops.assumptions import assume
from jaxprec.programs.compiler import equations
from jaxprec.train import stepper
from support.shared_steps import fit_sharing_steps
from support.training import dna_batch, make_steps, tiny_nemotron

pytestmark = pytest.mark.whole_steps

OVERFLOWING = {3, 4, 11, 12}


class Layer(nnx.Module):
    sequence_parallel = True

    def __init__(self):
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(self, x, rare):
        # The small term tells the programs apart, as their rounding might.
        factor = 1 if assume(~rare) else jnp.where(rare, 0.5, 1 + 2**-16)
        return x * self.scale[...] * factor


class Model(nnx.Module):
    sequence_parallel = True

    def __init__(self):
        self.layers = jp.nn.Stack([Layer(), Layer()], remat="full")


class Squares(train.Task):
    sequence_parallel = True

    def counts(self, batch):
        return {"tokens": jnp.int32(batch["x"].size)}

    def loss(self, model, batch, counts):
        return jnp.square(model.layers(batch["x"], batch["rare"]) - 2).sum() / 8, {}


def batches(index):
    """Only one micro-batch of one device overflows."""
    rare = np.zeros((4, 2), bool)
    rare[2, 1] = index + 1 in OVERFLOWING
    return {"x": np.random.default_rng(index).random((4, 2), np.float32), "rare": rare}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(stepper, "GENERAL_STEPS", 3)

    def run(name, steps, **options):
        options |= {"mesh": train.make_mesh(data=2), "microbatches": 2, "log_every": 1}
        options |= {"steps": steps, "run_dir": tmp_path / name, "schedule": jnp.float32}
        parts = (model := Model()), Squares(), optax.sgd(0.05), batches
        return model, fit_sharing_steps("overflow", *parts, **options)

    return run


def test_each_batch_is_trained_on_once_and_a_stretch_of_overflow_is_missed_once(run, monkeypatch):
    taken, dispatch = [], stepper.Stepper._dispatch

    def noting(self, attempt):
        dispatch(self, attempt)
        taken.append(f"{attempt.step}{'g' * attempt.general}")

    monkeypatch.setattr(stepper.Stepper, "_dispatch", noting)
    _, records = run("run", 12, save=False)
    assert " ".join(taken) == "1 2 3 4 3g 4g 5g 6g 7g 8 9 10 11 12 11g 12g"
    scales, losses = np.ones(2), []
    for batch in map(batches, range(12)):
        x = batch["x"] * np.where(batch["rare"], 0.25, 1)
        error = x * scales.prod() - 2
        losses.append(np.square(error).sum() / 8)
        scales = scales - 0.05 * (error * x).sum() / 4 * scales[::-1]
    assert [record["loss"] for record in records] == pytest.approx(losses, rel=1e-3)
    logged = [(x["step"], x["learning_rate"], x["skipped_steps"]) for x in records]
    assert logged == [(n + 1, n, 0) for n in range(12)]


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_on_either_program(run):
    unbroken, records = run("unbroken", 10, save=False)
    pieces = [run("resumed", steps) for steps in (3, 5, 7, 10)]
    assert [x["loss"] for _, own in pieces for x in own] == [x["loss"] for x in records]
    chex.assert_trees_all_equal(nnx.state(pieces[-1][0]), nnx.state(unbroken))


def test_what_is_assumed_inside_another_transformation_takes_the_general_case():
    class Hidden(Squares):
        def loss(self, model, batch, counts):
            return jax.checkpoint(functools.partial(super().loss, model, counts=counts))(batch)

    model = Model()
    model.layers.remat, model.layers.scan = "none", False
    steps = make_steps(model, task=Hidden())
    state, metrics = steps.train(steps.start(model), batches(2), optimistic=True)
    assert "overflowed" not in metrics
    assert state.step == 1
    assert metrics["loss"] == pytest.approx(Squares().loss(model, batches(2), {})[0])


def test_the_usual_step_of_a_model_with_experts_has_no_further_rounds():
    model = tiny_nemotron(pattern="EE", mtp_depth=0, expert_capacity=1.25, offload_above=100)
    steps = make_steps(model, expert=4)

    def loops(**options):
        traced = steps.trace(steps.abstract_state, dna_batch(0), **options)
        assert traced.out_info[1]["overflowed"].shape == ()
        found = (x for x in equations(traced.jaxpr) if x.primitive.name == "while")
        return [x for x in found if "all_gather" in str(x)]

    assert not loops()
    assert loops(general=True)
