"""The Mosaic GPU kernel behind `quantize_map`.

A thread block takes 128 rows and 64 columns, as (4, 32, 2, 32) so that a block along either axis is
one dimension. Each warp has 32 of the rows, so no maximum crosses warps. Elements go straight from
global memory to registers and back, 16 bytes a thread. Only the scales pass through shared memory,
to change their order.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxprec.formats.elements import bits_of, widened
from jaxprec.formats.mxfp8.definition import BLOCK
from jaxprec.formats.mxfp8.fused import NAME, SEGMENT_MULTIPLE, Job
from jaxprec.formats.mxfp8.swizzled import BLOCKS, TILE, Swizzled, TileRows
from jaxprec.formats.power_of_two import NAN_EXPONENT
from jaxprec.programs.mosaic import Ref, launch

_WIDE = SEGMENT_MULTIPLE // BLOCK
_SHAPE = BLOCKS, BLOCK, _WIDE, BLOCK
# A warp's lanes are 4 rows by 8 vectors of 8 elements: four whole lines of 128 bytes.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((BLOCKS, 4, _WIDE, BLOCK), (8,))),
    warp_dims=(-5,),
    lane_dims=(-4, -3, -2),
    vector_dim=-1,
)
_ROW_LAYOUT = _LAYOUT.reduce((2, 3))
_ALONG_ROWS, _ALONG_COLUMNS = 3, 1


def run(
    job: Job,
    wanted: Sequence[bool],
    inputs: Sequence[Array],
    row_values: Sequence[Array],
    tiles: TileRows | None,
    *,
    interpret: bool,
) -> tuple[Swizzled | None, Swizzled | None, Array | None]:
    """Both layouts, and each 64 columns' share of the sums."""
    rows, columns = len(inputs[0]), sum(job.widths)
    down, across = rows // BLOCK, _across(job)
    layout = [
        jax.ShapeDtypeStruct((down, BLOCK, columns // BLOCK, BLOCK), jnp.float8_e4m3fn),
        jax.ShapeDtypeStruct((rows * columns // TILE**2, BLOCK, BLOCKS, BLOCKS), jnp.uint8),
    ]
    shapes = [layout, layout, jax.ShapeDtypeStruct((across, down, BLOCK), jnp.float32)]
    outputs, tree = jax.tree.flatten(
        [own if asked else None for own, asked in zip(shapes, wanted, strict=True)]
    )

    def body(operands: Any, outputs: Sequence[Ref], **scratch: Ref) -> None:
        _kernel(job, *operands, *jax.tree.unflatten(tree, outputs), **scratch)

    results = launch(
        body,
        (
            [x.reshape(down, BLOCK, -1, BLOCK) for x in inputs],
            [v.reshape(down, BLOCK) for v in row_values],
            tiles,
        ),
        outputs,
        name=NAME,
        flops=0,
        interpret=interpret,
        # One axis, since the others of a CUDA grid end at 65,535.
        grid=(rows // TILE * across,),
        grid_names=("tile",),
        scratch_types={
            "row_scratch": plgpu.SMEM((BLOCKS, BLOCK, _WIDE), jnp.uint8),
            "column_scratch": plgpu.SMEM((BLOCKS, _WIDE, BLOCK), jnp.uint8),
        },
    )

    def swizzled(own: Sequence[Array] | None, axis: int) -> Swizzled | None:
        if own is None:
            return None
        scale = lax.bitcast_convert_type(own[1].ravel(), jnp.float8_e8m0fnu)
        return Swizzled(own[0].reshape(rows, columns), scale, axis)

    by_rows, by_columns, sums = jax.tree.unflatten(tree, results)
    sums = None if sums is None else sums.reshape(across, rows)
    return swizzled(by_rows, -1), swizzled(by_columns, -2), sums


def _across(job: Job) -> int:
    """Thread blocks in a row. With a function, each makes its part of every segment."""
    return (sum(job.widths) if job.fn is None else job.widths[0]) // SEGMENT_MULTIPLE


def _kernel(
    job: Job,
    inputs: Sequence[Ref],
    row_values: Sequence[Ref],
    tiles: Any,
    by_rows: Sequence[Ref] | None,
    by_columns: Sequence[Ref] | None,
    sums: Ref | None,
    *,
    row_scratch: Ref,
    column_scratch: Ref,
) -> None:
    across = _across(job)
    i, j = lax.div(lax.axis_index("tile"), across), lax.rem(lax.axis_index("tile"), across)
    down, tiles_across = inputs[0].shape[0] // BLOCKS, sum(job.widths) // TILE
    real, first, stride = (None, i, down) if tiles is None else (ref[i] for ref in tiles)
    rows = pl.ds(i * BLOCKS, BLOCKS)

    def part(ref: Ref, index: Array) -> Ref:
        return ref.at[rows, :, pl.ds(index * _WIDE, _WIDE), :]

    def load(ref: Ref, index: Array) -> Array:
        return plgpu.load(part(ref, index), layout=_LAYOUT, optimized=False)

    def write(x: Array, index: Array) -> None:
        if job.masked:
            assert real is not None
            x = jnp.where(_spread(_row_numbers(), (0, 1)) < real, x, 0)
        tile, inside = lax.div(index * _WIDE, BLOCKS), pl.ds(lax.rem(index * _WIDE, BLOCKS), _WIDE)
        if by_rows:
            codes, scales = _encode(x, _ALONG_ROWS)
            plgpu.store(part(by_rows[0], index), codes, optimized=False)
            target = by_rows[1].at[i * tiles_across + tile, :, :, inside]
            _store_transposed(scales, (1, 0, 2), row_scratch, target)
        if by_columns:
            codes, scales = _encode(x, _ALONG_COLUMNS)
            plgpu.store(part(by_columns[0], index), codes, optimized=False)
            target = by_columns[1].at[first + tile * stride, :, inside, :]
            _store_transposed(scales, (2, 1, 0), column_scratch, target)

    def copy(ref: Ref, start: int) -> None:
        write(load(ref, j - start), j)

    def work() -> None:
        if job.fn is None:
            edges = itertools.accumulate((x.shape[2] // _WIDE for x in inputs), initial=0)
            for ref, (start, end) in zip(inputs, itertools.pairwise(edges), strict=True):
                pl.when((j >= start) & (j < end))(functools.partial(copy, ref, start))
            return
        segments = [load(x, j + at) for x in inputs for at in range(0, x.shape[2] // _WIDE, across)]
        values = [plgpu.load(v.at[rows], layout=_ROW_LAYOUT, optimized=False) for v in row_values]
        results = job.fn(*map(widened, segments), *(_spread(v, (0, 1)) for v in values))
        rounded = [y.astype(jnp.bfloat16) for y in results[: len(job.widths)]]
        if sums is not None:
            plgpu.store(sums.at[j, rows], results[-1].sum(3).sum(2), optimized=False)
        for segment, y in enumerate(rounded):
            write(y, j + segment * across)

    if real is None:
        work()
    else:
        pl.when(real >= 0)(work)


def _spread(x: Array, dims: Sequence[int]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, _SHAPE, dims), _LAYOUT)


def _row_numbers() -> Array:
    block, row = (
        plgpu.broadcasted_iota(jnp.int32, _SHAPE[:2], d, layout=_ROW_LAYOUT) for d in (0, 1)
    )
    return block * BLOCK + row


def _encode(x: Array, axis: int) -> tuple[Array, Array]:
    """`power_of_two`'s rule, with the GPU's own conversion. A GPU flushes no subnormal here."""
    bits = jnp.max(bits_of(x) & 0x7FFF, axis).astype(jnp.int32) << 16
    # 448 is 1.75 x 2^8, and the addition carries into the exponent for mantissas above 1.75.
    exponent = jnp.maximum(lax.shift_right_logical(bits + 0x1FFFFF, 23) - 8, 0)
    is_finite = bits < 0x7F800000
    inverse = jnp.where(is_finite, (254 - exponent) << 23, 0x7FC00000)
    inverse = lax.bitcast_convert_type(inverse, jnp.float32)
    scaled = widened(x) * _spread(inverse, [dim for dim in range(4) if dim != axis])
    scale = jnp.where(is_finite, exponent, NAN_EXPONENT)
    return scaled.astype(jnp.float8_e4m3fn), scale.astype(jnp.uint8)


def _store_transposed(scales: Array, order: tuple[int, ...], scratch: Ref, target: Ref) -> None:
    """Neighbouring lanes write neighbouring bytes."""
    inner = [scales.shape[dim] for dim in order[1:]]
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((16, *inner), (4, *inner), (1,))),
        warp_dims=(-7,),
        lane_dims=(-4, -3, -2),
        vector_dim=-1,
    )
    plgpu.store(scratch, scales, optimized=False)
    moved = plgpu.load(scratch.transpose(order), layout=layout, optimized=False)
    plgpu.store(target, moved, optimized=False)
