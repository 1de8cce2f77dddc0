"""Mapping a function over tasks, in this process or in several, with a progress bar."""

import contextlib
import functools
import io
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import loky

from jaxprec.data.readers.text import Advance, unwatched
from jaxprec.errors import JaxprecError
from jaxprec.stderr import progress_bar

Task = TypeVar("Task")
Result = TypeVar("Result")


def map_tasks(
    function: Callable[[Task, Advance], Result],
    tasks: Sequence[tuple[Task, int]],
    workers: int | None,
    description: str,
    unit: str = "B",
) -> Iterator[Result]:
    """Each `function(task, advance)`, in order. The function is pickled anew for each task.

    Each task comes with its size, by which the bar moves; in this process, `advance` moves it as
    the task runs. With no `workers`, no process starts, and the bar shows only for long work.
    """
    total, delay = sum(size for _, size in tasks), 0 if workers and tasks else 3
    with progress_bar(desc=description, total=total, unit=unit, delay=delay) as bar:
        if (processes := min(workers or 1, len(tasks))) > 1:
            results = _in_pool(function, [task for task, _ in tasks], processes)
        else:
            results = (function(task, bar.update) for task, _ in tasks)
        for result, done in zip(results, itertools.accumulate(n for _, n in tasks), strict=True):
            bar.update(max(done - bar.n, 0))
            yield result


def _in_pool(function: Callable[..., Result], tasks: list, processes: int) -> Iterator[Result]:
    # loky flushes stderr as it starts a worker, whose fault handler needs one too.
    env = {"PYTHONSAFEPATH": "1"} | ({} if sys.stderr else {"PYTHONFAULTHANDLER": ""})
    end_with_parent = functools.partial(_end_with, os.getpid())
    pool = loky.ProcessPoolExecutor(processes, initializer=end_with_parent, env=env)
    try:
        with contextlib.redirect_stderr(sys.stderr or io.StringIO()):
            results = pool.map(function, tasks, [unwatched] * len(tasks))
        yield from results
    except loky.process_executor.TerminatedWorkerError:
        raise JaxprecError(
            "A worker was killed, perhaps for want of memory. Run the command again with fewer "
            "--workers; it keeps the finished shards."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _end_with(parent: int) -> None:
    """loky's workers would outlive a killed parent, and each print a traceback at Ctrl-C."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
