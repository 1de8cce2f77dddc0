"""From each step's metrics to its record, on the screen and in the run folder."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxprec.errors import JaxprecError
from jaxprec.runs.divergence import Divergence
from jaxprec.stderr import is_first_process
from jaxprec.train.metrics.meter import Meter
from jaxprec.train.metrics.progress import Progress
from jaxprec.train.metrics.trackers import TRACKERS, Tracker, Values
from jaxprec.train.state import TrainState
from jaxprec.train.stepper import NUMERICS, SKIPS, Attempt
from jaxprec.train.tasks.task import Task

Record = dict[str, float]
Metrics = dict[str, Any]
_PEAKS = {"max_loss": "loss", "max_grad_norm": "grad_norm"}
_Watch = tuple[Metrics, Future[float]] | None


class Logbook:
    """Reads and writes each step's metrics a step late, so that the device never waits for that.

    Attributes:
      records: Those written so far.
      latest: The metrics of the last step that was read.
      skipped_in_a_row, divergence: Up to that step.
      since_logged: What the next record will say of the steps since the last.
      failure: Why the log could not be written. The loop raises it once it has saved.
    """

    def __init__(
        self, task: Task, meter: Meter, schedule: optax.Schedule | None, trackers: Sequence[Tracker]
    ):
        self._task, self._meter = task, meter
        self._rate = schedule and jax.jit(lambda n, skips: schedule(jnp.maximum(n - 1 - skips, 0)))
        self._unopened = [*(cls() for cls in TRACKERS), *trackers] if is_first_process() else []
        self._trackers: list[Tracker] = []
        self._unread: tuple[int, Metrics, Callable[[], Metrics], _Watch] | None = None
        self.records: list[Record] = []
        self.latest: Record = {}
        self.skipped_in_a_row, self.divergence = 0, Divergence()
        self.since_logged: Record = {}
        self.failure: JaxprecError | None = None

    @contextlib.contextmanager
    def following(self, folder: Path, state: TrainState, steps: int) -> Iterator[None]:
        """The steps from `state` up to `steps` are taken inside."""
        self._folder, self._start = folder, int(state.step)
        if self._rate:
            self._rate(1, state.skipped)  # Compiled now, so that it counts in no step's time.
        self._meter.restart(time.perf_counter())
        with Progress(self._start, steps) as self._progress, ThreadPoolExecutor(1) as self._watcher:
            failed = True
            try:
                yield
                failed = False
            finally:
                self._tell_trackers(lambda tracker: tracker.close(failed))

    def open(self) -> None:
        """Nothing is written before this."""
        while self._unopened:
            (tracker := self._unopened.pop(0)).open(self._folder, self._start)
            self._trackers.append(tracker)

    def add_evaluation(self, scores: Record) -> None:
        """To the record of the step that the run resumes from."""
        self.open()
        self._progress.show_held_out(record := {"step": self._start} | scores)
        for tracker in self._trackers:
            tracker.amend(as_json(record))

    def add(self, attempt: Attempt, confirm: Callable[[], Metrics], *, recorded: bool) -> None:
        """Call it once the step is dispatched. `confirm` gives other metrics if it ran again."""
        step, first = attempt.step, attempt.metrics
        watch = self._watch(step, first) if recorded else None
        self.catch_up()
        # Confirming the step before may have dispatched this one again.
        if (metrics := attempt.metrics) is not first and watch:
            watch = self._watch(step, metrics)
        self._unread = step, metrics, confirm, watch

    def _watch(self, step: int, metrics: Metrics) -> _Watch:
        """What a record has besides the metrics, and when the step ends."""
        # By the time that the step is read, the next one may be over too.
        ended = self._watcher.submit(_time_when_ready, metrics["loss"])
        rate = {"learning_rate": self._rate(step, metrics["skipped_steps"])} if self._rate else {}
        return rate, ended

    def catch_up(self, evaluate: Callable[[], Record] = dict) -> Record:
        """Wait for the last step. If it is recorded, so is what `evaluate` gives."""
        if self._unread is None:
            return {}
        (step, first, confirm, watch), self._unread = self._unread, None
        if (metrics := confirm()) is not first and watch:
            watch = self._watch(step, metrics)
        rate, ended = watch or ({}, None)
        numerics = metrics.pop(NUMERICS, {})
        self._read(step, metrics | rate)
        self._progress.update()
        if ended is None:
            return {}
        record = self.latest | dict.fromkeys(_PEAKS, math.nan) | self.since_logged
        record |= self._meter.speed(ended.result()) | numerics
        self.since_logged = {}
        try:
            with self._meter.paused():
                record |= evaluate()
        finally:
            self.records.append(record)
            self._tell_trackers(lambda tracker: tracker.write(as_json(record)))
            self._progress.show(record)
        return record

    def sync(self) -> None:
        """Catch up, and see that it is all on the disk."""
        self.catch_up()
        self._tell_trackers(lambda tracker: tracker.sync())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside counts in no step's."""
        self.catch_up()
        with self._meter.paused():
            yield

    def _read(self, step: int, metrics: Metrics) -> None:
        self.since_logged = {**metrics.pop(SKIPS, {}), **self.since_logged}
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        self._meter.add_step(values.pop("tokens"))
        self.skipped_in_a_row, loss = values.pop("skipped_in_a_row"), values.pop("loss")
        loss = math.nan if values.pop("unlabelled") else loss
        self.divergence = self.divergence.following(step, loss)
        logged = itertools.starmap(self._task.logged_as, values.items())
        self.latest = {"step": step, "loss": loss, **dict(logged)}
        for peak, name in _PEAKS.items():
            # One that is not finite is counted as skipped, and would hide the rise before it.
            if math.isfinite(value := self.latest[name]):
                self.since_logged[peak] = max(value, self.since_logged.get(peak, value))

    def _tell_trackers(self, call: Callable[[Tracker], None]) -> None:
        for tracker in self._trackers:
            try:
                call(tracker)
            except JaxprecError as error:
                self.failure = self.failure or error


def _time_when_ready(x: jax.Array) -> float:
    x.block_until_ready()
    return time.perf_counter()


def as_json(record: Record) -> Values:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in record.items()}
