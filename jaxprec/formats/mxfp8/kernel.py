"""A GPU kernel that quantizes column segments, each read once, into one matrix's two layouts."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprec.formats.mxfp8.definition import BLOCK, Quantized, encode_blocks

_TILE = 64, 128


def quantize_segments(segments: Sequence[Array]) -> tuple[Quantized, Quantized]:
    """The BF16 `segments`, joined, in blocks along the rows and along the columns.

    Every dimension must be whole blocks. No joined copy is made, of the segments or of the bytes.
    """
    rows, widths = len(segments[0]), [segment.shape[1] for segment in segments]
    whole = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in _shapes(rows, sum(widths))]
    buffers: Sequence[Array] = ()
    for segment, offset in zip(segments, itertools.accumulate(widths, initial=0), strict=False):
        buffers = _write(segment, offset, whole, buffers)
    data = [x.view(jnp.float8_e4m3fn) for x in buffers[::2]]
    scales = [x.view(jnp.float8_e8m0fnu) for x in buffers[1::2]]
    return Quantized(data[0], scales[0], axis=-1), Quantized(data[1], scales[1], axis=-2)


def _shapes(rows: int, columns: int) -> list[tuple[int, int]]:
    return [(rows, columns), (rows, columns // BLOCK), (rows, columns), (rows // BLOCK, columns)]


def _write(segment: Array, offset: int, whole: Sequence[Any], buffers: Sequence[Array]) -> Any:
    """The first call makes the buffers, and later ones write into them in place."""
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    (rows, columns), (tallest, widest) = segment.shape, _TILE
    tile = math.gcd(rows, tallest), math.gcd(columns, offset, widest)
    spec = functools.partial(pallas.BlockSpec, index_map=lambda i, j: (i, j + offset // tile[1]))
    return pallas.pallas_call(
        _kernel,
        out_shape=whole,
        grid=(rows // tile[0], columns // tile[1]),
        in_specs=[
            pallas.BlockSpec(tile, lambda i, j: (i, j)),
            *map(spec, _shapes(*tile)[: len(buffers)]),
        ],
        out_specs=list(map(spec, _shapes(*tile))),
        input_output_aliases={index + 1: index for index in range(len(buffers))},
        compiler_params=triton.CompilerParams(num_warps=8),
        name="jaxprec_quantize",
    )(lax.bitcast_convert_type(segment, jnp.uint16), *buffers)


def _kernel(source: Any, *refs: Any) -> None:
    bits, (row_data, row_scales, column_data, column_scales) = source[...], refs[-4:]
    rows, columns = bits.shape
    for shape, axis, data, scales in [
        ((rows, columns // BLOCK, BLOCK), 2, row_data, row_scales),
        ((rows // BLOCK, BLOCK, columns), 1, column_data, column_scales),
    ]:
        codes, scale = encode_blocks(bits.reshape(shape), axis)
        data[...], scales[...] = codes.reshape(rows, columns), scale.reshape(scales.shape)
