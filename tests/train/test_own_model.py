"""A model and a task that are not ours, with state, side outputs, dropout and tied weights."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.runs.run_folder import saved_steps
from jaxprec.train import Task, make_mesh
from support import normal
from support.shared_steps import fit_sharing_steps
from support.training import make_steps, read_metrics

pytestmark = pytest.mark.whole_steps


class Layer(nnx.Module):
    def __init__(self, dropout, rngs):
        self.dense = jp.nn.Linear(8, 8, rngs=rngs)
        self.gain = nnx.Param(jnp.ones((1, 8)))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))
        self.load = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        x = self.dropout(jnp.tanh(self.dense(x)) * self.gain[...])
        return x, (x > 0).sum()


class Net(nnx.Module):
    def __init__(self, dropout=0.0, tied=False):
        rngs = nnx.Rngs(0)
        self.layers = jp.nn.Stack([Layer(dropout, rngs) for _ in range(4)], remat="full")
        self.out = jp.nn.Linear(8, 8, rngs=rngs)
        if tied:
            self.out.kernel = self.layers[0].dense.kernel


class Regression(Task):
    def counts(self, batch):
        return {"rows": jnp.float32(len(batch["x"]))}

    def loss(self, model, batch, counts):
        hidden, loads = model.layers.with_side_outputs(batch["x"])
        error = jnp.square(model.out(hidden) - batch["y"]).sum() / counts["rows"]
        # Reading a sharded kernel directly must give all of it.
        penalty = jnp.square(model.out.kernel[...]).sum() * len(hidden) / counts["rows"]
        return error + penalty, {"loads": jnp.stack(loads), "penalty": penalty}

    def after_step(self, model, side):
        for layer, load in zip(model.layers, side["loads"], strict=True):
            layer.load[...] += load.astype(jnp.float32)


def batches(step):
    return {"x": normal(step, (16, 8)), "y": normal(step + 100, (16, 8))}


def poisoned(*bad_steps):
    def batch(step):
        return batches(step) | ({"y": jnp.full((16, 8), np.nan)} if step in bad_steps else {})

    return batch


def train(model, run_dir, steps, batches=batches, **options):
    options = {"mesh": make_mesh(data=1), "log_every": 1} | options
    options |= {"steps": steps, "run_dir": run_dir}
    key = Net, model.layers[0].dropout.rate
    return fit_sharing_steps(key, model, Regression(), jp.optim.adamw(1e-2), batches, **options)


def arrays(model):
    return jax.device_get(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))))


@pytest.mark.parametrize("tied", [False, True])
def test_a_sharded_scanned_step_equals_a_plain_one(tied):
    plain, task, batch = Net(tied=tied), Regression(), batches(0)
    gradient = nnx.value_and_grad(lambda m: task.loss(m, batch, task.counts(batch)), has_aux=True)
    (loss, side), gradients = nnx.jit(gradient)(plain)

    model = Net(tied=tied)
    steps = make_steps(model, task=task, optimizer=optax.sgd(1.0), microbatches=2, data=2, fsdp=2)
    state, metrics = steps.train(steps.start(model), steps.place(batch))
    expected = jax.tree.map(jnp.subtract, nnx.state(plain, nnx.Param), gradients)
    chex.assert_trees_all_close(jax.device_get(state.params), nnx.to_pure_dict(expected), atol=1e-5)
    chex.assert_trees_all_close(
        [metrics["loss"], metrics["penalty"]], [loss, side["penalty"]], rtol=1e-5
    )
    layers = state.variables["layers"].values()
    assert [int(layer["calls"]) for layer in layers] == [2] * 4
    assert [float(layer["load"]) for layer in layers] == side["loads"].tolist()


@pytest.mark.slow
def test_each_row_and_microbatch_draws_its_own_dropout():
    class Masks(Regression):
        def loss(self, model, batch, counts):
            kept = (model.layers[0].dropout(jnp.ones((len(batch["x"]), 256))) > 0).sum(0)
            return super().loss(model, batch, counts)[0], {"loads": kept.reshape(4, 64)}

    model = Net(dropout=0.5, tied=True)
    steps = make_steps(model, task=Masks(), microbatches=2, data=2)
    batch = jax.tree.map(lambda x: x[:4], batches(0))
    side = jax.jit(steps.gradients)(steps.start(model), batch, {"rows": 4.0})[3]
    assert set(np.ravel(side["loads"])) == {0, 1, 2, 3, 4}


@pytest.mark.slow
def test_state_and_random_streams_survive_a_resume(tmp_path):
    unbroken, resumed = Net(dropout=0.3), Net(dropout=0.3)
    options = {"mesh": make_mesh(data=2), "microbatches": 2}
    train(unbroken, tmp_path / "a", 4, **options)
    train(Net(dropout=0.3), tmp_path / "b", 2, **options)
    train(resumed, tmp_path / "b", 4, **options)
    chex.assert_trees_all_equal(arrays(resumed), arrays(unbroken))
    assert resumed.layers[3].calls[...] == 8


@pytest.mark.slow
def test_a_non_finite_step_is_counted_and_changes_nothing(tmp_path):
    skipping, clean = Net(), Net()
    train(skipping, tmp_path / "a", 4, poisoned(1, 3), max_skipped_steps=2)
    train(clean, tmp_path / "b", 2, lambda step: batches(2 * step))
    chex.assert_trees_all_equal(arrays(skipping), arrays(clean))
    records = read_metrics(tmp_path / "a")
    assert [record["skipped_steps"] for record in records] == [0, 1, 1, 2]
    assert [record["loss"] is None for record in records] == [False, True, False, True]


def test_a_run_of_non_finite_steps_stops_and_leaves_the_model_usable(tmp_path):
    model = Net()
    with pytest.raises(RuntimeError, match="not finite for 3 steps in a row, up to step 5"):
        train(model, tmp_path, 100, poisoned(*range(2, 100)), max_skipped_steps=3, log_every=50)
    chex.assert_tree_all_finite(arrays(model))


@pytest.mark.slow
def test_the_newest_checkpoints_and_the_best_are_kept(tmp_path):
    def drifting(step):
        return batches(0) | {"y": jnp.full((16, 8), 1.0 if step < 5 else -50.0)}

    options = {
        "eval_batches": [drifting(0)],
        "eval_every": 1,
        "checkpoint_every": 3,
        "checkpoint_keep": 2,
    }
    for steps in (10, 14):
        train(Net(), tmp_path, steps, drifting, **options)
    best = min(read_metrics(tmp_path), key=lambda record: record["eval_loss"])["step"]
    assert 1 < best < 9
    # The loss leaps at step 6, so the last checkpoint before that stays too, through the resume.
    assert saved_steps(tmp_path) == sorted({4, best, 12, 14})


@pytest.mark.slow
def test_the_held_out_loss_is_one_mean_over_uneven_batches_without_dropout(tmp_path):
    model, whole = Net(dropout=0.5), batches(9)
    uneven = [jax.tree.map(lambda x, at=at: x[at], whole) for at in (slice(4), slice(4, 16))]
    (record,) = train(model, tmp_path, 1, eval_batches=uneven, microbatches=2)
    model.eval()
    assert record["eval_loss"] == pytest.approx(
        float(Regression().loss(model, whole, {"rows": 16})[0])
    )
