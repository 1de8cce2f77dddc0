"""Branches, skipped batches, skipped spikes and permanent checkpoints, through `fit`."""

import json
import shutil
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.errors import InputError, TrainingError
from jaxprec.runs.checkpoints import Checkpoints
from jaxprec.runs.history import Phase
from jaxprec.runs.run_folder import saved_steps
from jaxprec.train import Task, make_mesh
from support import bigram
from support.bigram import batch, contents
from support.shared_steps import fit_sharing_steps
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps

ADAM = jp.optim.adamw(0.1)


def train(run_dir, steps=8, batches=batch, **options):
    return bigram.train(run_dir, steps, batches, ADAM, **options)


def stored(run, step):
    return jax.device_get(ocp.StandardCheckpointer().restore(run / f"checkpoints/{step}"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    return folder, train(folder, checkpoint_every=4)


@pytest.fixture
def parent(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "a@b")


def test_a_branch_with_no_change_equals_its_parent_and_leaves_it_alone(parent, trained, tmp_path):
    def unread_before_step_5(step):
        assert step == 0 or step >= 4
        return batch(step)

    before, (losses, table) = contents(parent), trained[1]
    branch = train(tmp_path / "b", batches=unread_before_step_5, branch_from=f"{parent}@4")
    assert branch == (losses[4:], table)
    chex.assert_trees_all_equal(stored(tmp_path / "b", 8), stored(parent, 8), strict=True)
    assert contents(parent) == before


def test_a_branch_that_has_taken_no_step_outlives_its_parent(parent, trained, tmp_path):
    train(tmp_path / "b", 4, branch_from=f"{parent}@4")
    shutil.rmtree(parent)
    assert train(tmp_path / "b", branch_from="a@b@4")[1] == trained[1][1]
    recorded = json.loads((tmp_path / "b/run.json").read_text())["parent"]
    assert (recorded["folder"], recorded["step"]) == (str(parent), 4)
    with pytest.raises(InputError, match=r"already holds a branch from .*@4"):
        train(tmp_path / "b", 9, branch_from=f"{trained[0]}@8")


def test_a_branch_that_dies_before_its_first_checkpoint_starts_again(parent, trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lambda *_: sys.exit(137))
        with pytest.raises(SystemExit):
            train(parent.with_name("b"), branch_from="a@b@4")
    assert train(parent.with_name("b"), branch_from="a@b@4")[1] == trained[1][1]


@pytest.mark.parametrize(
    ("branch_from", "run_dir", "message"),
    [
        ("a", "new", "RUN_DIR@STEP"),
        ("a@b@-4", "new", "RUN_DIR@STEP"),
        ("a@b@5", "new", "no checkpoint '5'. Choose from: last, best, 4, 8"),
        ("a@b@best", "new", "has a held-out loss"),
        ("a@b@last", "new", "For 6 more steps, set train.steps=14"),
        ("nowhere@4", "new", "not a run folder"),
        ("a@b@4", "a@b", "leaves its parent alone"),
        ("elsewhere@4", "a@b", "already holds a run"),
    ],
)
def test_a_mistaken_branch_is_refused_and_writes_nothing(parent, branch_from, run_dir, message):
    before = contents(parent.parent)
    with pytest.raises(InputError, match=message):
        train(parent.with_name(run_dir), 6, branch_from=branch_from)
    assert contents(parent.parent) == before


def test_a_damaged_parent_is_named_and_no_other_step_is_taken_for_it(parent, tmp_path):
    (parent / "checkpoints/8/manifest.ocdbt").write_bytes(b"")
    before = contents(parent)
    with pytest.raises(InputError, match=r"a@b/checkpoints/8 .* Branch from another step"):
        train(tmp_path / "b", 9, branch_from=f"{parent}@8")
    assert (contents(parent), saved_steps(tmp_path / "b")) == (before, [])


def test_skipped_batches_are_never_read_and_the_place_outlasts_the_setting(parent, tmp_path):
    kept = [0, 1, 2, 3, 6, 9, 10, 11]
    losses, table = train(tmp_path / "reference", batches=lambda step: batch(kept[step]))

    def poisoned(index):
        assert index in kept
        return batch(index)

    options = {"batches": poisoned, "branch_from": f"{parent}@4"}
    train(tmp_path / "b", 6, skip_batches=[(8, 9), (5, 6)], **options)
    assert train(tmp_path / "b", **options) == (losses[4:], table)


def test_any_ranges_leave_out_just_their_batches():
    rng = np.random.default_rng(0)
    for _ in range(200):
        ranges = np.sort(rng.integers(1, 30, (3, 2))).tolist()
        step, skipped = rng.integers(0, 8, 2).tolist()
        phase = Phase(step=step, skipped_batches=skipped, settings={"train.skip_batches": ranges})
        left_out = {n - 1 for first, last in ranges for n in range(first, last + 1)}
        expected = [index for index in range(step + skipped, 80) if index not in left_out]
        assert [phase.batch_after(step + n) for n in range(30)] == expected[:30]


@pytest.mark.parametrize(
    "options",
    [
        {"skip_batches": [(5, 4)]},
        {"skip_batches": [(0, 4)]},
        {"skip_batches": [1, 2, 3]},
        {"spike_factor": 1},
        {"spike_factor": float("nan")},
        {"checkpoint_keep_every": -1},
    ],
)
def test_bad_settings_are_named(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        train(tmp_path, **options)


def test_permanent_checkpoints_are_saved_and_stay_when_the_setting_goes(tmp_path):
    train(tmp_path, 7, checkpoint_every=2, checkpoint_keep=1, checkpoint_keep_every=3)
    assert saved_steps(tmp_path) == [3, 6, 7]
    train(tmp_path, 10, checkpoint_every=9, checkpoint_keep=1)
    assert saved_steps(tmp_path) == [3, 6, 10]


def test_a_run_is_evaluated_once_before_its_first_step(tmp_path):
    held_out = batch(99)
    logits = np.asarray(bigram.Bigram().table[...], np.float64)[held_out["input_ids"]]
    chosen = np.take_along_axis(logits, held_out["labels"][..., None], -1)[..., 0]
    train(tmp_path, 1, eval_batches=[batch(98)], save=False)
    for steps in (1, 2):
        train(tmp_path, steps, eval_batches=[held_out])
    first, *rest = read_metrics(tmp_path, first=0)
    expected = (np.log(np.exp(logits).sum(-1)) - chosen).mean()
    assert first == {"step": 0, "eval_loss": pytest.approx(expected, rel=1e-5)}
    assert [record["step"] for record in rest] == [1, 2]
    # A branch is too, unless its parent has scored the same data.
    for name, scored, steps in [("same", held_out, [3]), ("other", batch(98), [2, 3])]:
        train(tmp_path / name, 3, eval_batches=[scored], branch_from=f"{tmp_path}@2")
        assert [record["step"] for record in read_metrics(tmp_path / name)] == steps


class Linear(Task):
    """The gradient is the batch."""

    def counts(self, batch):
        return {}

    def loss(self, model, batch, counts):
        return model.weight[...] * batch["x"].sum(), {}


def schedule(count):
    return 1e-2 / (1 + jnp.asarray(count, jnp.float32))


SCHEDULED = jp.optim.adamw(schedule)


def descend(run_dir, gradients, **options):
    """The last weight, and the log."""
    model = nnx.Dict(weight=nnx.Param(np.zeros((), np.float32)))
    options = {"spike_factor": 5, "max_skipped_steps": 1, "schedule": schedule} | options
    options |= {"run_dir": run_dir, "steps": len(gradients), "mesh": make_mesh(data=1)}
    rows = [{"x": np.full(1, x, np.float32)} for x in gradients]
    fit_sharing_steps(Linear, model, Linear(), SCHEDULED, rows.__getitem__, log_every=1, **options)
    return float(model.weight[...]), read_metrics(run_dir)


CALM = [1.0, -1.3, 0.8, 0.0, 1.1, 0.9]


def test_spikes_change_nothing_and_are_no_failure(tmp_path):
    weight, records = descend(tmp_path / "spiky", [*CALM, 1e9, -40, 4, 50], save=False)
    assert [record["skipped_spikes"] for record in records[5:]] == [0, 1, 2, 2, 3]
    expected, calm = descend(tmp_path / "calm", [*CALM, 4], save=False)
    assert (weight, records[8]["learning_rate"]) == (expected, calm[6]["learning_rate"])
    with pytest.raises(TrainingError, match="not finite"):
        descend(tmp_path / "broken", [*CALM, np.inf, 1], save=False)


@pytest.mark.slow
def test_a_lasting_rise_is_accepted_at_the_same_step_in_a_resumed_run_and_a_branch(tmp_path):
    gradients = [*CALM, *[30] * 14]
    weight, records = descend(tmp_path / "whole", gradients)
    # The level of five norms is 1.0, and 5 ** (1/6 + 1/7 + ... + 1/17) is the first above 30 / 5.
    assert records[-3]["skipped_spikes"] == records[-1]["skipped_spikes"] == 12
    # A run that skips none still follows the level, so that a rollback can.
    descend(tmp_path / "parent", CALM, spike_factor=None)
    descend(tmp_path / "branch", gradients[:9], branch_from="parent@last")
    again, later = descend(tmp_path / "branch", gradients, branch_from="parent@last")
    assert again == weight
    assert [x["skipped_spikes"] for x in later] == [x["skipped_spikes"] for x in records[6:]]
