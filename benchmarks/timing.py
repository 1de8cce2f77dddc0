"""Timing of rivals in turns, so that a machine's drift reaches all of them alike."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax


def describe_machine() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        name = f"{len(models)} cores of {models[0]}" if models else platform.processor()
    return f"jax {jax.__version__} on {name}"


def race(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each call of each rival, after two calls to compile and warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(-2, rounds):
        for name in list(rivals)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            jax.block_until_ready(rivals[name]())
            if turn >= 0:
                times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"  {name:<34}{statistics.median(seconds) * 1e3:8.1f} ms")
    return times


def report_ratio(label: str, above: list[float], below: list[float], target: str) -> None:
    """The median and quartiles of the round-by-round ratio."""
    low, middle, high = statistics.quantiles(a / b for a, b in zip(above, below, strict=True))
    print(f"  {label}: {middle:.2f} (quartiles {low:.2f} to {high:.2f}; target {target})")
