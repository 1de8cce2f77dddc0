"""From each step's metrics to its record, on the screen and in the run folder."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxprec.errors import JaxprecError
from jaxprec.parallel.hosts import is_first_process
from jaxprec.train.metrics.meter import Meter
from jaxprec.train.metrics.metrics_log import MetricsLog
from jaxprec.train.metrics.progress import Progress

Record = dict[str, float]
Rate = Callable[[int, jax.Array], jax.Array]


class Logbook:
    """Reads and writes each step's metrics a step late, so that the device never waits for that.

    Attributes:
      records: Those written so far.
      failure: Why the log could not be written. The loop raises it once it has saved.
    """

    def __init__(self, folder: Path, start: int, steps: int, meter: Meter, rate: Rate | None):
        self._steps, self._meter, self._rate = steps, meter, rate
        self._folder, self._start = folder, start
        self._log: MetricsLog | None = None
        self._progress = Progress(start, steps)
        self._watcher = ThreadPoolExecutor(1, "logbook")
        self._unread: tuple[int, dict[str, Any], Future[float] | None] | None = None
        self.records: list[Record] = []
        self.failure: JaxprecError | None = None

    def open(self) -> None:
        """Nothing is written before this."""
        if self._log is None and is_first_process():
            self._log = MetricsLog(self._folder, self._start)

    def add_evaluation(self, step: int, scores: Record) -> None:
        """To the record of the step that the run resumes from."""
        self.open()
        self._progress.show_held_out(record := {"step": step} | _with_roots(scores))
        if self._log is not None:
            self._log.amend(record)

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
        try:
            with self._meter.paused():
                record |= evaluate()
        finally:
            self.records.append(record := _with_roots(record))
            self._try(lambda log: log.write(record))
            self._progress.show(record, (self._steps - step) * record["seconds_per_step"])
        return record

    def sync(self) -> None:
        """Catch up, and see that it is all on the disk."""
        self.catch_up()
        self._try(MetricsLog.sync)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside counts in no step's."""
        self.catch_up()
        with self._meter.paused():
            yield

    def close(self) -> None:
        self._progress.close()
        self._watcher.shutdown()

    def _try(self, write: Callable[[MetricsLog], None]) -> None:
        try:
            if self._log is not None:
                write(self._log)
        except JaxprecError as error:
            self.failure = self.failure or error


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
