"""Two processes on this machine, with a coordinator on the loopback interface."""

import socket
import subprocess
import sys

import numpy as np
import pytest

from support.cli import SHORT, command
from support.training import read_metrics

RECIPE = ["esm2-tiny", *SHORT, "precision.preset=fp32", "model.num_layers=1", "eval.every=3"]


def in_two_processes(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = [
            f"--coordinator=127.0.0.1:{free.getsockname()[1]}",
            "--processes=2",
            "--cpu-devices=2",
        ]
    start = [sys.executable, "-m", "jaxprec.cli", "train", *arguments, *job]
    processes = [
        subprocess.Popen([*start, f"--process-id={n}"], stderr=subprocess.PIPE, text=True)
        for n in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


@pytest.mark.slow
def test_two_processes_train_save_and_resume_as_one_does(tmp_path):
    spread = [*RECIPE, "mesh.data=1", "mesh.fsdp=4", "run_dir=two"]
    first, second = in_two_processes(*spread, "train.steps=2")
    assert "4 x cpu fsdp=4" in first
    assert "jaxprec:" not in second
    # Each process now works on stretches of the other's rows too.
    across = ["mesh.fsdp=1", "mesh.tensor=4", "train.steps=4"]
    assert "resuming from step 2" in in_two_processes(*spread, *across)[0]
    assert "resuming from step 4" in command("train", *RECIPE, "run_dir=two")
    command("train", *RECIPE, "run_dir=one")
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
