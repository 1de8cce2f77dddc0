"""Following a run's speed from the host."""

import contextlib
import math
import time
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

_DIVERGED = 10
"""How many times its first value a loss has grown by when it counts as diverged."""


class Meter:
    """Counts tokens and time.

    Attributes:
      latest: The metrics of the last step that was added.
      skipped_in_a_row: Up to that step.
      diverged_after: The last step whose loss was within reach of the first one's, if a later loss
        was finite and out of reach. The weights that went into it were still of use.
    """

    def __init__(self, mesh: Mesh, flops_per_step: float | None):
        self._mesh, self._flops_per_step = mesh, flops_per_step
        self.skipped_in_a_row = 0
        self.diverged_after: int | None = None
        self._highest_sane_loss, self._last_sane_step = math.nan, 0
        self.latest: dict[str, float] = {}
        self._since, self._tokens, self._steps = time.perf_counter(), 0.0, 0

    def add(self, step: int, metrics: dict[str, jax.Array]) -> None:
        """Waits for the step."""
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        self._tokens += values.pop("tokens")
        self._steps += 1
        self.skipped_in_a_row = values.pop("skipped_in_a_row")
        if values.pop("unlabelled"):
            values["loss"] = math.nan
        self._follow(step, values["loss"])
        self.latest = {"step": step, "loss": values.pop("loss"), **values}

    def record(self, now: float) -> dict[str, float]:
        """The latest metrics, with the speed since the last record. `now` is when it ended."""
        seconds = now - self._since
        speed = {
            "tokens_per_second": self._tokens / seconds,
            "seconds_per_step": seconds / self._steps,
        }
        speed["tokens_per_second_per_device"] = speed["tokens_per_second"] / self._mesh.size
        if self._flops_per_step:
            rate = self._flops_per_step / speed["seconds_per_step"]
            speed["tflops_per_device"] = rate / self._mesh.size / 1e12
        # A CPU keeps no such count.
        if stats := [found for d in self._mesh.local_devices if (found := d.memory_stats())]:
            speed["peak_bytes_per_device"] = max(own["peak_bytes_in_use"] for own in stats)
        self._since, self._tokens, self._steps = now, 0.0, 0
        return self.latest | speed

    def _follow(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            return
        if math.isnan(self._highest_sane_loss):
            self._highest_sane_loss = loss + _DIVERGED * abs(loss)
        if loss <= self._highest_sane_loss:
            self._last_sane_step, self.diverged_after = step, None
        else:
            self.diverged_after = self._last_sane_step

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start
