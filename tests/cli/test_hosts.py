"""Two processes on this machine, with a coordinator on the loopback interface."""

import re
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from jaxprec.train.run_folder import saved_steps
from support.cli import SHORT, command
from support.training import read_metrics

RECIPE = ["esm2-tiny", *SHORT, "precision.preset=fp32", "model.num_layers=1", "eval.every=3"]


def stop_one_of_two(*arguments):
    """Sends SIGTERM to the second process alone, while both compile. Returns what each said.

    Just before, a second job is refused the folder.
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    start = [sys.executable, "-m", "jaxprec.cli", "train", *arguments, *job, "--cpu-devices=2"]
    processes = [
        subprocess.Popen([*start, f"--process-id={n}"], stderr=subprocess.PIPE, text=True)
        for n in (0, 1)
    ]
    try:
        seen = ""
        for line in processes[0].stderr:
            if re.search("starting a run|resuming from", seen := seen + line):
                break
        assert "Another job is using" in command("train", *arguments, succeeds=False)
        processes[1].send_signal(signal.SIGTERM)
        first, second = (process.communicate(timeout=600)[1] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [143, 143], (seen + first, second)
    return seen + first, second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "start"), [("fsdp", 3), pytest.param("tensor", 0, marks=pytest.mark.exhaustive)]
)
def test_two_processes_train_as_one_does_and_stop_together(tmp_path, monkeypatch, axis, start):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    command("train", *RECIPE, "checkpoint.every=3", "run_dir=one")
    if start:
        shutil.copytree("one", "two", ignore=shutil.ignore_patterns("6"))
    # Both find the token cache missing.
    first, second = stop_one_of_two(*RECIPE, f"mesh.{axis}=4", "run_dir=two", "data.cache_dir=new")
    assert f"4 x cpu {axis}=4" in first
    assert "jaxprec:" not in second
    stopped = int(re.search(r"stopped at step (\d), which is saved", first)[1])
    assert start < stopped == saved_steps(tmp_path / "two")[-1]

    assert f"resuming from step {stopped}" in command("train", *RECIPE, "run_dir=two")
    two, one = (read_metrics(tmp_path / name) for name in ("two", "one"))
    for key, steps in [("loss", range(6)), ("eval_loss", [2, 5])]:
        np.testing.assert_allclose(
            [two[n][key] for n in steps], [one[n][key] for n in steps], atol=1e-5
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--processes=2", "needs --coordinator, --processes and --process-id"),
        ("--coordinator=127.0.0.1 --processes=2 --process-id=0", "must be HOST:PORT"),
        ("--coordinator=127.0.0.1:1 --processes=2 --process-id=2", "from 0 to 1"),
    ],
)
def test_a_job_that_is_not_fully_described_starts_nothing(arguments, message):
    assert message in command("train", "quickstart", *arguments.split(), succeeds=False)
