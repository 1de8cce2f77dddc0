"""Normalisation with FP32 statistics."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.ops.recompute import recomputed
from jaxprec.ops.shapes import with_rank


def normalize(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    centre: bool,
    epsilon: float,
    dtype: DTypeLike,
    axes: int | Sequence[int] = -1,
    mask: Array | None = None,
) -> Array:
    """LayerNorm if `centre`, otherwise RMSNorm. `scale` and `bias` run along the last axis."""
    wide = jnp.float64 if jnp.float64 in (x.dtype, jnp.dtype(dtype)) else jnp.float32

    @recomputed
    def run(x: Array, scale: Array | None, bias: Array | None) -> Array:
        y = x.astype(wide)
        if centre:
            # Centre first: E[x^2] - E[x]^2 gives (9999, 10001) no variance, even in FP32.
            y = y - y.mean(axes, keepdims=True, where=mask)
        y = y * lax.rsqrt(jnp.square(y).mean(axes, keepdims=True, where=mask) + epsilon)
        if scale is not None:
            y = y * with_rank(scale.astype(wide), y.ndim)
        if bias is not None:
            y = y + with_rank(bias.astype(wide), y.ndim)
        return y.astype(dtype)

    return run(x, scale, bias)
