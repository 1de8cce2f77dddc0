"""Writing the parts of a cache in this process or in several, with a progress bar."""

import concurrent.futures as futures
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxprec.data.chunks import Advance
from jaxprec.data.parts import Part, Reading, write_part
from jaxprec.data.store import read_summary
from jaxprec.errors import JaxprecError

_in_worker: tuple[Reading, Advance]


def write_parts(parts: Mapping[Path, Part], reading: Reading, workers: int | None) -> None:
    """Those that are missing. With no `workers`, the bar shows only if that takes a while."""
    missing = {stem: part for stem, part in parts.items() if read_summary(stem) is None}
    with tqdm(
        desc="tokenizing",
        total=_size(parts),
        initial=_size(parts) - _size(missing),
        unit="B",
        unit_scale=True,
        delay=0 if workers else 3,
        # A job's log keeps every line.
        mininterval=0.1 if sys.stderr.isatty() else 30,
        miniters=1,
    ) as bar:
        if (processes := min(workers or 1, len(missing))) > 1:
            _write_in_parallel(missing, reading, processes, bar)
        else:
            for stem, part in missing.items():
                write_part(stem, part, reading, bar.update)


def _size(parts: Mapping[Path, Part]) -> int:
    return sum(stretch.stop - stretch.start for part in parts.values() for stretch in part)


def _write_in_parallel(
    parts: Mapping[Path, Part], reading: Reading, processes: int, bar: tqdm
) -> None:
    # A forked worker would hold the cache's lock, and inherit JAX's threads.
    context = multiprocessing.get_context("spawn")
    done = context.Value("q", bar.n)
    lifeline, held_end = context.Pipe(duplex=False)
    arguments = reading, done, lifeline
    with futures.ProcessPoolExecutor(processes, context, _start_worker, arguments) as pool:
        try:
            waiting = {pool.submit(_work, *item) for item in parts.items()}
            while waiting:
                finished, waiting = futures.wait(waiting, 0.2, futures.FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                bar.update(done.get_obj().value - bar.n)
        except futures.BrokenExecutor:
            raise JaxprecError(
                "A worker was killed, perhaps for want of memory. Run the command again with fewer "
                "--workers; it keeps the finished parts."
            ) from None
        finally:
            held_end.close()


def _start_worker(reading: Reading, done: Any, lifeline: Any) -> None:
    global _in_worker

    def advance(size: int) -> None:
        with done.get_lock():
            done.value += size

    def end_with_parent() -> None:
        lifeline.poll(None)
        os._exit(0)

    _in_worker = reading, advance
    # The parent's end closes when it fails, is interrupted or is killed.
    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _work(stem: Path, part: Part) -> None:
    write_part(stem, part, *_in_worker)
