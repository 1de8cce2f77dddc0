"""The largest attention logit, a tile of scores at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxprec.matmul import wide_dot
from jaxprec.ops.packing import document_starts
from jaxprec.programs.marks import settled

_TILE = 512
Visible = Callable[[Callable[[Array], Array]], Array]
"""Given what cuts a tile from [batch, heads, queries, keys], or from 1 for any: a tile's mask."""


def in_documents(segment_ids: Array) -> Visible:
    starts = document_starts(segment_ids)
    return lambda cut: cut(starts[:, None, :, None]) == cut(starts[:, None, None, :])


def under_mask(mask: Array, batch: tuple[int, ...]) -> Visible:
    """Flax's kind, whose dimensions before the last three are the `batch`."""
    mask = lax.broadcast_to_rank(jnp.asarray(mask), len(batch) + 3)
    if math.prod(mask.shape[:-3]) > 1:
        mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-3:]))
    return lambda cut: cut(mask.reshape(-1, *mask.shape[-3:])).astype(bool)


@settled()
def largest_logit(
    q: Float[Array, "*batch queries heads width"],
    k: Float[Array, "*batch keys groups width"],
    visible: Visible | None,
    *,
    causal: bool,
    scale: float | None,
) -> Float[Array, ""]:
    """Among the pairs that attend, as the softmax gets it."""
    q, k = (lax.stop_gradient(x).astype(q.dtype).reshape(-1, *x.shape[-3:]) for x in (q, k))
    (batch, queries, heads, width), (_, keys, groups, _) = q.shape, k.shape
    rows, columns = min(queries, _TILE), min(keys, _TILE)
    scale = width**-0.5 if scale is None else scale

    def visit(i: Any, j: Any) -> Array:
        # The last tile overlaps the one before, which a maximum does not mind.
        top, left = jnp.minimum(i * rows, queries - rows), jnp.minimum(j * columns, keys - columns)

        def cut(x: Array) -> Array:
            x = lax.dynamic_slice_in_dim(x, top, rows, 2) if x.shape[2] > 1 else x
            return lax.dynamic_slice_in_dim(x, left, columns, 3) if x.shape[3] > 1 else x

        own = lax.dynamic_slice_in_dim(q, top, rows, 1).swapaxes(1, 2)
        other = lax.dynamic_slice_in_dim(k, left, columns, 1).swapaxes(1, 2)
        own = own.reshape(batch, groups, -1, width)
        scores = wide_dot(own, other, (((3,), (3,)), ((0, 1), (0, 1))))
        scores = scores.reshape(batch, heads, rows, columns).astype(jnp.float32) * scale
        seen = visible(cut) if visible else jnp.array(True)
        if causal:
            query, key = (lax.broadcasted_iota(jnp.int32, (1, 1, rows, columns), d) for d in (2, 3))
            seen &= top + query >= left + key
        return jnp.where(seen, scores, -jnp.inf).max()

    down, across = -(-queries // rows), -(-keys // columns)
    if down == across == 1:
        return visit(jnp.int32(0), jnp.int32(0))
    skips = causal and queries == keys
    pairs = [(i, j) for i in range(down) for j in range(i + 1 if skips else across)]
    return lax.map(lambda pair: visit(*pair), jnp.array(pairs, jnp.int32)).max()
