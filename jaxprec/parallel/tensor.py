"""Tensor parallelism with sequence parallelism, as in Megatron.

Between blocks, each device holds one shard of every sequence. Inside a block it holds whole
sequences and a shard of the heads or inner features. A block's first kernel is column-parallel, and
all-gathers the tokens; its last is row-parallel, and reduce-scatters them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprec.parallel.collectives import Axes, all_gather, all_to_all, reduce_scatter


@dataclasses.dataclass(frozen=True)
class TensorGroup:
    """The devices that hold the shards of one sequence.

    A layer that needs them has the class attribute `tp_group = TensorGroup()`, which is one device,
    so that every method does nothing. A step's copy of the layer gets the mesh's group instead.
    Sequences run along an array's second dimension.
    """

    axes: Axes = ()

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def gather_sequence(self, x: Array) -> Array:
        """Whole sequences, from this device's shard of them."""
        return all_gather(x, self.axes, 1) if self.axes else x

    def shard_sequence(self, x: Array) -> Array:
        """This device's shard of whole sequences."""
        return self.shard_features(x, [x.shape[1]], 1)

    def shard_features(self, x: Array, widths: Sequence[int], dim: int = -1) -> Array:
        """This device's shard of each segment of `dim`, as a `ColumnParallel` kernel has them."""
        if not self.axes:
            return x
        size, ordered = x.shape[dim] // self.size, self._by_device(x, widths, dim)
        start = lax.axis_index(self.axes) * size
        return lax.dynamic_slice_in_dim(ordered, start, size, dim % x.ndim)

    def sum(self, x: Array) -> Array:
        """Of what each device counted over its own tokens."""
        return lax.psum(x, self.axes) if self.axes else x

    def reduce_scatter_sequence(self, partial: Array) -> Array:
        """This device's sequence shard of the sum of partial products, which is taken in FP32."""
        return _reduce_scatter(self.axes, partial) if self.axes else partial

    def reshard(self, kernel: Array, widths: Sequence[int], dim: int) -> Array:
        """From a kernel sharded along its other dimension, to one as `shard_features` gives."""
        return all_to_all(self._by_device(kernel, widths, dim), self.axes, dim, -3 - dim)

    def undo_reshard(self, kernel: Array, widths: Sequence[int], dim: int) -> Array:
        x, dim = all_to_all(kernel, self.axes, -3 - dim, dim), dim % kernel.ndim
        grid = x.reshape(*x.shape[:dim], self.size, -1, *x.shape[dim + 1 :])
        segments = _split(grid, [width // self.size for width in widths], dim + 1)
        return jnp.concatenate([lax.collapse(x, dim, dim + 2) for x in segments], dim)

    def _by_device(self, x: Array, widths: Sequence[int], dim: int) -> Array:
        """Reorder `dim` so that each device's shards of all the segments lie together."""
        dim %= x.ndim
        shape = (*x.shape[:dim], self.size, -1, *x.shape[dim + 1 :])
        grids = [segment.reshape(shape) for segment in _split(x, widths, dim)]
        return jnp.concatenate(grids, dim + 1).reshape(x.shape)


ONE_DEVICE = TensorGroup()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reduce_scatter(axes: Axes, partial: Array) -> Array:
    return reduce_scatter(partial, axes, 1).astype(partial.dtype)


_reduce_scatter.defvjp(
    lambda axes, partial: (_reduce_scatter(axes, partial), None),
    lambda axes, _, gradient: (all_gather(gradient, axes, 1),),
)


def _split(x: Array, widths: Sequence[int], dim: int) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(widths))[:-1], dim)
