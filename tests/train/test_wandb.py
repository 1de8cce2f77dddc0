"""Weights & Biases, offline. What it would upload is read back from its own files."""

import json
import struct

import pytest

from jaxprec.errors import InputError
from jaxprec.train import WandB
from support import bigram, require
from support.cli import SHORT, command
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps

_BLOCK, _HEADER = 1 << 15, 7


@pytest.fixture(autouse=True, scope="module")
def wandb(request, tmp_path_factory):
    require(request, "wandb", "wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        import wandb

        yield wandb
        wandb.teardown()


def records_in(path):
    """A `.wandb` file is a LevelDB log of protocol buffers, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces += content[at + _HEADER : (at := at + _HEADER + size)]
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        at += left if (left := -at % _BLOCK) < _HEADER else 0


def of_kind(kind, run_dir):
    """In the order of the commands that wrote them."""
    files = sorted(run_dir.glob("wandb/*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    return [getattr(x, kind) for file in files for x in records_in(file) if x.HasField(kind)]


def as_dict(items):
    values = {".".join(x.nested_key) or x.key: json.loads(x.value_json) for x in items}
    return {name: value for name, value in values.items() if not name.startswith("_")}


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_wandb_run_and_a_branch_gets_its_own(tmp_path):
    tracker = WandB("tests", config={"width": 64})
    for steps in (2, 3):
        bigram.train(tmp_path / "run", steps, trackers=[tracker])
    bigram.train(tmp_path / "branch", 4, trackers=[tracker], branch_from="run@3")
    first, second = of_kind("run", tmp_path / "run")
    (branch,) = of_kind("run", tmp_path / "branch")
    assert first.run_id == second.run_id != branch.run_id
    assert (first.project, first.display_name) == ("tests", "run")
    assert as_dict(first.config.update) == {"width": 64}
    logged = [as_dict(row.item) for row in of_kind("history", tmp_path / "run")]
    assert logged == read_metrics(tmp_path / "run")
    assert [ending.exit_code for ending in of_kind("exit", tmp_path / "run")] == [0, 0]
    for kind in ("environment", "stats", "output_raw", "files"):
        assert not of_kind(kind, tmp_path / "run")


@pytest.mark.exhaustive
def test_a_recipe_is_the_config_but_for_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_A_TOKEN", "hunter2")
    keys = ["log.wandb.project=tests", "runtime.environment.NCCL_A_TOKEN=hunter2", "run_dir=run"]
    command("train", "quickstart", *SHORT, *keys, "model.num_layers=1", "train.steps=2")
    (run,) = of_kind("run", tmp_path / "run")
    assert as_dict(run.config.update)["train"]["steps"] == 2
    assert [as_dict(row.item)["step"] for row in of_kind("history", tmp_path / "run")] == [0, 1, 2]
    files = [file for file in (tmp_path / "run" / "wandb").rglob("*") if file.is_file()]
    assert not any(b"hunter2" in file.read_bytes() for file in files)


@pytest.mark.slow
def test_a_failure_of_wandb_stops_no_run(tmp_path, wandb, monkeypatch, capsys):
    def gone(*_):
        raise BrokenPipeError("its process is gone")

    monkeypatch.setattr(wandb.Run, "log", gone)
    losses, _ = bigram.train(tmp_path, 3, trackers=[WandB("tests")])
    assert len(losses) == 3
    assert capsys.readouterr().err.count("its process is gone") == 1


def test_mistakes_get_clear_errors(tmp_path, wandb, monkeypatch):
    def no_key(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", no_key)
    with pytest.raises(InputError, match=r"No API key.*wandb login"):
        WandB("tests").open(tmp_path, 0)
    (tmp_path / "wandb.json").write_text('{"id": "../elsewhere"}')
    with pytest.raises(InputError, match="holds no W&B run's id"):
        WandB("tests").open(tmp_path, 0)
    with pytest.raises(InputError, match="goes in `entity`"):
        WandB("team/project")
