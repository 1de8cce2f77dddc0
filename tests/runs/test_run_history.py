"""What a run's folder says of the steps that it took, through resumes with other settings."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from orbax.checkpoint import StandardCheckpointer

from jaxprec.runs.run_folder import saved_steps
from jaxprec.train.step import Steps
from support.bigram import contents
from support.cli import command
from support.training import read_metrics

pytestmark = [pytest.mark.whole_steps, pytest.mark.slow]

RECIPE = """
model: {name: llama, hidden_size: 8, intermediate_size: 8, num_layers: 1, num_heads: 1}
data: {path: genome.fa, eval_path: easy.fa, alphabet: dna, seq_len: 48, pack: false}
train: {steps: 3, batch_size: 8}
optimizer: {learning_rate: 0.05, decay_steps: 100}
precision: {preset: fp32}
mesh: {data: 1}
log: {every: 1}
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("started"), np.random.default_rng(0)
    files = {"genome": (60, "AAAACGT"), "easy": (4, "AAAACGT"), "hard": (4, "acgt")}
    for name, (count, letters) in files.items():
        records = (f">{n}\n{''.join(rng.choice(list(letters), 40))}\n" for n in range(count))
        (folder / f"{name}.fa").write_text("".join(records))
    (folder / "tiny.yaml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, rows_trained_on(patch, "run_dir=run")


@pytest.fixture
def run(started, tmp_path):
    shutil.copytree(started[0], tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def rows_trained_on(patch, *overrides):
    """In the order of their first reading."""
    rows, place = [], Steps.place

    def noting(self, batch):
        rows.extend(bytes(row[1:41].tolist()) for row in batch["input_ids"])
        return place(self, batch)

    patch.setattr(Steps, "place", noting)
    command("train", "tiny.yaml", *overrides)
    size = int(dict(x.split("=") for x in overrides).get("train.batch_size", 8))
    genome = Path("genome.fa").read_bytes().split()
    # The first batch is also read for its shape.
    return [row for row in rows[size:] if row in genome]


def test_a_command_that_takes_no_step_changes_nothing(run):
    before = contents(run)
    other = ["data.seq_len=64", "precision.preset=bf16", "checkpoint.keep=1"]
    assert "nothing was trained" in command("train", "tiny.yaml", "run_dir=run", *other)
    assert contents(run) == before
    command("export", run, "out")
    assert json.loads(Path("out/config.json").read_text())["max_position_embeddings"] == 48


def test_another_batch_size_and_mesh_go_on_from_the_same_row(run, started, monkeypatch):
    changes = ["train.batch_size=4", "mesh.data=2", "train.steps=12"]
    rows = started[1] + rows_trained_on(monkeypatch, "run_dir=run", *changes)
    assert len(rows) == len(set(rows)) == 60
    manifest = json.loads((run / "run.json").read_text())
    phases = [
        (x["step"], x["settings"]["train.batch_size"]) for x in [*manifest["earlier"], manifest]
    ]
    assert phases == [(0, 8), (3, 4)]


def test_the_best_is_chosen_among_losses_on_the_same_data(run):
    command("train", "tiny.yaml", "run_dir=run", "train.steps=4", "data.eval_path=hard.fa")
    easy, hard = (record["eval_loss"] for record in read_metrics(run)[2:])
    assert easy < hard
    command("export", run, "out", "--step=best", "--dtype=float32")
    saved = StandardCheckpointer().restore(run / "checkpoints" / "4")["params"]["norm"]["scale"]
    exported = safetensors.numpy.load_file("out/model.safetensors")["model.norm.weight"]
    np.testing.assert_array_equal(exported, saved)


@pytest.mark.parametrize("eval_path", ["null", "part.fa"])
def test_no_resume_holds_out_what_was_trained_on(run, eval_path):
    Path("part.fa").write_text("\n".join(Path("genome.fa").read_text().split()[:40]))
    before = contents(run)
    arguments = ["run_dir=run", "train.steps=9", f"data.eval_path={eval_path}"]
    assert "cannot resume" in command("train", "tiny.yaml", *arguments, succeeds=False)
    assert contents(run) == before


def test_a_copys_own_recipe_resumes_the_copy(run):
    copy = shutil.copytree(run, run.with_name("copy"))
    command("train", "copy/recipe.yaml", "train.steps=4")
    assert (saved_steps(run), saved_steps(copy)) == ([3], [3, 4])


def test_a_run_whose_every_update_is_nan_fails_and_has_nothing_to_export(run):
    arguments = ["tiny.yaml", "run_dir=nan", "optimizer.eps=1e-50", "checkpoint.every=2"]
    assert "eps" in command("train", *arguments, succeeds=False)
    assert "no checkpoint yet" in command("export", "nan", "out", succeeds=False)


def test_the_advice_after_a_divergence_works(run):
    arguments = ["tiny.yaml", "run_dir=wild", "checkpoint.every=3", "train.steps=40"]
    output = command("train", *arguments, "optimizer.learning_rate=1000", succeeds=False)
    advice = re.search(r"Lower the learning rate.* (goes on (from step \d+)|starts again)", output)
    assert (advice[2] or "starting a run") in command("train", *arguments)
    assert read_metrics(Path("wild"))[-1]["eval_loss"] < 2
