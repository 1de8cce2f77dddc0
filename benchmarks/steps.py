"""Whole training steps beside PyTorch transformers and stock NNX.

python benchmarks/steps.py [WORK ...]

Each rival has a process of its own, with the allocator settings of `jaxprec train`, and they take
turns. A library is judged by its faster setting, eager or compiled.
"""

import ctypes
import importlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from step_rivals.works import WORKS, Work
from timing import describe_machine, race, report, report_ratio, time_call

from jaxprec.recipe.allocator import keep_freed_memory
from jaxprec.train import make_mesh

OURS, MXFP8, NNX = "jaxprec bf16", "jaxprec mxfp8", "stock NNX"
AUTOCAST, FP32 = "PyTorch autocast", "PyTorch FP32"
SECONDS_A_WORK = 40
# A rival this much slower than ours is timed by its first steps alone.
FAR_BEHIND = 4


def serve(pipe, module_name: str, work: Work, options: dict) -> None:
    """Compile a step, and then run it, or say its peak memory, when asked to."""
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        jax.config.update("jax_enable_compilation_cache", False)
        module = importlib.import_module(f"step_rivals.{module_name}")
        imported, start = resident_bytes("VmRSS"), time.perf_counter()
        step = module.Step(work, **options)
        loss = step()
        seconds = time.perf_counter() - start
        # Start the peak afresh, without what the compiler has freed.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        pipe.send((loss, seconds))
        while pipe.recv() == "step":
            pipe.send(step())
        pipe.send(step.device_peak() or resident_bytes("VmHWM") - imported)


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Rival:
    def __init__(self, module_name: str, work: Work, **options):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, module_name, work, options))
        self._process.start()
        theirs.close()
        self.loss, self.start_seconds = self._pipe.recv()
        self.seconds = time_call(self)

    def __call__(self) -> float:
        self._pipe.send("step")
        return self._pipe.recv()

    def stop(self) -> None:
        self._pipe.send("stop")
        self.peak = self._pipe.recv()
        self._process.join()


def best_pytorch(work: Work, autocast: bool, ours: Rival) -> tuple[str, Rival]:
    eager = Rival("pytorch", work, autocast=autocast, compiled=False)
    if eager.seconds > 2 * FAR_BEHIND * ours.seconds:
        # Its time is in the matmuls, which its compiler leaves as they are.
        return "eager", eager
    rivals = {"eager": eager, "compiled": Rival("pytorch", work, autocast=autocast, compiled=True)}
    for rival in rivals.values():
        if rival.seconds < FAR_BEHIND * ours.seconds:
            rival.seconds = min(rival.seconds, time_call(rival), time_call(rival))
    faster, slower = sorted(rivals.items(), key=lambda pair: pair[1].seconds)
    slower[1].stop()
    return faster


def matmul_rate() -> float:
    """The most FLOPs a second that XLA gives a large square matmul, in BF16 or FP32."""
    size, dot = 1024 if jax.default_backend() == "cpu" else 8192, jax.jit(jnp.matmul)
    arrays = [jnp.ones((size, size), dtype) for dtype in (jnp.bfloat16, jnp.float32)]
    return 2 * size**3 / min(time_call(lambda x=x: dot(x, x)) for x in arrays * 8)


def compare(name: str, work: Work) -> None:
    print(f"{name}, {work.rows} x {work.length} tokens", flush=True)
    is_dense = work.model["name"] in ("llama", "esm2")
    rivals = {OURS: (ours := Rival("ours", work, preset="bf16"))}
    if name == "llama-25m":
        rivals[MXFP8] = Rival("ours", work, preset="mxfp8")
    if is_dense:
        rivals[NNX] = Rival("stock_nnx", work)
    for library in (AUTOCAST, FP32):
        setting, rival = best_pytorch(work, library == AUTOCAST, ours)
        rivals[f"{library}, {setting}"] = rival
        assert abs(rival.loss - ours.loss) < 0.01, f"{library} does not run the same model"

    close = {key: x for key, x in rivals.items() if x.seconds < FAR_BEHIND * ours.seconds}
    rounds = max(int(SECONDS_A_WORK / sum(x.seconds for x in close.values())), 5)
    times = race(close, rounds, warm_up=0)
    experiment, data = work.experiment("bf16").for_tracing(make_mesh())
    limit = sum(experiment.flops_per_batch(data).values()) / matmul_rate()
    print("  Rival: tokens a second; share of the matmul limit; seconds to first step; peak MB")
    for key, rival in rivals.items():
        rival.stop()
        seconds = statistics.median(times.get(key, [rival.seconds]))
        figures = f"{work.rows * work.length / seconds:9,.0f} {limit / seconds:5.0%}"
        print(f"  {key:<28}{figures} {rival.start_seconds:5.0f} {rival.peak / 1e6:7.0f}")

    for key, rival in rivals.items():
        if key == MXFP8:
            report_ratio(
                f"{name}, mxfp8's time over bf16's", times[key], times[OURS], "1.3 or less"
            )
        elif key != OURS:
            target = "" if key.startswith(FP32) else "1.25 or more" if is_dense else "2 or more"
            theirs = times.get(key, [rival.seconds] * rounds)
            report_ratio(f"{name}, speed over {key}", theirs, times[OURS], target)
            memory = f"{ours.peak / rival.peak:.2f}"
            report(f"{name}, memory over {key}", memory, "1 or less" if target and is_dense else "")


def main(names: tuple[str, ...] = ()) -> None:
    # Several processes share a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if unknown := set(names) - set(WORKS):
        raise SystemExit(f"No such work: {', '.join(unknown)}. Choose from {', '.join(WORKS)}.")
    print(describe_machine())
    for name in names or WORKS:
        compare(name, WORKS[name])


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
