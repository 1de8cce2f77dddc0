"""Run folders that earlier releases wrote. Add one for each new format, and never rewrite one.

Each holds a genome and a run that was saved at steps 4 and 8.
"""

import shutil

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxprec import models
from jaxprec.train.run_folder import FORMAT
from support import ROOT, f64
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
    assert "resuming from step 4" in command("train", run / "recipe.yaml")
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
