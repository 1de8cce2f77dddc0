"""Running the command."""

import subprocess
import sys

from click.testing import CliRunner

from jaxprec.cli import main

SHORT = ["train.steps=6", "data.seq_len=32", "log.every=1", "eval.batches=2", "mesh.data=1"]
SHORT += ["optimizer.warmup_steps=1"]


def command(*arguments, succeeds=True):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.output


def in_a_process(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
