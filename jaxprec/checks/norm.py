"""cuDNN's norms against ours in FP32."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprec.checks.compare import normal, require_close
from jaxprec.checks.harness import Harness, both_passes
from jaxprec.checks.outcome import Check
from jaxprec.ops import fused_norm, kernels
from jaxprec.ops.norm import normalize
from jaxprec.programs.kernel_calls import NormCall

TOLERANCE = 2**-6
# Large enough beside the variance that a kernel which ignores it is wrong.
_EPSILON = 0.25


def norm_check(harness: Harness, call: NormCall) -> Check:
    return Check(
        f"norm/cudnn/{'layer' if call.centre else 'rms'}-{call.width}",
        functools.partial(_compare, harness, call),
        remedy="kernels.norm=xla",
        obstacle=kernels.obstacle("te", harness.device),
    )


def norm_inputs(call: NormCall, rows: int) -> list[np.ndarray]:
    """dy, x, scale and bias. dy follows x, or the statistics' gradients would be nearly zero."""
    x, noise = (normal(seed, rows, call.width, dtype=np.float32) + 0.5 for seed in range(2))
    scale, bias = (normal(seed, call.width, dtype=np.float32) / 4 for seed in (2, 3))
    scale = (scale + 1).astype(jnp.bfloat16).astype(np.float32)
    return [(x + noise).astype(call.dtype), x.astype(call.dtype), scale, bias]


def norm_passes(kernel: str, centre: bool, *inputs: Array) -> dict[str, Array]:
    dy, x, scale, bias = inputs
    norm: Callable = fused_norm.cudnn_norm
    if kernel == "xla":
        norm = functools.partial(normalize, dtype=x.dtype)
    norm = functools.partial(norm, centre=centre, epsilon=_EPSILON)
    if centre:
        return both_passes(norm, dy, x=x, scale=scale, bias=bias)
    return both_passes(lambda x, scale: norm(x, scale, None), dy, x=x, scale=scale)


def _compare(harness: Harness, call: NormCall) -> str:
    def both(*inputs: Array) -> tuple[dict, dict]:
        wide = (x.astype(jnp.float32) for x in inputs)
        return norm_passes("cudnn", call.centre, *inputs), norm_passes("xla", call.centre, *wide)

    with kernels.use_kernels(norm="cudnn", device=harness.device):
        return require_close(harness.run(both, *norm_inputs(call, 128)), TOLERANCE, "xla in FP32")
