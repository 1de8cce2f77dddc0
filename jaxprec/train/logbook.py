"""From each step's metrics to its record, on the screen and in the run folder."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxprec.parallel.hosts import is_first_process
from jaxprec.train.meter import Meter
from jaxprec.train.metrics_log import MetricsLog
from jaxprec.train.report import Progress

Record = dict[str, float]
Rate = Callable[[int, jax.Array], jax.Array]


class Logbook:
    """Reads and writes each step's metrics a step late, so that the device never waits for that.

    Attributes:
      records: Those written so far.
    """

    def __init__(self, folder: Path, start: int, steps: int, meter: Meter, rate: Rate | None):
        self._steps, self._meter, self._rate = steps, meter, rate
        self._log = MetricsLog(folder, start) if is_first_process() else None
        self._progress = Progress(start, steps)
        self._watcher = ThreadPoolExecutor(1, "logbook")
        self._unread: tuple[int, dict[str, Any], Future[float] | None] | None = None
        self.records: list[Record] = []

    def add(self, step: int, metrics: dict[str, Any], *, recorded: bool) -> None:
        """Call it once the step is dispatched."""
        # By the time that the step is read, the next one may be over too.
        ended = self._watcher.submit(_time_when_ready, metrics["loss"]) if recorded else None
        if recorded and self._rate:
            metrics = metrics | {"learning_rate": self._rate(step, metrics["skipped_steps"])}
        self.catch_up()
        self._unread = step, metrics, ended

    def catch_up(self, evaluate: Callable[[], Record] = dict) -> Record:
        """Wait for the last step. If it is recorded, so is what `evaluate` gives."""
        if self._unread is None:
            return {}
        (step, metrics, ended), self._unread = self._unread, None
        self._meter.add(step, metrics)
        self._progress.advance()
        if ended is None:
            return {}
        record = self._meter.record(ended.result())
        with self._meter.paused():
            record = _with_roots(record | evaluate())
        if self._log is not None:
            self._log.write(record)
        self._progress.show(record, (self._steps - step) * record["seconds_per_step"])
        self.records.append(record)
        return record

    def sync(self) -> None:
        """Catch up, and see that it is all on the disk."""
        self.catch_up()
        if self._log is not None:
            self._log.sync()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside counts in no step's."""
        self.catch_up()
        with self._meter.paused():
            yield

    def close(self) -> None:
        self._progress.close()
        self._watcher.shutdown()


def compile_rate(schedule: Callable[[Any], Any], skipped: jax.Array) -> Rate:
    """The learning rate of a step, given how many were skipped. Asking for it does not wait."""
    rate = jax.jit(lambda step, skipped: schedule(jnp.maximum(step - 1 - skipped, 0)))
    rate(1, skipped)
    return rate


def _time_when_ready(x: jax.Array) -> float:
    x.block_until_ready()
    return time.perf_counter()


def _with_roots(record: Record) -> Record:
    return dict(
        (f"{name[:-4]}_rmse", abs(value) ** 0.5) if name.endswith("_mse") else (name, value)
        for name, value in record.items()
    )
