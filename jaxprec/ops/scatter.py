"""Scatters and lookups that add in FP32 and in stages, forward and backward.

A running BF16 sum of ones stops at 256, so each function here widens, adds, and narrows once. A
running FP32 sum drifts too, by 9% over ten million tenths. So a crowded segment's rows are spread
over several partial sums, which are then the rows of the next stage.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.errors import InputError
from jaxprec.ops.indices import as_indices
from jaxprec.parallel.collectives import vary_together
from jaxprec.parallel.explicit import dims_of, with_output, without
from jaxprec.programs.marked import call_marked

_LONGEST_RUN = 512  # Addends of one running sum. Equal ones drift the most, by under 1e-5.
_ROWS_PER_PARTIAL = 128
_PIECE = 2**12  # Elements that fit a CPU's first cache once they are widened.


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """As `jax.ops.segment_sum`, adding in FP32 or wider. The result has `data`'s dtype.

    It is as accurate for a segment of any size, so `bucket_size` has nothing to choose. As in JAX,
    a row whose id names no segment is padding, and is left out.

    Example:
      >>> segment_sum(jnp.ones(4096, jnp.bfloat16), jnp.zeros(4096, int), 1).tolist()
      [4096.0]
    """
    del indices_are_sorted, unique_indices, bucket_size
    data, ids = jnp.asarray(data), as_indices("segment_ids", segment_ids)
    if ids.shape != data.shape[: ids.ndim]:
        raise InputError(
            f"segment_ids must match the leading dimensions of data, {data.shape}, "
            f"but has shape {ids.shape}."
        )
    if data.dtype == jnp.bool:
        raise InputError("segment_sum adds numbers, not bool. To count, cast the data to int32.")
    segments = _count_segments(segment_ids, num_segments)
    if lax.GatherScatterMode.from_any(mode) == lax.GatherScatterMode.CLIP:
        ids = ids.clip(0, segments - 1)

    def add(data: Array, ids: Array) -> Array:
        return _sum_in_stages(
            data.reshape(ids.size, *data.shape[ids.ndim :]), ids.ravel(), segments
        )

    total = with_output(add, [(), *dims_of(data)[ids.ndim :]], data, ids).astype(data.dtype)
    return total if out_sharding is None else jax.sharding.reshard(total, out_sharding)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    bucket_size: int | None = None,
) -> Array:
    """The mean of each segment, added as in `segment_sum`. An empty segment gives zero."""
    del indices_are_sorted, bucket_size
    data, ids = jnp.asarray(data), as_indices("segment_ids", segment_ids)
    dtype = data.dtype if jnp.issubdtype(data.dtype, jnp.inexact) else jnp.dtype(jnp.float32)
    total = segment_sum(data.astype(wide_dtype(dtype)), segment_ids, num_segments)
    count = segment_sum(jnp.ones_like(ids), ids, len(total))
    count = jnp.expand_dims(jnp.maximum(count, 1), range(1, total.ndim))
    return (total / count.astype(total.dtype)).astype(dtype)


def gather(
    table: ArrayLike, indices: ArrayLike, *, dtype: DTypeLike | None = None, mode: Any = None
) -> Array:
    """`table[indices]`, in `dtype` or the table's own, with a gradient added as in `segment_sum`.

    `mode` is that of `jnp.take`: by default a negative index counts from the end, and one past
    either end gives NaN.
    """
    table, indices = jnp.asarray(table), as_indices("indices", indices)
    if not table.ndim or (indices.size and not len(table)):
        raise InputError(f"gather needs a table with rows, but its shape is {table.shape}.")
    return call_marked(Lookup(table.dtype if dtype is None else dtype, mode), indices, table)


@dataclasses.dataclass(frozen=True)
class Lookup:
    dtype: DTypeLike
    mode: Any
    batch = 0
    takes_key = False

    def __call__(self, indices: Array, table: Array) -> Array:
        out = dims_of(indices) + without(dims_of(table)[1:], dims_of(indices))
        # Autodiff turns the lookup into a scatter in the dtype that the lookup has.
        operands = vary_together(table.astype(wide_dtype(table.dtype)), indices)
        rows = with_output(functools.partial(_look_up, self.mode), out, *operands)
        return rows.astype(self.dtype)


def _count_segments(ids: ArrayLike, asked: int | None) -> int:
    if isinstance(ids if asked is None else asked, jax.core.Tracer):
        raise InputError("Under jit, num_segments must be given, as a static integer.")
    if asked is not None and not (asked >= 0 and asked == int(asked)):
        raise InputError(f"num_segments must be a whole number, 0 or more, not {asked}.")
    return int(np.asarray(ids, np.int64).max(initial=-1) + 1 if asked is None else asked)


def _deal(ids: Array, segments: int) -> tuple[Array, Array]:
    """Each row's slot, and the segment of each partial sum. An index past the end names none.

    The slots are the segments, and then the partial sums. Only crowded segments have any of those.
    """
    partials = len(ids) // _ROWS_PER_PARTIAL
    ids = jnp.where((ids >= 0) & (ids < segments), ids, segments + partials)
    counts = jax.ops.segment_sum(jnp.ones_like(ids), ids, segments)
    sizes = jnp.where(counts > _LONGEST_RUN, counts // _ROWS_PER_PARTIAL, 0)
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    # The added entry is for the ids that name no segment. The barriers keep each lookup in a loop
    # of its own, since XLA:CPU does not vectorize what it fuses with one.
    tables = lax.optimization_barrier([jnp.pad(x, (0, 1)) for x in (sizes, ends)])
    size, end = lax.optimization_barrier(
        [x.at[ids].get(mode="clip", wrap_negative_indices=False) for x in tables]
    )
    # By a hash of the row's number, so that no pattern among the ids fills one partial sum.
    noise = lax.iota(jnp.uint32, len(ids)) * jnp.uint32(0x9E3779B1)
    noise = (noise ^ noise >> 15) * jnp.uint32(0x85EBCA6B)
    pick = (noise >> 8).astype(jnp.float32) * 2.0**-24 * size.astype(jnp.float32)
    slots = jnp.where(size > 0, segments + end - 1 - pick.astype(jnp.int32), ids)
    owners = jnp.cumsum(jax.ops.segment_sum(jnp.ones_like(ends), ends, partials), dtype=jnp.int32)
    return slots, owners


@jax.jit(static_argnums=2)
def _sum_in_stages(data: Array, ids: Array, segments: int) -> Array:
    if not segments:
        return data[:0]
    if len(ids) <= _LONGEST_RUN or jnp.issubdtype(data.dtype, jnp.integer):
        return _running_sums(segments, data, ids)

    def staged(data: Array, ids: Array) -> Array:
        slots, owners = _deal(ids, segments)
        sums = _running_sums(segments + len(owners), data, slots)
        return sums[:segments] + _sum_in_stages(sums[segments:], owners, segments)

    direct = functools.partial(_running_sums, segments)
    return _staged_if_crowded(staged, direct, data, ids, segments, data)


def _staged_if_crowded(
    staged: Callable, direct: Callable, x: Array, ids: Array, segments: int, rows: Array
) -> Array:
    """`staged(x, ids)`, which equals `direct(x, ids)` unless a segment has too many `rows`."""
    if len(ids) > segments * _LONGEST_RUN or not _is_large_on_cpu(rows):
        return staged(x, ids)
    # A branch costs a CPU nothing, and most large sums have no crowded segment.
    is_crowded = jax.ops.segment_sum(jnp.ones_like(ids), ids, segments).max() > _LONGEST_RUN
    return lax.cond(is_crowded, staged, direct, x, ids)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _look_up(mode: Any, table: Array, indices: Array) -> Array:
    return jnp.take(table, indices, axis=0, mode=mode)


@_look_up.defjvp
def _look_up_jvp(mode: Any, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (table, indices), rows = primals, _look_up(mode, *primals)
    ids = jnp.take(lax.iota(jnp.int32, len(table)), indices.ravel(), mode=mode, fill_value=-1)
    tangent = _staged_if_crowded(_take_in_stages, _take, tangents[0], ids, len(table), rows)
    return rows, tangent.reshape(rows.shape)


@jax.jit(static_argnames="is_sorted")
def _take_in_stages(table: Array, ids: Array, is_sorted: bool = False) -> Array:
    """`table[ids]`, by way of `_deal`'s slots, so that its transpose is a sum in stages."""
    if len(ids) <= _LONGEST_RUN:
        return _take(table, ids, is_sorted)
    slots, owners = _deal(ids, len(table))
    # Told that these are sorted, XLA adds the two gradients in place. Otherwise it joins their
    # rows for one scatter, which copies them all.
    partials = _take_in_stages(table, owners, is_sorted=True)
    if len(table) <= len(ids):
        return _take(jnp.concatenate([table, partials]), slots)
    # The gradient of that concatenation would be a second array as large as the table.
    return _take(table, slots) + _take(partials, slots - len(table))


def _take(table: Array, ids: Array, is_sorted: bool = False) -> Array:
    return table.at[ids].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, indices_are_sorted=is_sorted
    )


def _running_sums(segments: int, data: Array, ids: Array) -> Array:
    gains_from_pieces = is_narrow(data.dtype) and _is_large_on_cpu(data)
    return (_in_pieces_on_cpu if gains_from_pieces else _at_once)(segments, data, ids)


def _at_once(segments: int, data: Array, ids: Array) -> Array:
    return jax.ops.segment_sum(data.astype(wide_dtype(data.dtype)), ids, segments)


def _is_large_on_cpu(data: Array) -> bool:
    is_large = data.size > 128 * _PIECE
    return is_large and jax.default_backend() == "cpu" and jax.typeof(data).sharding.mesh.empty


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_pieces_on_cpu(segments: int, data: Array, ids: Array) -> Array:
    """`_at_once`, for which XLA:CPU would copy all the data in FP32, and take 1.5 times as long."""
    add = functools.partial(_at_once, segments)

    def in_pieces(data: Array, ids: Array) -> Array:
        rows = max(_PIECE * len(data) // data.size, 1)
        count, first = divmod(len(data), rows)

        def add_piece(index: Array, total: Array) -> Array:
            piece, at = (
                lax.dynamic_slice_in_dim(x, first + index * rows, rows) for x in (data, ids)
            )
            wide = piece.astype(total.dtype)
            return total.at[at].add(wide, mode="drop", wrap_negative_indices=False)

        return lax.fori_loop(0, count, add_piece, add(data[:first], ids[:first]))

    return lax.platform_dependent(data, ids, cpu=in_pieces, default=add)


@_in_pieces_on_cpu.defjvp
def _pieces_jvp(segments: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _in_pieces_on_cpu(segments, *primals), _at_once(segments, tangents[0], primals[1])
