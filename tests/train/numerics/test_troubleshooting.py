"""The commands of "When a run goes wrong", in their order."""

import re
import shlex

import pytest

from jaxprec.train.numerics.report import by_measure
from jaxprec.train.step import Steps
from support import ROOT
from support.cli import command
from support.numerics import sharing_surveys
from support.training import read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.whole_steps]

# The branches inherit these. With them, the page needs three programs, all small.
SMALL = ["model.num_layers=1", "data.seq_len=16", "eval.batches=1", "mesh.data=1"]
SMALL += ["precision.preset=fp32", "precision.overrides={layers/0/mlp/down: fp8}"]
SMALL += ["train.batch_size=1", "log.numerics_fraction=1", "data.path=small.fa"]


@pytest.fixture(autouse=True)
def _each_program_traced_once(monkeypatch):
    """Only the command that changes a layer's precision needs another step."""
    made = {}

    def steps(model, *arguments, **options):
        if (key := model.layers[0].mlp.down.matmul) not in made:
            made[key] = Steps(model, *arguments, **options)
        return made[key]

    monkeypatch.setattr("jaxprec.train.loop.Steps", steps)
    monkeypatch.setattr("jaxprec.train.trainer.check_calls", lambda harness, calls: [])
    with sharing_surveys():
        yield


def test_the_commands_run_and_do_what_the_page_says(tmp_path, monkeypatch):
    (tmp_path / "small.fa").write_text(
        ">a\n" + "".join("ACGT"[n * n % 997 % 4] for n in range(497))
    )
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    first, *branches = map(shlex.split, "".join(blocks).replace("\\\n", "").splitlines())
    assert "step 40/40, extremes: activation_rms" in command(*first[1:], *SMALL)
    assert (tmp_path / "runs" / "first" / "numerics.png").exists()
    monkeypatch.setattr("jaxprec.train.trainer.save_plot", str)
    for program, *arguments in branches:
        assert program == "jaxprec"
        command(*arguments)

    def records(name):
        return {record["step"]: record for record in read_metrics(tmp_path / "runs" / name)}

    parent, close = records("first"), records("close")
    assert [step for step, record in parent.items() if by_measure(record)] == [10, 20, 30, 40]
    assert [step for step, record in close.items() if by_measure(record)] == [21, 22, 23, 24, 25]
    assert "flushed/layers/0/mlp/down/dy" in close[21]
    assert len({records(name)[40]["loss"] for name in ("first", "second", "wider")}) == 3
