"""Run folders that earlier releases wrote. Add one for each new format, and never rewrite one.

Each holds a genome and a run that was saved at steps 4 and 8.
"""

import json
import re
import shutil
import time

import chex
import numpy as np
import orbax.checkpoint as ocp
import pytest
from scipy.special import log_softmax

from jaxprec import models
from jaxprec.runs.run_folder import FORMAT, saved_steps
from support import ROOT, f64
from support.bigram import contents
from support.checkpoints import logits_of
from support.cli import command
from support.training import read_metrics

pytestmark = pytest.mark.parametrize("version", range(1, FORMAT + 1))


@pytest.fixture
def run(version, tmp_path):
    shutil.copytree(ROOT / f"tests/fixtures/run-format-{version}", tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def test_an_old_run_resumes_to_the_losses_that_it_logged(run):
    logged = read_metrics(run)
    shutil.rmtree(run / "checkpoints" / "8")
    assert "resuming from step 4" in (output := command("train", run / "recipe.yaml"))
    assert "corrected" not in output
    again = read_metrics(run)
    np.testing.assert_allclose([r["loss"] for r in again], [r["loss"] for r in logged], atol=2e-3)


def test_an_old_run_exports_a_model_with_the_held_out_loss_that_it_logged(run):
    command("export", run, "out")
    bases = (run.parent / "held-out.fa").read_bytes().split()[1]
    chances = log_softmax(
        f64(logits_of(models.from_pretrained("out"), np.array([[2, *bases]]))), -1
    )
    loss = -chances[0, range(len(bases)), list(bases)].mean()
    assert loss == pytest.approx(read_metrics(run)[-1]["eval_loss"], abs=1e-5)


@pytest.mark.slow
def test_an_old_run_goes_on_in_todays_format_with_its_log_checkpoints_and_best(run, version):
    logged, saved = read_metrics(run), contents(run / "checkpoints")
    # Steps that change no weight, so that step 8 stays the best.
    idle = ["train.steps=10", "optimizer.decay_steps=8", "checkpoint.every=1", "checkpoint.keep=1"]
    # They begin a second epoch, to which run format 1 gave another seed's order.
    assert ("corrected rules" in command("train", run / "recipe.yaml", *idle)) == (version == 1)
    assert read_metrics(run)[:8] == logged
    assert saved.items() <= contents(run / "checkpoints").items()
    assert saved_steps(run) == [4, 8, 10]
    old, new = (ocp.StandardCheckpointer().restore(run / f"checkpoints/{n}") for n in (8, 10))
    chex.assert_trees_all_equal(old["params"], new["params"])
    assert new["optimizer"]["1"]["0"]["count"] == 10
    manifest = json.loads((run / "run.json").read_text())
    assert (manifest["format"], manifest["step"], manifest["row"]) == (FORMAT, 8, 16)
    # So that the old best is compared with the new losses.
    assert manifest["earlier"][-1]["held_out"] == manifest["held_out"]
    worse = ["train.steps=11", "optimizer.decay_steps=8", "optimizer.final_learning_rate=5"]
    assert "corrected" not in command("train", run / "recipe.yaml", *worse)
    assert re.search("step (8|10) ", command("export", run, "out", "--step=best"))


def test_an_old_run_cannot_hold_out_what_it_trained_on(run):
    more = ["train.steps=10", "data.eval_path=null"]
    assert "cannot resume" in command("train", run / "recipe.yaml", *more, succeeds=False)


def as_if_misread(run):
    manifest = json.loads((run / "run.json").read_text())
    time.sleep(0.05)  # Longer than a tick of the file system's clock.
    (run / "run.json").write_text(json.dumps(manifest | {"data": "of other tokens"}))


def test_nor_can_one_whose_data_was_misread(run):
    as_if_misread(run)
    test_an_old_run_cannot_hold_out_what_it_trained_on(run)


@pytest.mark.slow
@pytest.mark.parametrize("touched", [False, True])
def test_data_that_an_old_release_misread_is_told_from_data_that_changed(run, version, touched):
    as_if_misread(run)
    if touched:
        (run.parent / "genome.fa").touch()
    goes_on = version == 1 and not touched
    output = command("train", run / "recipe.yaml", succeeds=goes_on)
    assert ("was misread" if goes_on else "its contents have changed") in output
