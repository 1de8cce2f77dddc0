"""Mamba-2's causal convolution and its SiLU. It starts afresh in each packed document.

The arithmetic is FP32, but every array that goes to memory has x's dtype.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.dtypes import wide_dtype
from jaxprec.ops.packing import document_positions
from jaxprec.parallel.collectives import vary_together
from jaxprec.parallel.context import WHOLE_SEQUENCES, ContextGroup
from jaxprec.programs.xla_cpu import computed_once


def convolve_and_silu(
    x: Float[Array, "B T channels"],
    kernel: Float[Array, "taps channels"],
    bias: Float[Array, " channels"] | None,
    segment_ids: Int[Array, "B T"],
    group: ContextGroup = WHOLE_SEQUENCES,
) -> Float[Array, "B T channels"]:
    """Depthwise; the last tap is the token's own. It takes the sequence shards of `group`."""
    wide = wide_dtype(x.dtype)
    bias = jnp.zeros_like(kernel[0]) if bias is None else bias
    positions = computed_once(document_positions(segment_ids))[..., None]
    y = _activated(*vary_together(x, kernel.astype(wide), bias.astype(wide), positions))
    if not (group.axes and (reach := len(kernel) - 1)):
        return y
    # The first few tokens are done again with the halo. Joining it to x would keep a copy of x.
    edge, ids = (
        jnp.concatenate([group.preceding(v, reach), v[:, :reach]], 1) for v in (x, segment_ids)
    )
    return lax.dynamic_update_slice_in_dim(
        y, convolve_and_silu(edge, kernel, bias, ids)[:, reach:], 0, 1
    )


@jax.custom_vjp
def _activated(x: Array, kernel: Array, bias: Array, positions: Array) -> Array:
    return jax.nn.silu(_convolved(x, kernel, bias, positions)).astype(x.dtype)


def _backward(inputs: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    x, kernel, bias, positions = inputs
    # Barriers keep the passes apart: XLA would hand what they share through memory, in FP32.
    kernel, positions = lax.optimization_barrier((kernel, positions))
    total = _convolved(x, kernel, bias, positions)
    (d_total,) = jax.vjp(jax.nn.silu, total)[1](dy.astype(total.dtype))
    d_total, positions = lax.optimization_barrier((d_total.astype(x.dtype), positions))

    pairs = zip(_shifts(d_total, 1 - len(kernel)), _shifts(positions, 1 - len(kernel)), strict=True)
    later = [jnp.where(at >= lag, v.astype(total.dtype), 0) for lag, (v, at) in enumerate(pairs)]
    d_kernel = jnp.stack([(v * x.astype(total.dtype)).sum((0, 1)) for v in later[::-1]])
    dx = functools.reduce(jnp.add, (v * kernel[None, None, -1 - i] for i, v in enumerate(later)))
    return dx.astype(x.dtype), d_kernel, later[0].sum((0, 1)), None


_activated.defvjp(lambda *inputs: (_activated(*inputs), inputs), _backward)


def _convolved(x: Array, kernel: Array, bias: Array, positions: Array) -> Array:
    total = bias[None, None]
    for lag, earlier in enumerate(_shifts(x, len(kernel) - 1)):
        term = earlier.astype(kernel.dtype) * kernel[None, None, -1 - lag]
        # Not a term of 0: a scan over layers would hoist a whole array of zeros, for each to read.
        total = jnp.where(positions >= lag, total + term, total) if lag else total + term
    return total


def _shifts(x: Array, most: int) -> list[Array]:
    """x delayed by 0 tokens, by 1, and so on, or advanced if `most` is negative."""
    before, length = max(most, 0), x.shape[1]
    padded = jnp.pad(x, ((0, 0), (before, before - most), (0, 0)))
    starts = (abs(before - by) for by in range(abs(most) + 1))
    return [padded[:, start : start + length] for start in starts]
