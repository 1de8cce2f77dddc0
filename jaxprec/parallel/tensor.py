"""Tensor parallelism with sequence parallelism. Outside a step that has it, these do nothing.

Between blocks, each device of the `tensor` axis holds one stretch of every sequence. Inside a block
it holds whole sequences and a share of the heads or inner features. A block's first kernel is cut
by columns and gathers the tokens; its last is cut by rows and sums them back to their owners.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprec.parallel.collectives import Axes, all_gather, all_to_all, reduce_scatter

# Part of jit's cache key, so that a change traces again.
_axes = jax.make_user_context(())


@dataclasses.dataclass(frozen=True)
class TensorSplit:
    """How a kernel is shared out.

    Attributes:
      dim: -1 for columns, -2 for rows.
      widths: The parts of that dimension, such as queries, keys and values. Each is shared out.
      units: What cannot be cut through, such as heads: a name and a count for each kind.
    """

    dim: int
    widths: tuple[int, ...]
    units: tuple[tuple[str, int], ...]

    def regroup(self, shard: Array, axes: Axes) -> Array:
        """From a kernel that `axes` cut along its other dimension, to this device's share."""
        parts = _by_owner(shard, self.widths, self.dim, lax.axis_size(axes))
        return all_to_all(parts, axes, self.dim, -3 - self.dim)

    def undo_regroup(self, share: Array, axes: Axes) -> Array:
        devices, dim = lax.axis_size(axes), self.dim % share.ndim
        parts = all_to_all(share, axes, -3 - self.dim, self.dim)
        grid = parts.reshape(*parts.shape[:dim], devices, -1, *parts.shape[dim + 1 :])
        pieces = _split(grid, [width // devices for width in self.widths], dim + 1)
        return jnp.concatenate([lax.collapse(piece, dim, dim + 2) for piece in pieces], dim)


@contextlib.contextmanager
def split_sequences(axes: Axes) -> Iterator[None]:
    """For the code traced inside, `axes` cut the second dimension of a batch."""
    with _axes(axes):
        yield


def tensor_size() -> int:
    return lax.axis_size(_axes.value) if _axes.value else 1


def whole_sequence(x: Array) -> Array:
    return all_gather(x, _axes.value, 1) if _axes.value else x


def own_tokens(x: Array) -> Array:
    return own_share(x, [x.shape[1]], 1)


def own_share(x: Array, widths: Sequence[int], dim: int = -1) -> Array:
    """This device's share of each part of `dim`."""
    if not _axes.value:
        return x
    size = x.shape[dim] // tensor_size()
    parts = _by_owner(x, widths, dim, tensor_size())
    return lax.dynamic_slice_in_dim(parts, lax.axis_index(_axes.value) * size, size, dim % x.ndim)


def sum_over_sequence(x: Array) -> Array:
    """Of counts that each device took over its own tokens."""
    return lax.psum(x, _axes.value) if _axes.value else x


def sum_to_owners(partial: Array) -> Array:
    """The sum of the devices' partial products, added in FP32, for this device's tokens."""
    return _sum_to_owners(_axes.value, partial) if _axes.value else partial


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_to_owners(axes: Axes, partial: Array) -> Array:
    return reduce_scatter(partial, axes, 1).astype(partial.dtype)


_sum_to_owners.defvjp(
    lambda axes, partial: (_sum_to_owners(axes, partial), None),
    lambda axes, _, gradient: (all_gather(gradient, axes, 1),),
)


def _split(x: Array, widths: Sequence[int], dim: int) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(widths))[:-1], dim)


def _by_owner(x: Array, widths: Sequence[int], dim: int, devices: int) -> Array:
    """Reorder `dim` so that each device's shares of all the parts lie together."""
    dim %= x.ndim
    shape = (*x.shape[:dim], devices, -1, *x.shape[dim + 1 :])
    grids = [part.reshape(shape) for part in _split(x, widths, dim)]
    return jnp.concatenate(grids, dim + 1).reshape(x.shape)
