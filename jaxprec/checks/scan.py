"""Mamba-2's fused scans against the plain one in FP32."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxprec.checks.compare import normal, require_close
from jaxprec.checks.harness import Harness, both_passes
from jaxprec.checks.outcome import Check, Skipped
from jaxprec.ops import kernels, state_space
from jaxprec.ops.chunked_scan import chunked_scan
from jaxprec.programs.kernel_calls import ScanCall

# A sound kernel rounds its scores, its copy of the state and its results to BF16: about 5e-3.
TOLERANCE = 0.02
# cuDNN takes the decays' gradient as a running sum of differences between rounded gradients.
RATE_TOLERANCE = 0.08
_LENGTH, _CHUNK, _DOCUMENTS = 640, 128, 4


def scan_check(harness: Harness, call: ScanCall) -> Check:
    return Check(
        f"scan/{call.kernel}/{call.widths[0]}x{call.widths[1]}",
        functools.partial(_compare, harness, call),
        remedy="kernels.scan=xla",
        obstacle=kernels.scan_obstacle(call.kernel, harness.device),
    )


def scan_inputs(call: ScanCall, rows: int, length: int, groups: int = 2) -> list[np.ndarray]:
    """dy, x, dt, a, b, c, skip and segment ids. A state lasts from 16 to 128 tokens."""
    rng, heads, (width, state) = np.random.default_rng(0), groups * call.group, call.widths
    dy, x = (normal(seed, rows, length, heads, width, dtype=call.dtype) for seed in (0, 1))
    b, c = (normal(seed, rows, length, groups, state, dtype=call.dtype) for seed in (2, 3))
    dt = rng.uniform(1 / 64, 3 / 64, (rows, length, heads)).astype(np.float32)
    a, skip = rng.uniform([[-2.0], [0.5]], [[-0.25], [1.5]], (2, heads)).astype(np.float32)
    # Documents that end inside chunks. The first row has one, so it carries its state furthest.
    ends = rng.integers(1, length, (rows, min(call.documents, _DOCUMENTS) - 1, 1))
    ends[0] = length
    segment_ids = (np.arange(length) >= ends).sum(1).astype(np.int32) % 2
    return [dy, x, dt, a, b, c, skip, segment_ids]


def scan_passes(call: ScanCall, *inputs: Array) -> dict[str, Array]:
    dy, x, dt, a, b, c, skip, segment_ids = inputs
    if call.kernel == "xla":
        scan: Callable = functools.partial(chunked_scan, chunk_size=_CHUNK)
    elif reason := state_space.obstacle(call.kernel, x, b):
        raise Skipped(reason)
    else:
        scan = functools.partial(state_space.fused, call.kernel, documents=call.documents)
    operands = {"x": x, "dt": dt, "a": a, "b": b, "c": c, "skip": skip}
    return both_passes(lambda *v: scan(*v, segment_ids), dy, **operands)


def _compare(harness: Harness, call: ScanCall) -> str:
    inputs = scan_inputs(call, rows=2, length=_LENGTH)
    twin = functools.partial(scan_passes, dataclasses.replace(call, kernel="xla"))
    wide = [x.astype(np.float32) for x in inputs[:-1]]
    expected = harness.for_twins.run(twin, *wide, inputs[-1])
    actual = harness.run(functools.partial(scan_passes, call), *inputs)
    pairs = list(zip(actual, expected, strict=True))
    rates = [(ours, {"da": theirs.pop("da")}) for ours, theirs in pairs]
    verdict = require_close(pairs, TOLERANCE, "xla in FP32")
    require_close(rates, RATE_TOLERANCE, "xla in FP32")
    return verdict
