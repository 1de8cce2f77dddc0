"""Timing of rivals in turns, so that a machine's drift reaches all of them alike."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax

RATIOS: list[tuple[str, str, str]] = []
"""The label, figure and target of every ratio reported so far."""


def describe_machine() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        name = platform.processor()
        if model := _cpu_info("model name"):
            flags = _cpu_info("flags").split()
            vectors = " (AVX-512)" if "avx512f" in flags else " (AVX2)" if "avx2" in flags else ""
            has = "with" if has_bf16() else "without"
            name = f"{len(os.sched_getaffinity(0))} cores of {model}{vectors}, "
            name += f"{has} BF16 instructions"
    return f"jax {jax.__version__} on {name}"


def has_bf16() -> bool:
    return jax.default_backend() != "cpu" or "bf16" in _cpu_info("flags") + _cpu_info("Features")


def _cpu_info(field: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def race(
    rivals: Mapping[str, Callable[[], object]], rounds: int, *, warm_up: int = 2
) -> dict[str, list[float]]:
    """Seconds for each call of each rival, after calls to compile and warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(-warm_up, rounds):
        for name in list(rivals)[:: 1 if turn % 2 else -1]:
            seconds = time_call(rivals[name])
            if turn >= 0:
                times[name].append(seconds)
    for name, seconds in times.items():
        print(f"  {name:<34}{statistics.median(seconds) * 1e3:8.1f} ms")
    return times


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def report_ratio(label: str, above: list[float], below: list[float], target: str) -> None:
    """The median and quartiles of the round-by-round ratio."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    report(label, f"{middle:.2f} (quartiles {low:.2f} to {high:.2f})", target)


def report(label: str, figure: str, target: str) -> None:
    RATIOS.append((label, figure, target))
    print(f"  {label}: {figure}" + (f"; target {target}" if target else ""))
