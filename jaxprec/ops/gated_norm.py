"""Mamba-2's gate, and the RMSNorm of each group of features after it.

Each direction is two passes over narrow arrays, one for the statistics and one for the results.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxprec.dtypes import wide_dtype
from jaxprec.ops.norm import inverse_rms
from jaxprec.parallel.collectives import vary_together

_USES = 5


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
    inverse = inverse_rms(epsilon, -1, _for_a_sum(_gated(0, y, gate)), None)
    return (_gated(1, y, gate) * inverse * scale).astype(y.dtype), (y, gate, scale, inverse)


def _backward(_: float, kept: tuple, d_out: Array) -> tuple[Array, Array, Array]:
    y, gate, scale, inverse = kept
    d_out = d_out.astype(scale.dtype)
    along = inverse * _for_a_sum(_gated(2, y, gate) * d_out * scale).mean(-1, keepdims=True)
    d_scale = _for_a_sum(_gated(3, y, gate) * inverse * d_out).sum((0, 1), keepdims=True)
    gated, pullback = jax.vjp(functools.partial(_gated, 4), y, gate)
    dy, d_gate = pullback(inverse * (d_out * scale - gated * inverse * along))
    return dy, d_gate, d_scale


_normed.defvjp(_forward, _backward)


def _gated(use: int, y: Array, gate: Array) -> Array:
    """Each use has its own factor of 1, or XLA would share the result through memory, in FP32."""
    wide = wide_dtype(y.dtype)
    one = lax.optimization_barrier(jnp.ones(_USES, wide))[use]
    return y.astype(wide) * jax.nn.silu(gate.astype(wide) * one)


def _for_a_sum(terms: Array) -> Array:
    """The same values, behind a selection.

    XLA:CPU's sums take in the arithmetic before them as far as one, and write out each broadcast
    in it. That would double this norm's time and memory.
    """
    return jnp.where(terms == 0, -terms, terms)
