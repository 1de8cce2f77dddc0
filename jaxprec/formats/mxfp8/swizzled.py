"""MXFP8 with its scales in the order that cuBLAS reads them.

Each 128x128 tile of elements has 512 scales, stored together. With `free` the index along the
dimension that is not contracted, and `block` the index of a block along the other, a scale's place
in its tile is (free % 32, free // 32, block). Tiles follow each other along the contracted
dimension first. Each group of rows is laid out as a matrix of its own.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.formats.mxfp8.definition import BLOCK, Quantized

TILE = 128
BLOCKS = TILE // BLOCK
"""Along one side of a tile."""

# From (tile row, 4, 32, tile column, 4) and from (tile row, 4, tile column, 4, 32).
_ORDER = {-1: (0, 3, 2, 1, 4), -2: (2, 0, 4, 3, 1)}


class TileRows(NamedTuple):
    """For each 128 rows of a matrix whose rows are in groups.

    Attributes:
      real: How many of them count. -1 past the last group.
      first, stride: Tile j's scales along the columns are the (first + j stride)th 512.
    """

    real: Array
    first: Array
    stride: Array

    def places(self, across: int) -> Array:
        """Of every tile's scales along the columns, by tile column and then by tile row."""
        column = jnp.arange(across, dtype=jnp.int32)[:, None]
        return (self.first[None] + column * self.stride[None]).ravel()

    def is_real(self) -> Array:
        """For each row."""
        return (jnp.arange(TILE, dtype=jnp.int32)[None] < self.real[:, None]).ravel()


def tile_rows(shape: tuple[int, int], ends: Array, counts: Array | None = None) -> TileRows:
    """Groups end at `ends`, which are multiples of 128, and their first `counts` rows are real."""
    down, across = (size // TILE for size in shape)
    # Whatever `ends` holds, every place is inside the matrix.
    edges = jnp.clip(ends.astype(jnp.int32) // TILE, 0, down)[None]
    tile = jnp.arange(down, dtype=jnp.int32)
    is_before = edges <= tile[:, None]
    start = jnp.where(is_before, edges, 0).max(1)
    end = jnp.where(is_before, down, edges).min(1)
    group = is_before.sum(1, dtype=jnp.int32)
    real = jnp.full_like(tile, TILE)
    if counts is not None:
        own = counts.astype(jnp.int32).at[group].get(mode="clip")
        real = jnp.clip(own - (tile - start) * TILE, 0, TILE)
    return TileRows(
        jnp.where(group < len(ends), real, -1), start * across + tile - start, end - start
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Swizzled:
    """As `Quantized`, for a matrix of whole tiles, but `scale` is flat."""

    data: Array
    scale: Array
    axis: int = dataclasses.field(metadata={"static": True})

    def plain(self, ends: Array | None = None) -> Quantized:
        """`ends` are those of the groups that it was made with."""
        (rows, columns), order, scale = self.data.shape, _ORDER[self.axis], self.scale
        if ends is not None and self.axis == -2:
            places = tile_rows((rows, columns), ends).places(columns // TILE)
            scale = scale.reshape(len(places), -1)[places]
        split = _split(self.data.shape, self.axis)
        scale = scale.reshape([split[dim] for dim in order])
        scale = scale.transpose([order.index(dim) for dim in range(len(order))])
        shape = (rows, columns // BLOCK) if self.axis == -1 else (rows // BLOCK, columns)
        return Quantized(self.data, scale.reshape(shape), self.axis)

    def dequantize(self, dtype: DTypeLike = jnp.float32, ends: Array | None = None) -> Array:
        return self.plain(ends).dequantize(dtype)


def swizzle(operand: Quantized, tiles: TileRows | None = None) -> Swizzled:
    data, axis = operand.data, operand.axis
    scale = operand.scale.reshape(_split(data.shape, axis)).transpose(_ORDER[axis])
    if tiles is not None and axis == -2:
        places = tiles.places(data.shape[1] // TILE)
        scale = scale.reshape(len(places), -1)[jnp.argsort(places)]
    return Swizzled(data, scale.ravel(), axis)


def _split(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    down, across = (size // TILE for size in shape)
    if axis == -1:
        return down, BLOCKS, BLOCK, across, BLOCKS
    return down, BLOCKS, across, BLOCKS, BLOCK
