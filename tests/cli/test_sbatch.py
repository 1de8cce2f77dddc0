"""The Slurm script, with mocks of Slurm's commands and a loopback coordinator."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxprec.runs.run_folder import saved_steps
from support import ROOT
from support.cli import SHORT

SCRIPT = ROOT / "examples" / "train.sbatch"
SLURM = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> scontrol.log; fi',
    # Without --batch, the tasks get the signal and the script does not.
    "scancel": '[ "$2" = 7 ] && kill -s "${1#--signal=}" $(cat tasks)',
    "srun": """
        while [[ $1 = --* ]]; do echo "$1" >> srun.log; shift; done
        for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n "$@" & echo $! >> tasks; done
        worst=0
        for task in $(cat tasks); do wait $task; worst=$(($? > worst ? $? : worst)); done
        exit $worst
    """,
}


@contextlib.contextmanager
def job(jaxprec, *arguments):
    """The script as Slurm starts it, for two tasks of one node, once they have begun."""
    Path("bin").mkdir()
    for name, text in (SLURM | {"jaxprec": jaxprec}).items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        Path("bin", name).chmod(0o755)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    given = {"JOB_ID": 7, "JOB_NODELIST": "n", "NTASKS": 2, "NTASKS_PER_NODE": 2, "CPUS_ON_NODE": 8}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in given.items()}
    environment |= {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    environment |= {"COORDINATOR_PORT": str(port), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    options = {"env": environment, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen(["bash", SCRIPT, *arguments], **options) as script:
        try:
            assert any("starting a run" in line for line in script.stderr)
            yield script
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)


def warn_of_the_time_limit(script):
    name = re.search(r"^#SBATCH --signal=B:(\w+)@", SCRIPT.read_text(), re.M)[1]
    script.send_signal(signal.Signals[f"SIG{name}"])


@pytest.mark.parametrize(
    ("stop", "status", "requeued"),
    [("limit", 143, True), ("limit", 0, False), ("user", 143, False)],
)
def test_only_a_run_that_the_time_limit_cut_short_is_requeued(stop, status, requeued):
    trainer = f"""
        trap 'sleep 0.2; touch saved$SLURM_PROCID; exit {status}' TERM
        echo $SLURM_PROCID >> ready
        until [ $(cat ready tasks | wc -l) = 4 ]; do sleep 0.05; done
        echo starting a run >&2
        while true; do sleep 0.05; done
    """
    with job(trainer) as script:
        if stop == "limit":
            warn_of_the_time_limit(script)
        else:
            subprocess.run(["bin/scancel", "--signal=TERM", "7"], check=True)
        assert script.wait(60) == (0 if stop == "limit" else status)
        assert len(list(Path().glob("saved?"))) == 2
    assert Path("scontrol.log").exists() == requeued
    assert "--cpus-per-task=4" in Path("srun.log").read_text()


@pytest.mark.exhaustive
def test_a_real_run_saves_its_last_step_before_it_is_requeued():
    recipe = ["esm2-tiny", *SHORT, "train.steps=100000", "checkpoint.every=0", "mesh.data=2"]
    recipe += ["precision.preset=fp32", "model.num_layers=1", "run_dir=run", "--cpu-devices=1"]
    with job(f'exec "{sys.executable}" -m jaxprec.cli "$@"', *recipe) as script:
        warn_of_the_time_limit(script)
        said = script.communicate(timeout=600)[1]
    stopped = int(re.search(r"stopped at step (\d+), which is saved", said)[1])
    assert saved_steps(Path("run")) == [stopped]
    assert Path("scontrol.log").read_text() == "requeue 7\n"
