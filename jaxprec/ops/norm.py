"""Normalisation with FP32 statistics."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.ops.recompute import recomputed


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
            mean = lax.stop_gradient(y).mean(axes, keepdims=True, where=mask)
            # And again, or a row far from zero would keep its mean's rounding error. XLA:CPU fuses
            # `y + -mean` into its sum, but would write out a second `y - mean`.
            y = y - mean - (y + -mean).mean(axes, keepdims=True, where=mask)
        inverse = inverse_rms(epsilon, axes, y, mask)
        if scale is None:
            y = y * inverse
        else:
            y = _product(y, inverse, lax.broadcast_to_rank(scale.astype(wide), y.ndim))
        if bias is not None:
            y = y + lax.broadcast_to_rank(bias.astype(wide), y.ndim)
        return y.astype(dtype)

    return run(x, scale, bias)


@jax.custom_jvp
def _product(y: Array, inverse: Array, scale: Array) -> Array:
    return y * inverse * scale


@_product.defjvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (y, inverse, scale), (dy, d_inverse, d_scale) = primals, tangents
    terms = {2: (dy, inverse, scale), -1: (y, d_inverse, scale), -2: (y, inverse, d_scale)}
    # The powers of two cancel exactly. Without them XLA:CPU finds products and broadcasts that
    # several terms need, and writes each out in FP32 instead of fusing it.
    first, second, third = (a * (b * k) * (c / k) for k, (a, b, c) in terms.items())
    return _product(*primals), first + second + third


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def inverse_rms(epsilon: float, axes: int | Sequence[int], x: Array, mask: Array | None) -> Array:
    # Squares overflow from 1e19, and those far below epsilon do not count: so shift them down.
    shift = 2.0 ** min(-48 - math.frexp(epsilon)[1] // 2, 0) if epsilon else 1.0
    power = jnp.square(x * shift).mean(axes, keepdims=True, where=mask) + epsilon * shift**2
    return jnp.where(jnp.isinf(power), jnp.nan, lax.rsqrt(power) * shift)


@inverse_rms.defjvp
def _inverse_rms_jvp(epsilon: float, axes: Any, primals: tuple, tangents: tuple) -> tuple:
    # One factor at a time: autodiff's cube of the result would vanish from inputs of 1e13.
    (x, mask), inverse = primals, inverse_rms(epsilon, axes, *primals)
    along = (x * (inverse * tangents[0])).mean(axes, keepdims=True, where=mask)
    return inverse, -inverse * (inverse * along)
