"""The dense and grouped GEMMs: each is a schedule for the one pipeline."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxprec.errors import InputError
from jaxprec.formats.fp8_block.hopper.layout import BLOCK, Blocks, RowBlocks
from jaxprec.formats.fp8_block.hopper.pipeline import Product, Work
from jaxprec.formats.fp8_block.hopper.tiles import Tiles
from jaxprec.programs.mosaic import Ref

DENSE = Tiles()
GROUPED = Tiles(pair="columns")
"""Two blocks of rows may have different weights, so the SMs of a pair share the rows."""


@functools.partial(jax.jit, static_argnames=("dtype", "tiles", "interpret"))
def gemm(
    a: Blocks,
    w: Float[Array, "n k"],
    w_scale: Float[Array, "n/128 k/128"],
    dtype: DTypeLike,
    *,
    tiles: Tiles = DENSE,
    interpret: bool = False,
) -> Float[Array, "m n"]:
    """a w^T, for a weight in 128x128 blocks: y and dx."""
    product = _dense("jaxprec_fp8_block_gemm", a, w, dtype, tiles, column_scales=False)
    return product(a, w[None], w_scale[None], (), interpret)[0]


@functools.partial(jax.jit, static_argnames=("dtype", "tiles", "interpret"))
def gemm_dw(
    a: Blocks, b: Blocks, dtype: DTypeLike, *, tiles: Tiles = DENSE, interpret: bool = False
) -> Float[Array, "m n"]:
    """a b^T, both in 1x128 blocks: dw."""
    product = _dense("jaxprec_fp8_block_gemm_dw", a, b.data, dtype, tiles, column_scales=True)
    return product(a, b.data[None], b.scale, (), interpret)[0]


@functools.partial(jax.jit, static_argnames=("rows", "dtype", "tiles", "interpret"))
def grouped_gemm(
    a: Blocks,
    w: Float[Array, "groups n k"],
    w_scale: Float[Array, "groups n/128 k/128"],
    blocks: RowBlocks,
    rows: int,
    dtype: DTypeLike,
    *,
    tiles: Tiles = GROUPED,
    interpret: bool = False,
) -> Float[Array, "rows n"]:
    """Each group's blocks of `a` times its own w^T, back at the rows they came from: y and dx."""
    m, n, k = _sizes(a, w)
    if tiles.pair == "rows":
        raise InputError(f"Rows of two groups share no weight. Pair by 'columns' or None: {tiles}.")

    def schedule(tables: RowBlocks, _: Array, block: Array) -> Work:
        group = tables.group[block]
        return Work(
            steps=jnp.where(group < len(w), k // BLOCK, 0),
            out_row=tables.first_row[block],
            matrix=jnp.minimum(group, len(w) - 1),
            row_count=tables.row_count[block],
        )

    product = Product(
        "jaxprec_fp8_block_grouped_gemm",
        schedule,
        (1, rows, n),
        dtype,
        tiles.fitted(m, n),
        2 * rows * n * k,
        ragged=True,
    )
    return product(a, w, w_scale, blocks, interpret)[0]


@functools.partial(jax.jit, static_argnames=("rows", "dtype", "tiles", "interpret"))
def grouped_gemm_dw(
    a: Blocks,
    b: Blocks,
    blocks: RowBlocks,
    rows: int,
    dtype: DTypeLike,
    *,
    tiles: Tiles = DENSE,
    interpret: bool = False,
) -> Float[Array, "groups m n"]:
    """a b^T over each group's own blocks of the `rows` tokens: dw."""
    m, n, _ = _sizes(a, b.data)

    def schedule(edges: Ref, group: Array, block: Array) -> Work:
        first = edges[group]
        return Work(edges[group + 1] - first, block * BLOCK, first_step=first, out_matrix=group)

    product = Product(
        "jaxprec_fp8_block_grouped_gemm_dw",
        schedule,
        (blocks.groups, m, n),
        dtype,
        tiles.fitted(m, n),
        2 * m * n * rows,
        column_scales=True,
    )
    return product(a, b.data[None], b.scale, blocks.edges, interpret)


def _dense(
    name: str, a: Blocks, b: Array, dtype: DTypeLike, tiles: Tiles, *, column_scales: bool
) -> Product:
    m, n, k = _sizes(a, b)

    def schedule(_: Ref, __: Array, block: Array) -> Work:
        return Work(k // BLOCK, block * BLOCK)

    tiles = tiles.fitted(m, n)
    return Product(name, schedule, (1, m, n), dtype, tiles, 2 * m * n * k, column_scales)


def _sizes(a: Blocks, b: Array) -> tuple[int, int, int]:
    (m, k), (n, depth) = a.data.shape, b.shape[-2:]
    if k != depth or any(size % BLOCK for size in (m, n, k)):
        raise InputError(
            f"A GEMM takes [m, k] and [n, k], each size a multiple of {BLOCK}, "
            f"not {list(a.data.shape)} and {list(b.shape)}."
        )
    return m, n, k
