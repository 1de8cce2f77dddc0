"""An elementwise function and the MXFP8 quantizer in one pass, with scales as the GEMMs take them.

This is the interface and the plain twin. The GPU's kernel is in `kernel.py`.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxprec.errors import InputError, check_choice
from jaxprec.formats.elements import widened
from jaxprec.formats.mxfp8.definition import quantize
from jaxprec.formats.mxfp8.swizzled import TILE, TileRows, swizzle, tile_rows
from jaxprec.parallel.collectives import vary_together
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.pruning import with_unused_results_pruned

NAME = "jaxprec_mxfp8_quantize"
OLDEST_JAX = 0, 12, 1
SWITCH = "JAXPREC_MXFP8_FUSED"
"""The environment variable that turns the kernel off, if it is 0."""
SEGMENT_MULTIPLE = 64
"""The width of the tile that one thread block takes."""

How = Literal["kernel", "interpret", "twin"]
Elementwise = Callable[..., Sequence[Array]]


class Results(NamedTuple):
    by_rows: Any
    by_columns: Any
    sums: Any


@dataclasses.dataclass(frozen=True)
class Job:
    """All that is static in a call of `quantize_map`.

    Attributes:
      widths: Of the segments that are quantized.
    """

    fn: Elementwise | None
    widths: tuple[int, ...]
    summed: bool
    masked: bool


def obstacle() -> str | None:
    """Why the kernel cannot be used on a Blackwell GPU, or None if it can."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if jax.__version_info__ >= OLDEST_JAX:
        return None
    return f"it needs jax {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"


def fits(rows: int, widths: Sequence[int]) -> bool:
    """Whether `quantize_map` can make a matrix from segments of those widths."""
    is_whole = not rows % TILE and not sum(widths) % TILE
    return is_whole and rows > 0 and all(w > 0 and not w % SEGMENT_MULTIPLE for w in widths)


def quantize_map(
    fn: Elementwise | None,
    inputs: Sequence[Array],
    row_values: Sequence[Array] = (),
    *,
    width: int | None = None,
    rows: bool = True,
    columns: bool = True,
    ends: Array | None = None,
    counts: Array | None = None,
    summed: bool = False,
    how: How = "kernel",
) -> Results:
    """The segments that `fn` gives, rounded to BF16, joined, and quantized along either axis.

    A layout that nothing uses is not written. A block with a NaN or an infinity gets a NaN scale.

    Args:
      fn: Of the inputs' segments and then the row values, all FP32 and of one shape. It must be
        elementwise. None quantizes the inputs joined, whatever their widths.
      inputs: BF16 matrices, each of them whole segments of `width`, or of the first one's width.
      row_values: One number for each row.
      ends: Where each group of rows ends, at multiples of 128. Later rows are left unwritten.
      counts: How many of each group's rows are real. The others become zeros, whatever they hold.
      summed: `fn`'s last result is not quantized, but summed along each row. Rows that are not
        real give zero.

    Returns:
      A `Swizzled` along the rows, one along the columns, and the sums. None if not asked for.
    """
    check_choice("how", how, get_args(How))
    if how != "twin" and (reason := obstacle()):
        raise InputError(f"The MXFP8 quantizer's kernel cannot run: {reason}.")
    if counts is not None and ends is None:
        raise InputError("The quantizer's counts are those of groups, so it needs their ends too.")
    job = Job(fn, _widths(fn, inputs, row_values, width, summed), summed, counts is not None)
    shape = len(inputs[0]), sum(job.widths)
    tiles = None if ends is None else tile_rows(shape, ends, counts)
    arrays, tree = jax.tree.flatten(
        (list(inputs), [v.astype("float32") for v in row_values], tiles)
    )
    operands, wanted = jax.tree.unflatten(tree, vary_together(*arrays)), (rows, columns, summed)
    if how == "twin":
        by_rows, by_columns, sums = _twin(job, wanted, *operands)
    else:
        with declared_cost(NAME):
            run = _Launch(job, interpret=how == "interpret")
            by_rows, by_columns, sums = with_unused_results_pruned(run, wanted, *operands)
    if summed:
        sums = sums.sum(0) if tiles is None else jnp.where(tiles.is_real(), sums.sum(0), 0)
    return Results(by_rows, by_columns, sums)


def _widths(
    fn: Elementwise | None,
    inputs: Sequence[Array],
    row_values: Sequence[Array],
    width: int | None,
    summed: bool,
) -> tuple[int, ...]:
    rows, widths = len(inputs[0]), tuple(x.shape[-1] for x in inputs)
    is_valid = all(x.dtype == jnp.bfloat16 and x.shape[:-1] == (rows,) for x in inputs)
    is_valid &= all(v.shape == (rows,) for v in row_values)
    if fn is not None:
        width = width or widths[0]
        is_valid &= not any(own % width for own in widths)
        scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * (sum(widths) // width + len(row_values))
        widths = (width,) * (len(jax.eval_shape(fn, *scalars)) - summed) if is_valid else widths
    elif summed or row_values:
        raise InputError(
            "The quantizer's row values and sums need a function to take or give them."
        )
    if not is_valid or not fits(rows, widths):
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (*inputs, *row_values))
        raise InputError(
            f"The quantizer makes whole tiles of {TILE} from BF16 segments whose widths are "
            f"multiples of {SEGMENT_MULTIPLE}, not widths {list(widths)} from {found}. Pad them."
        )
    return widths


@dataclasses.dataclass(frozen=True)
class _Launch:
    job: Job
    interpret: bool

    def __call__(self, wanted: tuple[bool, ...], *operands: Any) -> tuple[Any, ...]:
        from jaxprec.formats.mxfp8 import kernel  # Pallas is slow to import.

        return kernel.run(self.job, wanted, *operands, interpret=self.interpret)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _twin(
    job: Job,
    wanted: tuple[bool, ...],
    inputs: Sequence[Array],
    row_values: Sequence[Array],
    tiles: TileRows | None,
) -> tuple[Any, ...]:
    segments, sums = list(inputs), None
    if job.fn is not None:
        shape = len(inputs[0]), job.widths[0]
        values = [s for x in inputs for s in jnp.split(widened(x), x.shape[1] // shape[1], axis=1)]
        values += [jnp.broadcast_to(v[:, None], shape) for v in row_values]
        segments = list(job.fn(*values))
        sums = segments.pop().sum(1)[None] if job.summed else None
    x = jnp.concatenate(segments, axis=1).astype(jnp.bfloat16)
    if tiles is not None:
        # NaN stands for what the kernel leaves unwritten, so that a test notices who reads it.
        filling = jnp.where(tiles.real < 0, jnp.nan, 0).astype(x.dtype).repeat(TILE)
        x = jnp.where(tiles.is_real()[:, None], x, filling[:, None])
    layouts = zip((1, 0), wanted, strict=False)
    return *(swizzle(quantize(x, axis), tiles) if asked else None for axis, asked in layouts), sums
