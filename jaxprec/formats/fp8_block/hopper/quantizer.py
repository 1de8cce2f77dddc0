"""The quantizer: each 128x128 tile is read once, and written in blocks along either axis.

One warpgroup takes one tile. Three fit on an SM, so one computes while the others' copies run.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxprec.errors import InputError
from jaxprec.formats.fp8_block.hopper.layout import BLOCK, Blocks, RowBlocks
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.mosaic import Ref, launch, store, swizzled

NAME = "jaxprec_fp8_block_quantize"

_HALF = BLOCK // 2
_E4M3 = jnp.float8_e4m3fn
_LAYOUT = plgpu.Layout.WGMMA


@functools.partial(jax.jit, static_argnames=("rows", "columns", "interpret"))
def quantize(
    segments: Sequence[Array],
    blocks: RowBlocks | None = None,
    *,
    rows: bool = True,
    columns: bool = True,
    interpret: bool = False,
) -> tuple[Blocks | None, Blocks | None]:
    """The BF16 matrix whose columns are `segments`, in blocks along its rows and its columns.

    With `blocks`, each group's rows move to whole blocks, filled up with zeros. Blocks that belong
    to no group are left unwritten.
    """
    height = len(segments[0]) if blocks is None else len(blocks.group) * BLOCK
    width = sum(x.shape[1] for x in segments)
    if height % BLOCK or any(x.shape[1] % BLOCK or x.dtype != jnp.bfloat16 for x in segments):
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in segments)
        raise InputError(f"The quantizer takes BF16 padded to multiples of {BLOCK}, not {found}.")
    transposes = [False] * rows + [True] * columns
    outputs = []
    for transposed in transposes:
        free, contracted = (width, height) if transposed else (height, width)
        outputs += [
            jax.ShapeDtypeStruct((free, contracted), _E4M3),
            jax.ShapeDtypeStruct((contracted // BLOCK, free), jnp.float32),
        ]
    with declared_cost(NAME):
        written = launch(
            functools.partial(_kernel, transposes),
            (segments, blocks),
            outputs,
            name=NAME,
            flops=2 * height * width * len(transposes),
            interpret=interpret,
            # One axis, since the others of a CUDA grid end at 65,535.
            grid=(height // BLOCK * (width // BLOCK),),
            grid_names=("tile",),
            scratch_types={
                "halves": swizzled((2, BLOCK, _HALF), jnp.bfloat16, tiled=False),
                "codes": swizzled((len(transposes), BLOCK, BLOCK), _E4M3, tiled=True),
                "loaded": plgpu.Barrier(num_arrivals=2),
            },
        )
    results = iter(written)
    by_rows = Blocks(next(results), next(results)) if rows else None
    return by_rows, Blocks(*results) if columns else None


def _kernel(
    transposes: Sequence[bool],
    operands: tuple[Sequence[Ref], RowBlocks | None],
    outputs: Sequence[Ref],
    *,
    halves: Ref,
    codes: Ref,
    loaded: Ref,
) -> None:
    segments, blocks = operands
    across = sum(x.shape[1] for x in segments) // BLOCK
    i, j = lax.div(lax.axis_index("tile"), across), lax.rem(lax.axis_index("tile"), across)

    def run(first_row: Array, row_count: Array | None) -> None:
        _fetch(segments, first_row, j * BLOCK, halves, loaded)
        plgpu.barrier_wait(loaded)
        if row_count is not None:
            pl.when(row_count < BLOCK)(lambda: _clear_from(row_count, halves))
        for slot, transposed in enumerate(transposes):
            data, scales = outputs[2 * slot : 2 * slot + 2]
            free, contracted = (j, i) if transposed else (i, j)
            for half in range(2):
                code, scale = _encode(_read(halves, half, transposed))
                store(codes.at[slot, pl.ds(half * _HALF, _HALF)], code)
                place = pl.ds(free * BLOCK + half * _HALF, _HALF)
                store(scales.at[contracted, place], scale, optimized=False)
            plgpu.commit_smem()
            tile = data.at[pl.ds(free * BLOCK, BLOCK), pl.ds(contracted * BLOCK, BLOCK)]
            plgpu.copy_smem_to_gmem(codes.at[slot], tile)
        plgpu.wait_smem_to_gmem(0)

    if blocks is None:
        run(i * BLOCK, None)
    else:
        group, first_row, row_count = blocks.group[i], blocks.first_row[i], blocks.row_count[i]
        pl.when(group < blocks.edges.shape[0] - 1)(lambda: run(first_row, row_count))


def _fetch(segments: Sequence[Ref], row: Array, column: Array, halves: Ref, loaded: Ref) -> None:
    def copy(segment: Ref, start: Array) -> None:
        for half in range(2):
            source = segment.at[pl.ds(row, BLOCK), pl.ds(start + half * _HALF, _HALF)]
            plgpu.copy_gmem_to_smem(source, halves.at[half], loaded)

    edges = itertools.accumulate((x.shape[1] for x in segments), initial=0)
    for segment, (start, end) in zip(segments, itertools.pairwise(edges), strict=True):
        is_here = (column >= start) & (column < end)
        pl.when(is_here)(functools.partial(copy, segment, column - start))


def _clear_from(row_count: Array, halves: Ref) -> None:
    """Those rows are the next group's."""
    row = plgpu.broadcasted_iota(jnp.int32, (BLOCK, _HALF), 0, layout=_LAYOUT)
    for side in range(2):
        values = plgpu.load(halves.at[side], layout=_LAYOUT)
        store(halves.at[side], jnp.where(row < row_count, values, 0))


def _read(halves: Ref, half: int, transposed: bool) -> Array:
    """64 blocks, one a row. `ldmatrix` transposes 16-bit values as it loads them."""
    if transposed:
        return plgpu.load(halves.at[half].transpose((1, 0)), layout=_LAYOUT)
    rows = pl.ds(half * _HALF, _HALF)
    sides = [plgpu.load(halves.at[side, rows], layout=_LAYOUT) for side in range(2)]
    return jnp.concatenate(sides, axis=1)


def _encode(values: Array) -> tuple[Array, Array]:
    amax = jnp.max(jnp.abs(values), axis=1).astype(jnp.float32)
    bits = lax.bitcast_convert_type(amax, jnp.int32) & 0x7FFFFFFF
    # 448 is 1.75 x 2^8, and the addition carries into the exponent for mantissas above 1.75.
    exponent = jnp.maximum(lax.shift_right_logical(bits + 0x1FFFFF, 23) - 8, 0)
    exponent = jnp.where(bits == 0, 127, exponent)

    def as_float(pattern: Array) -> Array:
        pattern = jnp.where(bits >= 0x7F800000, 0x7FC00000, pattern)
        return lax.bitcast_convert_type(pattern, jnp.float32)

    # 2^-127 is subnormal, so it has a mantissa bit in place of an exponent.
    scale = as_float(jnp.maximum(exponent << 23, 1 << 22))
    inverse = lax.broadcast_in_dim(as_float((254 - exponent) << 23), values.shape, (0,))
    return (values.astype(jnp.float32) * inverse).astype(_E4M3), scale
