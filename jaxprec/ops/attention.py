"""Grouped-query attention over packed documents, in memory linear in the sequence.

Scores are made one tile at a time, with a running FP32 softmax, and made again in the backward
pass. Tiles that lie wholly in the future or in other documents are never visited.

Axis letters: B batch, G key-value heads, R query heads to each, T tokens, Q and K the query and
key tokens of a tile, D and E the widths of keys and values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.errors import InputError
from jaxprec.matmul import dot_precision
from jaxprec.ops.packing import document_starts
from jaxprec.parallel.explicit import dims_of, with_output
from jaxprec.policy import wide_dtype

# Finite, so that a row whose first tile is all masked does not compute inf - inf.
_MASKED = -1e30


@dataclasses.dataclass(frozen=True)
class _Tiling:
    size: int
    count: int
    causal: bool
    scale: float

    def cut(self, x: Array, tile: Any, axis: int) -> Array:
        return lax.dynamic_slice_in_dim(x, tile * self.size, self.size, axis)

    def add(self, total: Array, part: Array, tile: Any, axis: int) -> Array:
        part = self.cut(total, tile, axis) + part
        return lax.dynamic_update_slice_in_dim(total, part, tile * self.size, axis)

    def scores(self, q_BGRQD: Array, k_BGKD: Array, starts: Array, i: Any, j: Any) -> Array:
        visible = self.cut(starts, i, 1)[:, :, None] == self.cut(starts, j, 1)[:, None, :]
        if self.causal:
            index = jnp.arange(self.size, dtype=jnp.int32)
            visible &= i * self.size + index[None, :, None] >= j * self.size + index[None, None, :]
        scores = _einsum("bgrqd,bgkd->bgrqk", q_BGRQD, k_BGKD) * self.scale
        return jnp.where(visible[:, None, None], scores, _MASKED)

    def over_keys(self, visit: Callable, carry: Any, starts: Array, i: Any) -> Any:
        """Fold `visit(j, carry)` over the key tiles that query tile `i` can see."""
        if self.count == 1:
            return visit(0, carry)
        own = self.cut(starts, i, 1)
        last = i
        if not self.causal:
            last = ((starts <= own[:, -1:]).sum(1, dtype=jnp.int32).max() - 1) // self.size
        return lax.fori_loop(own.min() // self.size, last + 1, visit, carry)

    def over_queries(self, visit: Callable, carry: Any) -> Any:
        if self.count == 1:
            return visit(0, carry)
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.count), visit, carry)


def attention(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G E"],
    segment_ids: Int[Array, "B T"] | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    tile: int = 512,
) -> Float[Array, "B T heads E"]:
    """Each token attends within its own document. Query heads share keys in runs: a, a, b, b."""
    if q.ndim != 4 or k.ndim != 4 or q.shape[2] % k.shape[2] or q.shape[:2] != k.shape[:2]:
        raise InputError(
            "Attention takes [batch, tokens, heads, width] arrays, with the key heads dividing "
            f"the query heads, but q is {q.shape} and k is {k.shape}."
        )
    batch, length, heads, width = q.shape
    count = -(-length // tile)
    tiling = _Tiling(-(-length // count), count, causal, width**-0.5 if scale is None else scale)
    spare = tiling.size * count - length

    def run(q: Array, k: Array, v: Array, segment_ids: Array | None) -> Array:
        if segment_ids is None:
            starts = jnp.zeros((batch, length), jnp.int32)
        else:
            starts = document_starts(segment_ids)
        starts = jnp.pad(starts, ((0, 0), (0, spare)), constant_values=length)
        q, k, v = (jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, spare), (0, 0))) for x in (q, k, v))
        out = _attend(tiling, q.reshape(batch, k.shape[1], -1, *q.shape[2:]), k, v, starts)
        return out.reshape(batch, heads, *out.shape[3:]).swapaxes(1, 2)[:, :length]

    return with_output(run, dims_of(q), q, k, v, segment_ids)


def _einsum(spec: str, a: Array, b: Array) -> Array:
    """Operands in `b`'s dtype, and the result wide."""
    wide, precision = wide_dtype(b.dtype), dot_precision(b.dtype)
    return jnp.einsum(spec, a.astype(b.dtype), b, precision=precision, preferred_element_type=wide)


def _forward(tiling: _Tiling, q: Array, k: Array, v: Array, starts: Array) -> tuple[Array, tuple]:
    wide = wide_dtype(q.dtype)

    def query_tile(i: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
        q_BGRQD = tiling.cut(q, i, 3)

        def key_tile(j: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = carry
            scores = tiling.scores(q_BGRQD, tiling.cut(k, j, 2), starts, i, j)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            weighted = decay * weighted + _einsum("bgrqk,bgke->bgrqe", weights, tiling.cut(v, j, 2))
            return new_peak, total, weighted

        zero = jnp.zeros_like(q_BGRQD[..., :1], wide)
        empty = zero + _MASKED, zero, jnp.repeat(zero, v.shape[-1], -1)
        peak, total, weighted = tiling.over_keys(key_tile, empty, starts, i)
        parts = (weighted / total).astype(q.dtype), peak + jnp.log(total)
        out, log_total = (tiling.add(*pair, i, 3) for pair in zip(results, parts, strict=True))
        return out, log_total

    zero = jnp.zeros_like(q[..., :1])
    empty = jnp.repeat(zero, v.shape[-1], -1), zero.astype(wide)
    out, log_total = tiling.over_queries(query_tile, empty)
    return out, (q, k, v, starts, out, log_total)


def _backward(tiling: _Tiling, residuals: tuple, d_out: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, starts, out, log_total = residuals
    wide = wide_dtype(q.dtype)
    mean_d_weight = (d_out.astype(wide) * out.astype(wide)).sum(-1, keepdims=True)

    def query_tile(i: Any, gradients: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        q_BGRQD, d_out_BGRQE, log_total_i, mean_i = (
            tiling.cut(x, i, 3) for x in (q, d_out, log_total, mean_d_weight)
        )

        def key_tile(j: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq_BGRQD, dk, dv = carry
            k_BGKD, v_BGKE = tiling.cut(k, j, 2), tiling.cut(v, j, 2)
            weights = jnp.exp(tiling.scores(q_BGRQD, k_BGKD, starts, i, j) - log_total_i)
            d_weights = _einsum("bgrqe,bgke->bgrqk", d_out_BGRQE, v_BGKE)
            d_scores = weights * (d_weights - mean_i) * tiling.scale
            return (
                dq_BGRQD + _einsum("bgrqk,bgkd->bgrqd", d_scores, k_BGKD),
                tiling.add(dk, _einsum("bgrqk,bgrqd->bgkd", d_scores, q_BGRQD), j, 2),
                tiling.add(dv, _einsum("bgrqk,bgrqe->bgke", weights, d_out_BGRQE), j, 2),
            )

        dq, dk, dv = gradients
        dq_i, dk, dv = tiling.over_keys(key_tile, (jnp.zeros_like(q_BGRQD, wide), dk, dv), starts, i)
        return tiling.add(dq, dq_i.astype(q.dtype), i, 3), dk, dv

    empty = jnp.zeros_like(q), jnp.zeros_like(k, wide), jnp.zeros_like(v, wide)
    dq, dk, dv = tiling.over_queries(query_tile, empty)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: _Tiling, q: Array, k: Array, v: Array, starts: Array) -> Array:
    return _forward(tiling, q, k, v, starts)[0]


_attend.defvjp(_forward, _backward)
