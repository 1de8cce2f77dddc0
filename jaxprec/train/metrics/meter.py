"""Following a run's speed from the host."""

import contextlib
import time
from collections.abc import Iterator

from jax.sharding import Mesh


class Meter:
    """Counts tokens and time."""

    def __init__(self, mesh: Mesh, flops_per_step: float | None):
        self._mesh, self._flops_per_step = mesh, flops_per_step

    def restart(self, now: float) -> None:
        self._since, self._tokens, self._steps = now, 0.0, 0

    def add_step(self, tokens: float) -> None:
        self._tokens += tokens
        self._steps += 1

    def speed(self, now: float) -> dict[str, float]:
        """Since the last call. `now` is when the last step ended."""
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
        self.restart(now)
        return speed

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start
