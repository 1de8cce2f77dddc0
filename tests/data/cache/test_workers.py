import io
import os
import signal
import subprocess
import sys

import pytest

from jaxprec.data.cache.workers import map_tasks
from jaxprec.errors import JaxprecError


def in_two_workers(function):
    return list(map_tasks(function, [(n, 1) for n in range(6)], workers=2, description="working"))


def test_results_come_in_order_from_other_processes():
    squares, processes = zip(*in_two_workers(lambda n, _: (n * n, os.getpid())), strict=True)
    assert squares == (0, 1, 4, 9, 16, 25)
    assert os.getpid() not in processes


def test_a_killed_worker_is_named():
    with pytest.raises(JaxprecError, match=r"A worker was killed.* fewer --workers"):
        in_two_workers(lambda n, _: n == 3 and os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.parametrize("kind", ["none", "closed", "broken pipe"])
def test_work_goes_on_though_nobody_reads_its_progress(monkeypatch, kind):
    reader, writer = os.pipe()
    os.close(reader)
    (closed := io.StringIO()).close()
    # Closing it fails, as Python's exit would, if anything is left to write.
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", {"none": None, "closed": closed, "broken pipe": pipe}[kind])
        results = map_tasks(lambda n, _: -n, [(1, 1), (2, 1)], workers=1, description="working")
        assert list(results) == [-1, -2]


def test_workers_start_in_a_process_that_has_no_stderr():
    code = (
        "from jaxprec.data.cache.workers import map_tasks\n"
        "print(*map_tasks(lambda n, _: -n, [(1, 1), (2, 1)], workers=2, description='working'))"
    )
    command = ["sh", "-c", 'exec "$0" -P -c "$1" 2>&-', sys.executable, code]
    assert subprocess.check_output(command, text=True) == "-1 -2\n"
