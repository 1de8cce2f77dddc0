"""Grouped-query attention over packed documents, in memory linear in the sequence.

Scores are made one tile at a time, with a running FP32 softmax, and made again in the backward
pass. Tiles that lie wholly in the future or in other documents are never visited.

Axis letters: B batch, G key-value heads, T tokens, D and E the widths of keys and values, K the
keys of a tile, and Q its queries: every query head of the group for each token in turn.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.errors import InputError
from jaxprec.matmul import wide_dot
from jaxprec.matmul.twins import with_derivatives_of
from jaxprec.ops.packing import document_starts
from jaxprec.parallel.explicit import dims_of, with_output

# Finite, so that a row whose first tile is all masked does not compute inf - inf.
_MASKED = float(jnp.finfo(jnp.float32).min)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    size: int
    count: int
    group: int
    causal: bool
    scale: float
    passes: int
    skips: bool = True
    """Whether hidden tiles are skipped. Reverse mode cannot go through such a loop."""

    def run(self, fn: Callable, *arrays: Array) -> Any:
        """`fn(self, *arrays)`, which a second derivative can go through."""
        ours, twin = (
            functools.partial(tiling.in_passes, functools.partial(fn, tiling))
            for tiling in (self, dataclasses.replace(self, skips=False))
        )
        return with_derivatives_of(twin, ours)(*arrays)

    def in_passes(self, fn: Callable, *arrays: Array) -> Any:
        """`fn(*arrays)`, on an equal slice of the rows and key-value heads at a time."""
        if self.passes == 1:
            return fn(*arrays)
        batch, groups = arrays[0].shape[:2]
        rows = max(batch // self.passes, 1)

        def split(x: Array) -> Array:
            if x.ndim == 2:  # The documents, which a row's heads share.
                return jnp.repeat(x.reshape(-1, rows, x.shape[1]), rows * self.passes // batch, 0)
            return x.reshape(self.passes, rows, -1, *x.shape[2:])

        results = lax.map(lambda blocks: fn(*blocks), [split(x) for x in arrays])
        return [x.reshape(batch, groups, *x.shape[3:]) for x in results]

    def get(self, x: Array, tile: Any, axis: int = 2) -> Array:
        size = x.shape[axis] // self.count
        return lax.dynamic_slice_in_dim(x, tile * size, size, axis)

    def put(self, whole: Array, block: Array, tile: Any) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, block, tile * block.shape[2], 2)

    def add(self, total: Array, block: Array, tile: Any) -> Array:
        return self.put(total, self.get(total, tile) + block, tile)

    def visible(self, starts: Array, i: Any, j: Any) -> Array:
        start_BQ = jnp.repeat(self.get(starts, i, 1), self.group, 1)
        visible = start_BQ[:, :, None] == self.get(starts, j, 1)[:, None, :]
        if self.causal:
            index = jnp.arange(self.size, dtype=jnp.int32)
            query, key = jnp.repeat(i * self.size + index, self.group), j * self.size + index
            visible &= query[None, :, None] >= key[None, None, :]
        return visible[:, None]

    def over_keys(self, visit: Callable, carry: Any, starts: Array, i: Any) -> Any:
        """Fold `visit(j, carry)` over the key tiles that query tile `i` can see."""
        if self.count == 1 or not self.skips:
            return self.over_all(visit, carry)
        own = self.get(starts, i, 1)
        last = i
        if not self.causal:
            last = ((starts <= own[:, -1:]).sum(1, dtype=jnp.int32).max() - 1) // self.size
        return lax.fori_loop(own.min() // self.size, last + 1, visit, carry)

    def over_all(self, visit: Callable, carry: Any) -> Any:
        if self.count == 1:
            return visit(0, carry)
        if not self.skips:
            visit = jax.checkpoint(visit)
        return lax.fori_loop(np.int32(0), np.int32(self.count), visit, carry)


def attention(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G E"],
    segment_ids: Int[Array, "B T"] | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    tile: int = 512,
    max_scores: int | None = None,
) -> Float[Array, "B T heads E"]:
    """Each token attends within its own document. Query heads share keys in runs: a, a, b, b.

    Args:
      max_scores: Take rows and heads in turn, so that about this many scores exist at once.
    """
    check_shapes(q, k, v, segment_ids)
    batch, length, heads, width = q.shape
    if not (q.size and v.size):
        return jnp.zeros_like(q, shape=(batch, length, heads, v.shape[-1]))
    count = -(-length // tile)
    scale = width**-0.5 if scale is None else scale
    size, groups = -(-length // count), k.shape[2]
    passes = _passes(batch, groups, size * size * heads // groups, max_scores)
    tiling = _Tiling(size, count, heads // groups, causal, scale, passes)
    padding = tiling.size * count - length

    def by_group(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0)))
        x = x.reshape(batch, length + padding, k.shape[2], -1, x.shape[-1]).swapaxes(1, 2)
        return lax.collapse(x, 2, 4)

    def run(q: Array, k: Array, v: Array, segment_ids: Array | None) -> Array:
        if segment_ids is None:
            starts = jnp.zeros((batch, length), jnp.int32)
        else:
            starts = document_starts(segment_ids)
        starts = jnp.pad(starts, ((0, 0), (0, padding)), constant_values=length)
        out = _attend(tiling, by_group(q), by_group(k), by_group(v), starts)
        out = out.reshape(*out.shape[:2], length + padding, tiling.group, -1).swapaxes(1, 2)
        return out[:, :length].reshape(batch, length, heads, -1)

    return with_output(run, dims_of(q), q, k, v, segment_ids)


def check_shapes(q: Array, k: Array, v: Array, segment_ids: Array | None) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2]
    fits = fits and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3] > 0
    if not (fits and k.shape[2] and q.shape[2] % k.shape[2] == 0):
        raise InputError(
            "Attention takes [batch, tokens, heads, width] arrays. Keys must be as wide as "
            "queries, and key and value heads must be as many, dividing the query heads, "
            f"but q is {q.shape}, k is {k.shape} and v is {v.shape}."
        )
    if segment_ids is None:
        return
    ids = jnp.asarray(segment_ids)
    if ids.shape != q.shape[:2] or is_narrow(ids.dtype):
        raise InputError(
            f"segment_ids must be integers of shape {q.shape[:2]}, one for each token, "
            f"not {ids.dtype} of shape {ids.shape}."
        )


def _passes(batch: int, groups: int, scores_each: int, max_scores: int | None) -> int:
    """The fewest that keep to `max_scores`, with whole rows or an equal slice of one in each."""
    slices = [(rows, groups) for rows in range(batch, 0, -1) if batch % rows == 0]
    slices += [(1, own) for own in range(groups, 0, -1) if groups % own == 0]
    fitting = (r * g for r, g in slices if max_scores is None or r * g * scores_each <= max_scores)
    return batch * groups // next(fitting, 1)


def _dot(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    """For each of B and G, a matmul with operands in `b`'s dtype and a wide result."""
    return wide_dot(a.astype(b.dtype), b, (((a_axis,), (b_axis,)), ((0, 1), (0, 1))))


def _to_keys(tile_BGQK: Array, x_BGQD: Array) -> Array:
    # XLA:CPU transposes the left operand in memory, so the narrow one goes there.
    return _dot(x_BGQD, tile_BGQK.astype(x_BGQD.dtype), 2, 2).swapaxes(2, 3)


def _finite(x: Array) -> Array:
    """For a matmul's operand: a hidden token has the weight zero, but zero times NaN is NaN."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _forward(tiling: _Tiling, q: Array, k: Array, v: Array, starts: Array) -> tuple[Array, Array]:
    wide = wide_dtype(q.dtype)

    def query_tile(i: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
        q_BGQD = tiling.get(q, i)

        def key_tile(j: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = carry
            scores = _dot(q_BGQD, tiling.get(k, j), 3, 3) * tiling.scale
            scores = jnp.where(tiling.visible(starts, i, j), scores, _MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            weighted = decay * weighted + _dot(weights, tiling.get(v, j), 3, 2)
            return new_peak, total, weighted

        zero = jnp.zeros_like(q_BGQD[..., :1], wide)
        empty = zero + _MASKED, zero, jnp.repeat(zero, v.shape[-1], -1)
        peak, total, weighted = tiling.over_keys(key_tile, empty, starts, i)
        blocks = (weighted / total).astype(q.dtype), peak + jnp.log(total)
        out, log_total = (tiling.put(*pair, i) for pair in zip(results, blocks, strict=True))
        return out, log_total

    zero = jnp.zeros_like(q[..., :1])
    empty = jnp.repeat(zero, v.shape[-1], -1), zero.astype(wide)
    return tiling.over_all(query_tile, empty)


def _backward(tiling: _Tiling, d_out: Array, *residuals: Array) -> tuple[Array, Array, Array]:
    q, k, v, starts, out, log_total = residuals
    wide = wide_dtype(q.dtype)
    mean_d_weight = (d_out.astype(wide) * out.astype(wide)).sum(-1, keepdims=True)
    # A query that met a NaN passes it on through its weights alone, which the mask confines.
    log_total = jnp.where(jnp.isfinite(mean_d_weight), log_total, jnp.nan)
    k, mean_d_weight = _finite(k), _finite(mean_d_weight)

    def query_tile(i: Any, gradients: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        q_BGQD, d_out_BGQE, log_total_i, mean_i = (
            tiling.get(x, i) for x in (q, d_out, log_total, mean_d_weight)
        )
        q_BGQD, d_out_BGQE = _finite(q_BGQD), _finite(d_out_BGQE)

        def key_tile(j: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq_BGQD, dk, dv = carry
            k_BGKD, v_BGKE = tiling.get(k, j), tiling.get(v, j)
            scores = _dot(q_BGQD, k_BGKD, 3, 3) * tiling.scale
            weights = jnp.exp(
                jnp.where(tiling.visible(starts, i, j), scores - log_total_i, -jnp.inf)
            )
            d_weights = _dot(d_out_BGQE, v_BGKE, 3, 3)
            d_scores = weights * (d_weights - mean_i) * tiling.scale
            return (
                dq_BGQD + _dot(d_scores, k_BGKD, 3, 2),
                tiling.add(dk, _to_keys(d_scores, q_BGQD), j),
                tiling.add(dv, _to_keys(weights, d_out_BGQE), j),
            )

        dq, dk, dv = gradients
        dq_i, dk, dv = tiling.over_keys(key_tile, (jnp.zeros_like(q_BGQD, wide), dk, dv), starts, i)
        return tiling.put(dq, dq_i.astype(q.dtype), i), dk, dv

    empty = jnp.zeros_like(q), jnp.zeros_like(k, wide), jnp.zeros_like(v, wide)
    dq, dk, dv = tiling.over_all(query_tile, empty)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: _Tiling, q: Array, k: Array, v: Array, starts: Array) -> Array:
    return _attend_and_keep(tiling, q, k, v, starts)[0]


def _attend_and_keep(
    tiling: _Tiling, q: Array, k: Array, v: Array, starts: Array
) -> tuple[Array, tuple]:
    # Whatever is not finite becomes a NaN in the scores, where the mask confines it.
    q = jnp.where(jnp.isfinite(q), q, jnp.nan)
    k = jnp.where(jnp.isfinite(k) & jnp.isfinite(v).all(-1, keepdims=True), k, jnp.nan)
    inputs = q, k, _finite(v), starts
    out, log_total = tiling.run(_forward, *inputs)
    return out, (*inputs, out, log_total)


def _attend_backward(tiling: _Tiling, residuals: tuple, d_out: Array) -> tuple:
    return *tiling.run(_backward, d_out, *residuals), None


_attend.defvjp(_attend_and_keep, _attend_backward)
