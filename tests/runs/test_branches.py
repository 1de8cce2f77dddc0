"""`branch_from` in a recipe, from a run of each stored format."""

import json
import re
import shutil
from pathlib import Path

import chex
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxprec.runs.run_folder import FORMAT, saved_steps
from jaxprec.train.step import Steps
from support import ROOT, own_optimizer
from support.bigram import contents
from support.cli import command
from support.training import read_metrics

pytestmark = [pytest.mark.whole_steps, pytest.mark.slow]


def old_run(version=FORMAT):
    """It was saved at steps 4 and 8."""
    shutil.copytree(ROOT / f"tests/fixtures/run-format-{version}", ".", dirs_exist_ok=True)
    return Path("run").resolve()


def branch(*keys, **options):
    return command("train", "run/recipe.yaml", "run_dir=b", "branch_from=run@4", *keys, **options)


def stored(run, step):
    return ocp.StandardCheckpointer().restore(Path(run, "checkpoints", str(step)).resolve())


def manifest(run):
    return json.loads(Path(run, "run.json").read_text())


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_branch_takes_the_steps_that_its_parent_would(version):
    before = contents(run := old_run(version))
    assert "starting a branch" in branch()
    assert contents(run) == before
    # The fixture's own last steps were rounded by another release.
    shutil.rmtree(run / "checkpoints" / "8")
    command("train", "run/recipe.yaml")
    chex.assert_trees_all_equal(stored("b", 8), stored("run", 8), strict=True)
    own, parents = (
        [(x["step"], x["loss"], x.get("eval_loss")) for x in read_metrics(Path(name))]
        for name in ("b", "run")
    )
    assert own == parents[4:]
    shutil.rmtree(run)
    assert "already at step 8" in command("train", "b/recipe.yaml")
    command("export", "b", "out", "--step=4")


@pytest.mark.parametrize("version", [1, pytest.param(FORMAT, marks=pytest.mark.exhaustive)])
def test_a_branch_anneals_on_new_data_from_its_first_row(version):
    run, rng = old_run(version), np.random.default_rng(1)
    Path("new.fa").write_text(f">new\n{''.join(rng.choice(list('ACGT'), 400))}\n")
    assert "not the parent's" in branch("data.path=new.fa", "train.steps=4")
    shutil.rmtree(run)
    assert "resuming from step 4" in command("train", "b/recipe.yaml", "train.steps=8")
    record = manifest("b")
    assert (record["step"], record["row"], record["earlier"][0]["step"]) == (4, 0, 0)
    assert record["data"] != record["earlier"][0]["data"]
    assert stored("b", 8)["optimizer"]["1"]["0"]["count"] == 8
    back = ["data.path=genome.fa", "train.steps=9"]
    assert "not the data" in command("train", "b/recipe.yaml", *back, succeeds=False)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.hidden_size=16", "cannot branch from run@4: model.hidden_size was 8"),
        ("data.eval_path=null", "cannot branch from run@4: .* were in the training data"),
        ("run_dir=run", "leaves its parent alone"),
        ("train.skip_batches=[[7,5]]", "the first and the last batch"),
    ],
)
def test_a_refused_branch_saves_nothing(key, message):

    before = contents(run := old_run())
    assert re.search(message, branch(key, succeeds=False))
    assert (contents(run), saved_steps(Path("b"))) == (before, [])


@pytest.mark.exhaustive
def test_skipped_rows_stay_skipped_at_another_batch_size(monkeypatch):
    def rows_read(*keys):
        rows, place = [], Steps.place

        def noting(self, batch):
            rows.extend(batch["input_ids"].tolist())
            return place(self, batch)

        with monkeypatch.context() as patch:
            patch.setattr(Steps, "place", noting)
            branch(*keys)
        return rows

    old_run()
    held_out = rows_read("run_dir=none", "train.steps=4")

    def trained(*keys):
        return [row for row in rows_read(*keys)[2:] if row not in held_out[2:]]

    plain = trained("run_dir=plain")
    assert trained("train.skip_batches=[5,6]", "train.steps=5") == plain[4:6]
    rows = rows_read("train.batch_size=1", "train.steps=7")[1:]
    assert [row for row in rows if row not in held_out[2:]] == plain[6:8]


@pytest.mark.exhaustive
def test_a_branch_tries_another_precision_and_mesh():
    logged = read_metrics(old_run())
    assert "precision.preset was fp32 and is now bf16" in branch(
        "precision.preset=bf16", "mesh.fsdp=2"
    )
    losses = [[x["loss"] for x in records] for records in (read_metrics(Path("b")), logged[4:])]
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.02)


@pytest.mark.exhaustive
def test_a_branch_of_a_fine_tune_keeps_what_came_with_the_checkpoint():
    old_run()
    command("export", "run", "start")
    command("train", "run/recipe.yaml", "run_dir=tuned", "init_from=start")
    shutil.rmtree("start")
    command("train", "tuned/recipe.yaml", "run_dir=b", "branch_from=tuned@4")
    command("train", "b/recipe.yaml", "run_dir=c", "branch_from=b@4")
    chex.assert_trees_all_equal(stored("c", 8), stored("tuned", 8), strict=True)
    assert contents(Path("c/origin")) == contents(Path("tuned/origin"))
    shutil.rmtree("tuned")
    command("export", "c", "out")


@pytest.mark.exhaustive
def test_a_script_branches_from_its_run_of_format_1():
    old_run(1)
    before = contents(Path("script-run"))
    for steps in (2, 3):
        own_optimizer.train("b", steps, branch_from="script-run@2")
    assert contents(Path("script-run")) == before
    own_optimizer.train("script-run", 3)
    chex.assert_trees_all_equal(stored("b", 3), stored("script-run", 3), strict=True)
