"""Mamba-2's gate, and the RMSNorm of each group of features after it.

Each direction is two passes over narrow arrays, one for the statistics and one for the results.
Barriers keep the passes apart: XLA would hand what they have in common through memory, in FP32.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxprec.dtypes import wide_dtype
from jaxprec.ops.norm import _inverse_rms as inverse_rms
from jaxprec.parallel.collectives import vary_together


def gated_norm(
    y: Float[Array, "B T inner"],
    gate: Float[Array, "B T inner"],
    scale: Float[Array, " inner"],
    groups: int,
    epsilon: float,
) -> Float[Array, "B T inner"]:
    """`y * silu(gate)`, normalised and scaled in FP32. The result has y's dtype."""
    inputs = vary_together(y, gate, scale.astype(wide_dtype(y.dtype))[None, None])
    grouped = (v.reshape(*v.shape[:2], groups, v.shape[2] // groups) for v in inputs)
    return _normed(epsilon, *grouped).reshape(y.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normed(epsilon: float, y: Array, gate: Array, scale: Array) -> Array:
    return _forward(epsilon, y, gate, scale)[0]


def _forward(epsilon: float, y: Array, gate: Array, scale: Array) -> tuple[Array, tuple]:
    inverse = inverse_rms(epsilon, -1, _gated(y, gate), None)
    kept = y, gate, scale, inverse
    y, gate, inverse = lax.optimization_barrier((y, gate, inverse))
    return (_gated(y, gate) * inverse * scale).astype(y.dtype), kept


def _backward(_: float, kept: tuple, d_out: Array) -> tuple[Array, Array, Array]:
    y, gate, scale, inverse = kept
    y, gate, d_out = lax.optimization_barrier((y, gate, d_out))
    along = (_gated(y, gate) * inverse * (d_out.astype(scale.dtype) * scale)).mean(
        -1, keepdims=True
    )
    y, gate, d_out, along, one = lax.optimization_barrier(
        (y, gate, d_out, along, jnp.ones((), scale.dtype))
    )
    gated, pullback = jax.vjp(_gated, y, gate)
    normed, d_out = gated * inverse, d_out.astype(scale.dtype)
    # The factor hides that this is the same SiLU. XLA fuses the sum only if it has its own.
    d_scale = (d_out * _gated(y, gate.astype(one.dtype) * one) * inverse).sum((0, 1), keepdims=True)
    return *pullback(inverse * (d_out * scale - normed * along)), d_scale


_normed.defvjp(_forward, _backward)


def _gated(y: Array, gate: Array) -> Array:
    wide = wide_dtype(y.dtype)
    return y.astype(wide) * jax.nn.silu(gate.astype(wide))
