"""The random bits with which a format rounds a gradient: a hash of a key and of each index.

Indices are those of the whole batch, so an element gets the same bits on whatever device and in
whatever micro-batch it lies. Nothing is drawn in sequence, so there is no state to save.
"""

import contextlib
import contextvars
import dataclasses
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import UInt32

from jaxprec.errors import InputError
from jaxprec.matmul.slabs import take
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.tensor import ONE_DEVICE, TensorGroup

Key = UInt32[Array, "*stack 2"]
"""Two words, since among a long run's steps and layers some would share one."""

_START = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


def mix(x: Array) -> Array:
    """A bijection of uint32 in which every input bit reaches every output bit.

    It takes NumPy's arrays too. Stored checkpoints' checksums use it, so its bits must not change.
    """
    # The shifts and multipliers are those of MurmurHash3's finalizer.
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


@jax.jit
def fold(key: Key | None, *counters: ArrayLike) -> Key:
    """A key that changes with every one of `counters`. With none to begin from, a fixed one."""
    folded = jnp.asarray(_START if key is None else key)
    for counter in counters:
        own = jnp.asarray(counter).astype(jnp.uint32)[..., None]
        rank = max(own.ndim, folded.ndim)
        folded = mix(lax.broadcast_to_rank(folded, rank) + lax.broadcast_to_rank(own, rank)) + 1
    return folded


def key_of(key: Any) -> Key:
    """From one of `jax.random`'s, typed or raw."""
    is_typed = isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if is_typed else key
    if getattr(words, "dtype", None) != jnp.uint32 or words.ndim != 1:
        found = key.dtype.name + str(list(key.shape)) if hasattr(key, "dtype") else repr(key)
        raise InputError(f"key must be one random key, such as jax.random.key(0), not {found}.")
    return fold(None, *words)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dither:
    """For one gradient dy, or with a stack of keys, for that of each expert.

    Attributes:
      rows, columns: Their indices in the whole gradient. None counts from 0, for each expert.
      is_given: Whether `key` holds a step and a layer. If not, the operands stand in for those: the
        matmul folds in the weight's checksum, and the quantizer the gradient's largest magnitudes.
      weight_axes: The mesh axes over which that checksum is a sum.
    """

    key: Key | None = None
    rows: UInt32[Array, " m"] | None = None
    columns: UInt32[Array, " n"] | None = None
    is_given: bool = dataclasses.field(default=False, metadata={"static": True})
    weight_axes: Axes = dataclasses.field(default=(), metadata={"static": True})

    def salted(self, *facts: ArrayLike) -> Self:
        """With those facts of the operands in its key, unless that was given."""
        return self if self.is_given else dataclasses.replace(self, key=fold(self.key, *facts))

    def bits(self, shape: Sequence[int], axis: int) -> UInt32[Array, "m n"]:
        """Uniform, and best at the top. They differ for the copy along each `axis`."""
        of_rows, of_columns = self.keys(shape, axis)
        return element_bits(of_rows[:, None], of_columns[None])

    def keys(self, shape: Sequence[int], axis: int) -> tuple[Array, Array]:
        """One for each row and one for each column, from which a kernel can make `bits`."""
        key, rows, columns = fold(self.key, axis), *map(_padded, (self.rows, self.columns), shape)
        # XLA computes a column's again for each element, so that one is short.
        return mix(mix(rows + key[0]) + key[1]), (columns ^ key[1]) * _START[0]

    def row_indices(self, count: int) -> UInt32[Array, " count"]:
        return _padded(self.rows, count)


def _padded(indices: Array | None, size: int) -> Array:
    """They go on counting, since a rotation fills the rows of padding."""
    if indices is None or not len(indices):
        return jnp.arange(size, dtype=jnp.uint32)
    further = indices[-1] + jnp.arange(1, size - len(indices) + 1, dtype=jnp.uint32)
    return jnp.concatenate([indices[:size], further])


def element_bits(row_key: Array, column_key: Array) -> Array:
    x = row_key ^ column_key
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    return (x ^ x >> 15) * np.uint32(0x846CA68B)


def global_indices(shape: Sequence[int], dims: Sequence[Axes]) -> UInt32[Array, " size"]:
    """Of a device's elements in the flattened whole, given the axes that shard each dimension."""
    if not any(dims):
        return jnp.arange(math.prod(shape), dtype=jnp.uint32)
    flat = jnp.zeros(1, jnp.uint32)
    for size, axes in zip(shape, dims, strict=True):
        own = jnp.arange(size, dtype=jnp.uint32) + _shard_index(axes) * size
        flat = (flat[:, None] * (size * lax.axis_size(axes)) + own[None]).ravel()
    return flat


def _shard_index(axes: Axes) -> Array:
    return lax.axis_index(axes).astype(jnp.uint32) if axes else jnp.uint32(0)


class Rows(NamedTuple):
    """Some consecutive rows of a step's batch. `key` is that of the seed and the step."""

    key: Key
    indices: UInt32[Array, " rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """What a layer's weight carries through a training step, for its matmul to make a `Dither` of.

    Being arrays beside the weight's own, they are stacked, scanned and sent to a stage with it. For
    a weight that is a plain array, the traced step is given them at each use.

    Attributes:
      key: The layer's, and after `at` that of the seed and the step too.
      first_row, row_count: The rows of the batch that this pass has, once `at` has given them.
      sequence_axes: The mesh axes that shard each row's tokens where the layer is.
      columns, widths: The devices that shard the layer's output, and its segments.
    """

    key: Key
    first_row: Any = None
    row_count: int = dataclasses.field(default=1, metadata={"static": True})
    sequence_axes: Axes = dataclasses.field(default=(), metadata={"static": True})
    columns: TensorGroup = dataclasses.field(default=ONE_DEVICE, metadata={"static": True})
    widths: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of_layer(cls, path: str, **sharding: Any) -> Self:
        checksums = [zlib.crc32(text.encode()) for text in (path, path[::-1])]
        return cls(mix(np.array(checksums, np.uint32)), **sharding)  # type: ignore[arg-type]

    def at(self, rows: Rows) -> Self:
        key = mix(self.key + lax.broadcast_to_rank(rows.key, self.key.ndim))
        first = jnp.broadcast_to(rows.indices[0], key.shape[:-1])
        return dataclasses.replace(self, key=key, first_row=first, row_count=len(rows.indices))

    def sliced(self, *starts: int) -> Self:
        """For a part of the weight, such as one layer of a stack."""
        return dataclasses.replace(self, key=fold(self.key, *starts))

    def scanned(self, length: int) -> Self:
        """A stack, for a scan that takes that many layers from the weight."""
        key = fold(self.key[..., None, :], jnp.arange(length))
        first = jnp.broadcast_to(self.first_row[..., None], key.shape[:-1])
        return dataclasses.replace(self, key=key, first_row=first)

    def in_batch(self, places: Array, tokens: int) -> Array:
        """From places among this pass's `tokens` to their indices in the whole batch."""
        each, shards = max(-(-tokens // self.row_count), 1), lax.axis_size(self.sequence_axes)
        if self.sequence_axes:
            places += (places // each * (shards - 1) + _shard_index(self.sequence_axes)) * each
        return places + self.first_row * (each * shards)

    def dense(self, tokens: int) -> Dither:
        """For a gradient with that many rows on this device."""
        rows, columns = self.in_batch(jnp.arange(tokens, dtype=jnp.uint32), tokens), None
        if self.columns.axes:
            whole = jnp.arange(sum(self.widths), dtype=jnp.uint32)
            columns = self.columns.shard_features(whole, self.widths)
        return Dither(self.key, rows, columns, is_given=True)

    def experts(self, count: int, expert_axes: Axes, rows: int) -> Dither:
        """For `count` experts. Where their rows' tokens are not known, each pass counts its own."""
        experts, tokens = global_indices([count], [expert_axes]), _tokens_of(rows)
        place = (self.first_row, _shard_index(self.sequence_axes)) if tokens is None else ()
        return Dither(fold(self.key, *place, experts), tokens, is_given=True)


# A user's module of experts passes on only the rows and their groups' sizes.
_tokens = contextvars.ContextVar[Array | None]("tokens", default=None)


@contextlib.contextmanager
def rows_being(tokens: UInt32[Array, " rows"] | None) -> Iterator[None]:
    """Inside, the experts' rows are these tokens of the whole batch."""
    undo = _tokens.set(tokens)
    try:
        yield
    finally:
        _tokens.reset(undo)


def rows_taken(source: Array, rows: int) -> contextlib.AbstractContextManager[None]:
    """Inside, they are `source`'s choice of the present `rows`."""
    return rows_being(None if (tokens := _tokens_of(rows)) is None else take(tokens, source))


def _tokens_of(rows: int) -> Array | None:
    return tokens if (tokens := _tokens.get()) is not None and len(tokens) == rows else None


def padded_tokens(tokens: Array, places: Array, is_real: Array) -> Array:
    """A rotation fills an expert's rows of padding, which count down from the last index."""
    return jnp.where(is_real, tokens, ~places)
