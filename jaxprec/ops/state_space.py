"""Mamba-2's scan, through a GPU's fused kernel where one fits.

    state[t] = exp(dt[t] a) state[t - 1] + dt[t] x[t] b[t]^T        y[t] = state[t] c[t] + skip x[t]

The state starts afresh in each packed document.
"""

import functools
from typing import Any

import jax
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.dtypes import require_wide
from jaxprec.errors import InputError
from jaxprec.ops import cudnn_scan, hopper_scan
from jaxprec.ops.assumptions import assume
from jaxprec.ops.chunked_scan import chunked_scan
from jaxprec.ops.flops import note_flops
from jaxprec.ops.kernels import (
    SCAN_GENERATIONS,
    Kernels,
    announce,
    current_kernels,
    placement_obstacle,
)
from jaxprec.programs.kernel_calls import ScanCall, note_call


def state_space_scan(
    x: Float[Array, "B T heads P"],
    dt: Float[Array, "B T heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    skip: Float[Array, " heads"],
    segment_ids: Int[Array, "B T"],
    chunk_size: int,
) -> Float[Array, "B T heads P"]:
    """y in x's dtype, on the kernel that `use_kernels` chose.

    `a` is negative. Heads share a group's `b` and `c` in runs. A fused kernel has chunks of its own
    size.
    """
    require_wide("A state-space layer's time step", dt)
    require_wide("A state-space layer's decay rate", a)
    note_flops(7 * x.size * b.shape[-1])
    kernels, inputs = current_kernels(), (x, dt, a, b, c, skip, segment_ids)
    plain = functools.partial(chunked_scan, chunk_size=chunk_size)
    if (kernel := _choose(kernels, x, b)) == "xla":
        return plain(*inputs)
    documents = min(kernels.max_documents, x.shape[1])
    widths = x.shape[-1], b.shape[-1]
    note_call(ScanCall(kernel, x.dtype, x.shape[2] // b.shape[2], widths, documents))
    ours = functools.partial(fused, kernel, documents=documents)
    if kernel != "cudnn" or documents == x.shape[1]:
        return ours(*inputs)
    # Past its limit, the kernel would join documents without a word.
    fits = cudnn_scan.fits(segment_ids, documents)
    return ours(*inputs) if assume(fits) else lax.cond(fits, ours, jax.checkpoint(plain), *inputs)


def fused(kernel: str, *inputs: Array, documents: int) -> Array:
    """On that kernel, with no fallback. For "cudnn", no row may hold more than `documents`."""
    if kernel == "mosaic":
        return hopper_scan.scan(*inputs)
    return cudnn_scan.scan(*inputs, documents=documents)


def obstacle(kernel: str, x: Any, b: Any) -> str | None:
    """Why a fused kernel refuses arrays of these shapes and dtypes, or None."""
    return (hopper_scan if kernel == "mosaic" else cudnn_scan).obstacle(x, b)


def _choose(kernels: Kernels, x: Array, b: Array) -> str:
    """The kernel for this call. On a GPU that has a fused one, it says which, and why not that."""
    own = [name for name, wanted in SCAN_GENERATIONS.items() if wanted == kernels.generation]
    if kernels.scan == "xla" or not own or not x.size:
        return "xla"
    (kernel,) = own
    reason = placement_obstacle(x) or obstacle(kernel, x, b)
    if reason and kernels.scan != "auto":
        raise InputError(f'The scan kernel {kernel!r} cannot run: {reason}. Choose "auto".')
    announce(f"Mamba-2's scan is {f'xla (not {kernel}: {reason})' if reason else kernel}")
    return "xla" if reason else kernel
