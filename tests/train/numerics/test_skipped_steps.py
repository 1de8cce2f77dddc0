"""What every run says of the steps between its records, and of those that it skips."""

import math
import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.train.numerics import inspector
from support.numerics import fit_sharing_surveys
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps

SGD = optax.sgd(0.01)


class Root(nnx.Module):
    """Its result is NaN at a negative input, and its gradient infinite at zero."""

    def __init__(self, gain):
        self.gain = nnx.Param(np.float32(gain))

    def __call__(self, x, limit):
        return x + jnp.sqrt(limit - self.gain[...] + 0 * x)


class Block(nnx.Module):
    def __init__(self, gain):
        self.root = Root(gain)

    def __call__(self, x, limit):
        return self.root(x, limit) / 2


class Net(nnx.Module):
    def __init__(self):
        self.blocks = jp.nn.Stack([Block(gain) for gain in (1, 3, 2)], remat="full")


class Sum(train.Task):
    def counts(self, batch):
        return {"tokens": jnp.int32(batch["x"].size)}

    def loss(self, model, batch, counts):
        # Every step lowers the gains.
        return ((10 - model.blocks(batch["x"], batch["limit"])) * batch["weight"]).sum(), {}


def batch(x=1.0, limit=4.0, weight=1.0):
    """Only the last micro-batch of the last device is unusual."""
    usual = {"x": (1, x), "limit": (4, limit), "weight": (1, weight)}
    return {name: np.float32([old] * 3 + [new]) for name, (old, new) in usual.items()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxprec.train.trainer.save_plot", str)

    def run(batches, steps, name="run", optimizer=SGD, **options):
        options = {"save": False, "log_every": 0, "spike_factor": 20} | options
        options |= {"mesh": train.make_mesh(data=2), "microbatches": 2, "steps": steps}
        parts = Net(), Sum(), optimizer, batches
        return fit_sharing_surveys(("roots", optimizer), *parts, run_dir=tmp_path / name, **options)

    return run


CAUSES = {
    # Once the next step had lowered its gain, blocks/1 would take this batch.
    "forward": (batch(limit=2.999), "blocks/1/root", "the output of blocks/1/root"),
    "backward": (batch(limit=3), "blocks/1/root", "the gradient that blocks/1/root passed back"),
    "data": (batch(x=np.nan), "blocks/0", "the input of blocks/0\n"),
    "loss": (batch(weight=np.inf), "loss", "the loss"),
    "norm": (batch(weight=1e30), "blocks/2/root/gain", "the norm of the gradient of blocks/2"),
}


@pytest.mark.parametrize(("bad", "where", "words"), CAUSES.values(), ids=CAUSES)
def test_a_skipped_step_names_where_it_began_and_costs_no_other_step(
    bad, where, words, run, capsys
):
    [record] = run(lambda step: batch() if step else bad, 3)
    line = f"step 1 was skipped: the first value that is not finite is {words}"
    assert capsys.readouterr().err.count(line) == 1
    assert {key: x for key, x in record.items() if "/" in key} == {f"non_finite/{where}": 1}
    [clean] = run(lambda step: batch(), 2, "clean")
    assert (record["loss"], record["skipped_steps"]) == (clean["loss"], 1)


def test_an_update_that_is_not_finite_is_named_as_the_run_fails(run):
    def spoil(updates, params):
        return {"blocks": updates["blocks"] | {2: {"root": {"gain": jnp.float32(np.inf)}}}}

    with pytest.raises(jp.JaxprecError, match="value was the update of blocks/2/root/gain"):
        run(lambda step: batch(), 9, optimizer=optax.stateless(spoil), max_skipped_steps=2)


def test_a_run_goes_on_if_the_search_fails(run, monkeypatch, capsys):
    def out_of_memory(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(inspector.FaultFinder, "__call__", out_of_memory)
    [record] = run(lambda step: batch(x=1 if step else np.nan), 3)
    assert "the search for where failed (MemoryError: no room)" in capsys.readouterr().err
    assert (record["step"], record["skipped_steps"]) == (3, 1)


def test_a_record_has_the_peaks_and_the_skips_since_the_last_even_across_a_resume(run, tmp_path):
    def batches(step):
        return {1: batch(weight=3), 6: batch(x=np.nan), 4: batch(weight=500)}.get(step, batch())

    class Stopping(train.Tracker):
        def write(self, values):
            if values["step"] == 4:
                os.kill(os.getpid(), signal.SIGTERM)

    each = run(batches, 12, "each", log_every=1)
    with pytest.raises(SystemExit):
        run(batches, 12, log_every=4, save=True, trackers=[Stopping()])
    assert (tmp_path / "run" / "checkpoints" / "5").exists()
    run(batches, 12, log_every=4, save=True)
    records = read_metrics(tmp_path / "run")
    for record, since in zip(records, np.reshape(each, (3, 4)), strict=True):
        for name in ("loss", "grad_norm"):
            assert record[f"max_{name}"] == np.nanmax([own[name] for own in since])
    assert math.isnan(each[6]["max_loss"])
    skips = [{key: x for key, x in record.items() if "/" in key} for record in records]
    assert skips == [{}, {"spike/blocks/2": 5, "non_finite/blocks/0": 7}, {}]
