"""Attention over sequences that a `ContextGroup` shards.

Devices trade their tokens for heads, as in DeepSpeed-Ulysses. Each then has whole sequences, so
all have the same work under any mask, and the kernels of one device apply as they are.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.ops.attention import check_shapes
from jaxprec.ops.fused_attention import attention
from jaxprec.ops.kernels import announce, current_kernels
from jaxprec.ops.striped_attention import striped_attention
from jaxprec.parallel.context import ContextGroup
from jaxprec.parallel.mesh import nearest_divisor

_MOST_PADDED = 2
"""The factor by which heads may grow to stay on a fused kernel."""


def context_attention(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    group: ContextGroup,
    *,
    causal: bool,
    scale: float | None,
) -> Array:
    """As `ops.fused_attention.attention`. It takes and gives the sequence shards of `group`."""
    if not (group.axes and q.size):
        return attention(q, k, v, segment_ids, causal=causal, scale=scale)
    check_shapes(q, k, v, segment_ids)
    ids = None if segment_ids is None else group.gather_sequence(jnp.asarray(segment_ids))
    if _needs_stripes(q, k, group.size):
        return striped_attention(q, k, v, ids, group, causal=causal, scale=scale)
    queries, keys, values = by_heads(group, q, k, v)
    out = attention(queries, keys, values, ids, causal=causal, scale=scale)
    return group.to_tokens(out)[:, :, : q.shape[2]]


def by_heads(group: ContextGroup, q: Array, *keys_and_values: Array) -> list[Array]:
    """Whole sequences of this device's query heads, and of the key or value heads that they use.

    If the query heads do not divide among the devices, the last is repeated.
    """
    if not group.axes:
        return [q, *keys_and_values]
    own, sharing = -(-q.shape[2] // group.size), q.shape[2] // keys_and_values[0].shape[2]
    run = math.gcd(own, sharing)

    def spread(x: Array, copies: int, heads: int) -> Array:
        if x.shape[2] != heads:
            # Copied in FP32, since the gradient is a sum over the copies.
            wide = jnp.repeat(x.astype(wide_dtype(x.dtype)), copies, axis=2)
            padding = (0, 0), (0, 0), (0, heads - wide.shape[2]), (0, 0)
            x = jnp.pad(wide, padding, "edge").astype(x.dtype)
        return group.to_heads(x)

    shared = (spread(x, sharing // run, own * group.size // run) for x in keys_and_values)
    return [spread(q, 1, own * group.size), *shared]


def _needs_stripes(q: Array, k: Array, devices: int) -> bool:
    """Where a GPU has a faster layout, it says which."""
    heads, kernels = q.shape[2], current_kernels()
    if kernels.attention == "tiled":
        # Copies of keys and values take memory, which only a fused kernel repays.
        return k.shape[2] % devices != 0
    if (padded := heads + -heads % devices) == heads:
        return False
    stripes = not kernels.is_forced and (padded > _MOST_PADDED * heads or not is_narrow(q.dtype))
    announce(
        f"mesh.context={devices} does not divide a device's {heads} query heads, so "
        f"{'attention is tiled' if stripes else f'they are padded to {padded}'}. "
        f"mesh.context={nearest_divisor(heads, devices)} would divide them"
    )
    return stripes
