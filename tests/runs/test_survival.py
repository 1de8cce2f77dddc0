"""Signals, damage, full disks and other people's folders, on a model that compiles at once."""

import asyncio
import contextlib
import gc
import json
import os
import resource
import shutil
import signal

import numpy as np
import orbax.checkpoint as ocp
import pytest
from matplotlib.image import imread

from jaxprec.errors import InputError, TrainingError
from jaxprec.runs.checkpoint_files import Damaged
from jaxprec.runs.run_folder import saved_steps
from jaxprec.runs.stored_state import StoredCheckpoint
from jaxprec.train.metrics.plot import loss_figure
from support.bigram import STEPS, batch, contents, train
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps


def weights_file(checkpoint):
    return max(checkpoint.rglob("d/*"), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def saved_at_2_and_4(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("saved"), 4, checkpoint_every=2)
    return folder


@pytest.fixture
def run(saved_at_2_and_4, tmp_path):
    return shutil.copytree(saved_at_2_and_4, tmp_path / "run")


@pytest.mark.parametrize(
    ("number", "usual", "raised"),
    [
        (signal.SIGTERM, signal.SIG_DFL, SystemExit),
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
    ],
)
def test_a_signal_saves_the_current_step_and_exits(tmp_path, unbroken, number, usual, raised):
    def signalling(step):
        if step == 8:
            os.kill(os.getpid(), number)
        return batch(step)

    before = signal.signal(number, usual)
    try:
        with pytest.raises(raised) as exit:
            train(tmp_path, batches=signalling)
    finally:
        assert signal.signal(number, before) == usual
    assert getattr(exit.value, "code", 143) == 143
    assert saved_steps(tmp_path) == [read_metrics(tmp_path)[-1]["step"]] < [STEPS]
    assert train(tmp_path) == unbroken


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: flip_a_bit(weights_file(step)),
        lambda step: os.truncate(weights_file(step), 100),
        lambda step: (step / "manifest.ocdbt").unlink(),
        lambda step: (step / "_CHECKPOINT_METADATA").write_bytes(b"\0" * 50),
    ],
    ids=["a flipped bit", "a short file", "a lost file", "zeroed metadata"],
)
def test_a_damaged_checkpoint_is_kept_and_the_one_before_is_used(run, unbroken, capsys, damage):
    damage(run / "checkpoints" / "4")
    damaged = contents(run / "checkpoints" / "4")
    assert train(run, checkpoint_every=4) == unbroken
    output = capsys.readouterr().err
    assert f"warning: The checkpoint {run}/checkpoints/4 " in output
    assert "resuming from step 2" in output
    assert contents(run / "checkpoints" / "4.damaged") == damaged
    assert saved_steps(run) == [12, 16, 20]


def test_if_every_checkpoint_is_damaged_nothing_is_touched(run):
    for step in (run / "checkpoints").iterdir():
        flip_a_bit(weights_file(step))
    before = contents(run)
    with pytest.raises(InputError, match=r"checkpoints/4 .* No other can be read"):
        train(run)
    assert contents(run) == before
    with pytest.raises(Damaged, match="params/table fails its checksum"):
        StoredCheckpoint(run / "checkpoints/4").read_on_host(
            {"params": {"table": np.zeros((64, 64), "f")}}
        )


@pytest.mark.parametrize(("size", "name"), [(8000, "checkpoints/8"), (1900, "metrics.jsonl")])
def test_a_full_disk_is_named_and_costs_no_checkpoint(run, unbroken, caplog, size, name):
    before = {step: contents(run / "checkpoints" / str(step)) for step in (2, 4)}
    message = f"{name} cannot be written: File too large"
    with pytest.raises(TrainingError, match=message), files_of_at_most(size):
        train(run, checkpoint_every=8, checkpoint_keep=2)
    assert {step: contents(run / "checkpoints" / str(step)) for step in saved_steps(run)} == before
    assert "Traceback" not in caplog.text
    assert train(run) == unbroken


def test_an_abandoned_write_prints_no_traceback_after_the_run(unbroken, caplog):
    async def fail(message):
        raise OSError(message)

    async def abandon(message):
        await asyncio.wait([asyncio.create_task(fail(message))])

    for message in ("8.orbax-checkpoint-tmp is too large", "the user's own"):
        asyncio.run(abandon(message))
    gc.collect()
    assert "too large" not in caplog.text
    assert "the user's own" in caplog.text


@pytest.mark.parametrize(
    "name", ["run.json", "metrics.jsonl", ".lock", "tensorboard", "checkpoints/4/_METADATA"]
)
def test_no_link_is_followed_out_of_a_run_folder(run, tmp_path, name):
    (run / name).touch()
    (run / name).symlink_to((run / name).rename(tmp_path / "private"))
    with pytest.raises(InputError, match=f"{name} leads to .*private, and nothing outside"):
        train(run)


def test_a_pipe_in_a_run_folder_is_not_waited_for(run):
    (run / "metrics.jsonl").unlink()
    os.mkfifo(run / "metrics.jsonl")
    with pytest.raises(InputError, match="is a pipe"):
        train(run)


def test_a_run_folder_names_no_code_and_no_file_to_overwrite(run, unbroken, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    path = run / "checkpoints" / "4" / "_CHECKPOINT_METADATA"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"item_handlers": "theirs.Handler"}))
    (tmp_path / "private").write_text("mine")
    (run / ".metrics.jsonl.draft").symlink_to(tmp_path / "private")
    assert train(run) == unbroken
    assert not (tmp_path / "imported").exists()
    assert (tmp_path / "private").read_text() == "mine"


def test_a_checkpoint_whose_names_are_paths_is_not_read(run, tmp_path):
    where = run / "checkpoints" / "6"
    params = {"table": np.zeros(3, np.float32)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(where, {"params": params})
    shutil.copy(run / "checkpoints" / "4" / "_CHECKPOINT_METADATA", where)
    with pytest.raises(Damaged, match="not in an OCDBT store"):
        StoredCheckpoint(where)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"format": 3}', "has run format 3, .* Upgrade jaxprec"),
        ('{"format": "1"}', "not a jaxprec run's manifest"),
        ('{"format": 1, "settings": [1]}', "not a jaxprec run's manifest"),
        ('{"format": 1, "settings": {"a": 1, "a.b": 2}}', "not a jaxprec run's manifest"),
        ("[" * 100_000, "not a jaxprec run's manifest"),
    ],
    ids=range(5),
)
def test_a_newer_or_broken_manifest_is_refused(run, manifest, message):
    (run / "run.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        train(run)


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite its metrics\.jsonl"):
        train(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_finished_run_has_a_plot_even_if_it_was_killed_before_drawing_it(run):
    picture = imread(run / "loss.png")
    assert (picture[..., 2] > picture[..., 0] + 0.3).sum() > 500  # The curve is blue.
    (run / "loss.png").unlink()
    train(run, 4)
    assert (run / "loss.png").exists()


def test_the_plot_shows_both_losses_with_a_gap_where_one_was_not_finite():
    records = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": None}]
    records += [{"step": 3, "loss": 1.0, "eval_loss": 2.0}]
    training, held_out = loss_figure(records, "a $ in its name $").axes[0].lines
    np.testing.assert_array_equal(training.get_xydata(), [[1, 3], [2, np.nan], [3, 1]])
    np.testing.assert_array_equal(held_out.get_xydata(), [[3, 2]])
