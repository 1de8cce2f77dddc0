"""Tiled attention over a sharded sequence, for any number of devices and of heads.

Queries are dealt to the devices in turn, as in striped attention, so that all have the same work
under a causal mask and in every document. Keys stay where they are. Each round all-gathers one tile
of them from every device, and the backward pass reduce-scatters that tile's gradients in FP32.

The axis letters are those of `ops.attention`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.dtypes import wide_dtype
from jaxprec.ops import attention as tiled
from jaxprec.ops.kernels import current_kernels
from jaxprec.ops.packing import document_starts
from jaxprec.parallel.collectives import all_gather, reduce_scatter
from jaxprec.parallel.context import ContextGroup
from jaxprec.programs.xla_cpu import computed_once

_PADDING = -1
"""The document of the tokens that fill a shard's last tile. Nothing sees them."""


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """`starts` are the documents' of the whole padded sequence, and `tiling` is of one shard."""

    tiling: tiled.Tiling
    devices: ContextGroup

    def over_rounds(self, visit: Callable, carry: Any, k: Array, v: Array) -> tuple[Any, Any]:
        """Scan `visit(carry, (first key's index, keys, values))` over the sequence's key tiles.

        Its results are summed over the devices, and given to the one that has the tile.
        """
        tiling, axes = self.tiling, self.devices.axes
        shard_starts = jnp.arange(self.devices.size, dtype=jnp.int32) * tiling.size * tiling.count

        def one_round(carry: Any, j: Array) -> tuple[Any, Any]:
            tiles = (all_gather(tiling.get(x, j)[None], axes, 0) for x in (k, v))
            carry, results = lax.scan(visit, carry, (shard_starts + j * tiling.size, *tiles))
            return carry, jax.tree.map(lambda x: reduce_scatter(x, axes, 0)[0], results)

        return lax.scan(one_round, carry, jnp.arange(tiling.count, dtype=jnp.int32))

    def over_queries(self, visit: Callable, carry: Any, starts: Array, first_key: Array) -> Any:
        """Fold `visit(i, visible, carry)` over this device's query tiles that see a key tile."""
        tiling, size, own = self.tiling, self.devices.size, self.devices.first_index(1)
        key = first_key + jnp.arange(tiling.size, dtype=jnp.int32)
        start_BK = lax.dynamic_slice_in_dim(starts, first_key, tiling.size, 1)
        # In the whole sequence, a tile of queries spans `size` tiles of keys.
        span = tiling.size * size

        def one_tile(i: Array, carry: Any) -> Any:
            start_BQ = tiling.get(starts, i, 1).reshape(len(starts), tiling.size, size)[..., own]
            start_BQ = jnp.repeat(start_BQ, tiling.group, 1)[:, :, None]
            visible = (start_BQ == start_BK[:, None, :]) & (start_BQ != _PADDING)
            if tiling.causal:
                query = i * span + own + size * jnp.arange(tiling.size, dtype=jnp.int32)
                visible &= jnp.repeat(query, tiling.group)[None, :, None] >= key[None, None, :]
            return visit(i, visible[:, None], carry)

        # Padding ends a tile, so its first key has its earliest document.
        index = lax.broadcasted_iota(jnp.int32, starts.shape, 1)
        sees = (starts >= start_BK[:, :1]) & (starts <= start_BK.max(1, keepdims=True))
        sees &= starts != _PADDING
        first = first_key if tiling.causal else jnp.where(sees, index, starts.shape[1]).min()
        last = jnp.where(sees, index, -1).max()
        return lax.fori_loop(first // span, last // span + 1, one_tile, carry)


def striped_attention(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G E"],
    segment_ids: Int[Array, "B whole"] | None,
    devices: ContextGroup,
    *,
    causal: bool,
    scale: float | None,
) -> Float[Array, "B T heads E"]:
    """As `ops.attention.attention`, on sequence shards. `segment_ids` are of whole sequences."""
    (batch, length, heads, width), groups, shards = q.shape, k.shape[2], devices.size
    # With as many rounds as devices, a round's keys take no more memory than a shard's.
    count = max(-(-length // (128 if current_kernels().platform == "cpu" else 512)), shards)
    size = -(-length // (count * shards)) * shards
    count = -(-length // size)
    scale = width**-0.5 if scale is None else scale
    tiling = tiled.Tiling(size, count, heads // groups, causal, scale, passes=1, unrolled=False)
    padding = (0, size * count - length)
    q, k, v = (jnp.pad(x, ((0, 0), padding, (0, 0), (0, 0))) for x in (q, k, v))

    ids = jnp.ones((batch, shards * length), jnp.int32) if segment_ids is None else segment_ids
    starts = document_starts(ids).reshape(batch, shards, length)
    starts = jnp.pad(starts, ((0, 0), (0, 0), padding), constant_values=_PADDING)
    starts = computed_once(starts.reshape(batch, -1))

    dealt = devices.to_heads(q.reshape(batch, -1, shards, heads, width))
    dealt = lax.collapse(dealt.reshape(batch, size * count, groups, -1, width).swapaxes(1, 2), 2, 4)
    out = _attend(_Rounds(tiling, devices), dealt, k.swapaxes(1, 2), v.swapaxes(1, 2), starts)
    out = out.reshape(batch, groups, size * count, tiling.group, -1).swapaxes(1, 2)
    return devices.to_tokens(out[:, :, None]).reshape(batch, size * count, heads, -1)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(rounds: _Rounds, q: Array, k: Array, v: Array, starts: Array) -> Array:
    return _forward(rounds, q, k, v, starts)[0]


def _forward(rounds: _Rounds, q: Array, k: Array, v: Array, starts: Array) -> tuple[Array, tuple]:
    tiling, (q, k, v) = rounds.tiling, tiled.with_nans_in_scores(q, k, v)

    def key_tile(running: tuple, keys: tuple[Array, Array, Array]) -> tuple[tuple, None]:
        first_key, k_BGKD, v_BGKE = keys

        def query_tile(i: Array, visible: Array, running: tuple) -> tuple:
            scores = tiled.dot(tiling.get(q, i), k_BGKD, 3, 3) * tiling.scale
            scores = jnp.where(visible, scores, tiled.MASKED)
            own = tiled.softmax_step(tuple(tiling.get(x, i) for x in running), scores, v_BGKE)
            return tuple(tiling.put(*pair, i) for pair in zip(running, own, strict=True))

        return rounds.over_queries(query_tile, running, starts, first_key), None

    zero = jnp.zeros_like(q[..., :1], wide_dtype(q.dtype))
    empty = zero + tiled.MASKED, zero, jnp.repeat(zero, v.shape[-1], -1)
    (peak, total, weighted), _ = rounds.over_rounds(key_tile, empty, k, v)
    # Only padding has less: any other query's largest weight is 1.
    total = jnp.maximum(total, 1)
    out = (weighted / total).astype(q.dtype)
    return out, (q, k, v, starts, out, peak + jnp.log(total))


def _backward(rounds: _Rounds, residuals: tuple, d_out: Array) -> tuple:
    (q, k, v, starts, out, log_total), tiling = residuals, rounds.tiling
    mean_d_weight, log_total = tiled.row_statistics(d_out, out, log_total)
    wide = wide_dtype(q.dtype)

    def key_tile(dq: Array, keys: tuple[Array, Array, Array]) -> tuple[Array, list[Array]]:
        first_key, k_BGKD, v_BGKE = keys

        def query_tile(i: Array, visible: Array, sums: tuple) -> tuple:
            queries = tiled.Queries.of(tiling, i, q, d_out, mean_d_weight)
            scores = tiled.dot(queries.q_BGQD, k_BGKD, 3, 3) * tiling.scale
            weights = jnp.exp(jnp.where(visible, scores - tiling.get(log_total, i), -jnp.inf))
            dq, dk, dv = queries.gradients(weights, k_BGKD, v_BGKE, tiling.scale)
            return tiling.add(sums[0], dq, i, 2), sums[1] + dk, sums[2] + dv

        empty = (jnp.zeros_like(x, wide).swapaxes(2, 3) for x in (k_BGKD, v_BGKE))
        dq, *of_keys = rounds.over_queries(query_tile, (dq, *empty), starts, first_key)
        return dq, of_keys

    dq, tiles = rounds.over_rounds(key_tile, jnp.zeros_like(q, wide), tiled.finite(k), v)
    dk, dv = (lax.collapse(x.transpose(1, 2, 0, 4, 3), 2, 4) for x in tiles)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
