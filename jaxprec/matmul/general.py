"""`lax.dot_general`'s interface over the two-dimensional matmul, under any mesh."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.errors import InputError
from jaxprec.matmul.backend import Backend
from jaxprec.matmul.core import matmul
from jaxprec.matmul.dither import Dither, Draws, Key, global_indices
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.explicit import Dims, dims_of, to_spec, without
from jaxprec.parallel.mesh import count_devices, split_axes
from jaxprec.programs.marked import call_marked, is_marking, marking

_BATCH = "jaxprec_batch"


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: lax.DotDimensionNumbers,
    backend: Backend,
    dtype: DTypeLike,
    out_sharding: Any = None,
    key: Key | None = None,
) -> Array:
    for x, summed, batch in zip((lhs, rhs), *dimension_numbers, strict=True):
        if len(dims := (*summed, *batch)) != len(set(dims) & set(range(x.ndim))):
            raise InputError(
                f"A matmul's dimensions must be distinct, and from 0 to {x.ndim - 1} for an "
                f"operand of shape {x.shape}, not {dims}."
            )
    for kind, (left, right) in zip(("contracting", "batch"), dimension_numbers, strict=True):
        if [lhs.shape[dim] for dim in left] != [rhs.shape[dim] for dim in right]:
            raise InputError(
                f"A matmul's {kind} dimensions must agree, but {tuple(left)} of {lhs.shape} and "
                f"{tuple(right)} of {rhs.shape} do not."
            )
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    lhs = lhs.transpose((*lhs_batch, *_others(lhs, *lhs_batch, *lhs_summed), *lhs_summed))
    rhs = rhs.transpose((*rhs_batch, *rhs_summed, *_others(rhs, *rhs_batch, *rhs_summed)))

    op = Dense(len(lhs_batch), len(lhs_summed), backend, dtype)
    if key is None or not backend.stochastic:
        y = call_marked(op, lhs, rhs)
    else:
        # A marked equation has no place for a key.
        with marking(False):
            y = op(lhs, rhs, Draws(key, first_row=np.uint32(0)))
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class Shards(NamedTuple):
    """The mesh axes that shard each dimension of a `Dense`. `rows` begins with the batch's."""

    rows: Sequence[Axes] = ()
    summed: Sequence[Axes] = ()
    columns: Sequence[Axes] = ()

    @property
    def axes(self) -> Axes:
        return sum((*self.rows, *self.summed, *self.columns), ())

    def dither(
        self, op: "Dense", rows: Sequence[int], columns: Sequence[int], draws: Draws | None
    ) -> Dither | None:
        """For a device whose result has dimensions of those sizes."""
        if not op.takes_key:
            return None
        places, across = global_indices(rows, self.rows), global_indices(columns, self.columns)
        if draws is None:
            return Dither(None, places, across, weight_axes=self._replace(rows=()).axes)
        # Tokens come first, as the step's rows do, and the weight's batch, such as heads, second.
        count, tokens = (
            math.prod(rows[dims]) * lax.axis_size(sum(self.rows[dims], ()))
            for dims in (slice(op.batch), slice(op.batch, None))
        )
        places = draws.in_batch(places % tokens, tokens) * count + places // tokens
        return Dither(draws.key, places, across, is_given=True)


@dataclasses.dataclass(frozen=True)
class Dense:
    """[*batch, *rows, *summed] by [*batch, *summed, *columns], with the result in `dtype`."""

    batch: int
    summed: int
    backend: Backend
    dtype: DTypeLike

    @property
    def takes_key(self) -> bool:
        return self.backend.stochastic

    def __call__(self, lhs: Array, rhs: Array, draws: Draws | None = None) -> Array:
        if splits_by_hand(self.backend):
            return _per_shard(self, lhs, rhs, draws)
        return self.on_device(lhs, rhs, Shards(), draws)

    def on_device(self, lhs: Array, rhs: Array, shards: Shards, draws: Draws | None) -> Array:
        batch, summed, backend = self.batch, self.summed, self.backend
        outer, rows = lhs.shape[:batch], lhs.shape[batch : lhs.ndim - summed]
        inner, columns = rhs.shape[batch : batch + summed], rhs.shape[batch + summed :]
        b, m, k, n = map(math.prod, (outer, rows, inner, columns))
        dither = shards.dither(self, outer + rows, columns, draws)

        def product(x: Array, w: Array, index: Array | None, axes: Axes = shards.axes) -> Array:
            own = dither and dataclasses.replace(dither, rows=index)
            return matmul(x, w, backend, self.dtype, axes, own)

        stack = (b,) if batch else ()
        indices = None if dither is None or dither.rows is None else dither.rows.reshape(*stack, m)
        operands = lhs.reshape(*stack, m, k), rhs.reshape(*stack, k, n), indices
        if not batch:
            y = product(*operands)
        elif backend.custom_calls:
            y = lax.map(lambda each: product(*each), operands)
        else:
            together = functools.partial(product, axes=(*shards.axes, _BATCH))
            y = jax.vmap(together, axis_name=_BATCH)(*operands)
        return y.reshape(outer + rows + columns)


def splits_by_hand(backend: Backend) -> bool:
    """Whether we split this matmul over the current mesh, in place of the partitioner."""
    mesh = jax.sharding.get_abstract_mesh()
    is_ours = backend.custom_calls or is_marking()
    return bool(mesh.explicit_axes or (is_ours and split_axes(mesh, mesh.auto_axes)))


def _others(x: Array, *taken: int) -> Sequence[int]:
    return [dim for dim in range(x.ndim) if dim not in taken]


def _per_shard(op: Dense, lhs: Array, rhs: Array, draws: Draws | None) -> Array:
    """`op` on each device. Rows stay where they are, and the weight is gathered to them."""
    batch, summed, backend, dtype = op.batch, op.summed, op.backend, op.dtype
    mesh = jax.sharding.get_abstract_mesh()
    lhs_dims, rhs_dims = dims_of(lhs), dims_of(rhs)
    rows, inner = lhs_dims[: lhs.ndim - summed], lhs_dims[lhs.ndim - summed :]
    if inner != rhs_dims[batch : batch + summed]:
        inner = [()] * summed
    columns = without(rhs_dims[batch + summed :], rows + inner)
    # Operands go in wide, so that the sums that autodiff makes across devices are FP32.
    lhs, rhs = (x.astype(wide_dtype(x.dtype)) for x in (lhs, rhs))
    manual = set(mesh.explicit_axes)
    if manual:
        lhs = jax.sharding.reshard(lhs, to_spec(rows + inner))
        rhs = jax.sharding.reshard(rhs, to_spec(rows[:batch] + inner + columns))
    if backend.custom_calls:
        manual |= set(mesh.auto_axes)
        rows = _spread(rows, lhs.shape, mesh.auto_axes)
    partial = tuple(axis for axes in inner for axis in axes)
    shards = Shards(rows, inner, columns)

    def product(lhs: Array, rhs: Array, draws: Draws | None) -> Array:
        if not partial:
            return op.on_device(lhs, rhs, shards, draws)
        y = dataclasses.replace(op, dtype=wide_dtype(dtype)).on_device(lhs, rhs, shards, draws)
        return lax.psum(y, partial).astype(dtype)

    return jax.shard_map(
        product,
        in_specs=(to_spec(rows + inner), to_spec(rows[:batch] + inner + columns), to_spec([])),
        out_specs=to_spec(rows + columns),
        axis_names=manual,
        check_vma=not backend.custom_calls,
    )(lhs, rhs, draws)


def _spread(rows: Dims, shape: Sequence[int], auto_axes: Sequence[str]) -> Dims:
    """Give each Auto axis the first row dimension it divides; types do not show their layout."""
    mesh, rows = jax.sharding.get_abstract_mesh(), list(rows)
    for axis in auto_axes:
        for dim, axes in enumerate(rows):
            if shape[dim] % count_devices(mesh, (*axes, axis)) == 0:
                rows[dim] = (*axes, axis)
                break
    return rows
