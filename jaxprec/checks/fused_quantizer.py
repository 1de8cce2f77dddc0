"""Our fused MXFP8 quantizer: its bytes against NumPy, and its uses against their plain twins."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprec.checks.compare import normal, require_close
from jaxprec.checks.harness import Harness, both_passes
from jaxprec.checks.outcome import Check, Failed
from jaxprec.formats.mxfp8 import MXFP8, fused, reference
from jaxprec.matmul import Backend, matmul
from jaxprec.matmul.activations import SWIGLU
from jaxprec.matmul.format import TWIN
from jaxprec.matmul.mlp import mlp

# The twin's exponential differs in its last bits, which moves a rare element by one step.
TOLERANCE = 2e-2

_ENDS, _COUNTS = np.array([256, 256, 384], np.int32), np.array([150, 0, 128], np.int32)


def fused_quantizer_check(harness: Harness, backend: Backend) -> Check:
    """For a back end of MXFP8 that uses it."""
    return Check(
        f"format/mxfp8/{backend.name}/fused",
        functools.partial(_compare, harness, backend),
        remedy=f"runtime.environment.{fused.SWITCH}=0",
        obstacle=backend.obstacle(harness.device) or fused.obstacle(),
    )


def swizzled_reference(x: np.ndarray, axis: int, ends: Any) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the elements and of the scales, placed by the formula in cuBLAS's manual."""
    groups = [x[start:end] for start, end in itertools.pairwise([0, *ends]) if start < end]
    data, scales = [], []
    for own in (reference(group, axis) for group in groups):
        exponents = np.log2(own.scale if axis else own.scale.T) + 127
        free, block = np.indices(exponents.shape)
        tile = free // 128 * (exponents.shape[1] // 4) + block // 4
        flat = np.empty(exponents.size, np.uint8)
        flat[tile * 512 + free % 32 * 16 + free % 128 // 32 * 4 + block % 4] = exponents
        data.append(own.data)
        scales.append(flat)
    return np.concatenate(data), np.concatenate(scales)


def _compare(harness: Harness, backend: Backend) -> str:
    _compare_bytes(harness)
    shapes = (256, 128), (256, 256), (256, 768), (384, 128), (512, 256), (512, 128)
    inputs = [normal(seed, *shape) for seed, shape in enumerate(shapes)]
    inputs[2] = inputs[2] * np.array(1 / 16, jnp.bfloat16)
    inputs.append(normal(6, 512, dtype=np.float32))
    found = harness.run(functools.partial(_uses, backend), *inputs)
    twins = harness.for_twins.run(functools.partial(_uses, MXFP8.backends[TWIN]), *inputs)
    verdict = require_close(list(zip(found, twins, strict=True)), TOLERANCE, "its twin")
    return f"bytes equal the format's rule in NumPy, and with SwiGLU it is {verdict}"


def _compare_bytes(harness: Harness) -> None:
    def quantize(x: Array, ends: Array, counts: Array) -> Any:
        segments = jnp.split(x, [64], axis=1)
        both = fused.quantize_map(None, segments, ends=ends, counts=counts)[:2]
        return [(q.data, q.scale) for q in both]

    # A CPU, where tests interpret the kernel, flushes subnormals.
    lowest = -90 if harness.device.platform == "cpu" else -133
    exponents = np.linspace(lowest, 120, 512).round()[:, None] + np.arange(256) // 32 % 3
    x = (normal(0, 512, 256, dtype=np.float64) * np.exp2(exponents)).astype(jnp.bfloat16)
    x[150:256] = 0
    expected = [swizzled_reference(x, axis, _ENDS) for axis in (1, 0)]
    x[150:256] = np.nan
    for result in harness.run(quantize, x, _ENDS, _COUNTS):
        for along, found, right in zip(("rows", "columns"), result, expected, strict=True):
            for what, a, b in zip(("elements", "scales"), found, right, strict=True):
                if wrong := np.count_nonzero(a.view(np.uint8)[: len(b)] != b):
                    raise Failed(
                        f"{wrong:,} of {b.size:,} {what} along the {along} differ from the "
                        "format's rule in NumPy"
                    )


def _weighted_backward(gate: Array, up: Array, dy: Array, weight: Array) -> list[Array]:
    return [*SWIGLU.backward(gate, up, dy * weight), dy * SWIGLU.forward(gate, up)]


def _uses(backend: Backend, *inputs: Array) -> dict[str, Array]:
    """A dense MLP, and the backward pass of the experts' activation."""
    dy, x, up, down, h, d_activated, weights = inputs
    is_twin = backend.name == TWIN

    def passes(x: Array, up: Array, down: Array) -> Array:
        if not is_twin:
            return mlp(x, (up, down), SWIGLU, backend, "unused")
        gate, value = jnp.split(matmul(x, up, backend, x.dtype).astype(jnp.float32), 2, axis=1)
        return matmul(SWIGLU.forward(gate, value).astype(x.dtype), down, backend, x.dtype)

    groups: dict[str, Any] = {"ends": jnp.asarray(_ENDS), "counts": jnp.asarray(_COUNTS)}
    by_rows, by_columns, sums = fused.quantize_map(
        _weighted_backward,
        [h, d_activated],
        [weights],
        width=d_activated.shape[1],
        summed=True,
        how="twin" if is_twin else "kernel",
        **groups,
    )
    return both_passes(passes, dy, x=x, up=up, down=down) | {
        "the experts' rows": by_rows.dequantize()[: _ENDS[-1]],
        "the experts' columns": by_columns.dequantize(ends=groups["ends"])[: _ENDS[-1]],
        "the sums": sums.reshape(-1, 32),
    }
