"""A grouped GEMM in BF16 for Hopper, in Pallas Mosaic GPU.

It is persistent and warp-specialized: one warpgroup feeds a ring of stages by TMA, and two
multiply, each 64 of a tile's 128 rows. Slabs are whole tiles, so no tile has an edge.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxprec.errors import InputError
from jaxprec.matmul.backend import Contract
from jaxprec.matmul.slabs import SLAB, Slabs
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.mosaic import LINE, Ref, launch, sm_count, store, swizzled

NAME = "jaxprec_bf16_grouped_gemm"
_CONSUMERS, _ROWS, _DEPTH, _OUT_SLOTS = 2, 64, 64, 2
# 128 x (40 + 2 x 232) registers are what three warpgroups of 168 start with.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_RING_BYTES = 192 * 1024


@dataclasses.dataclass(frozen=True)
class Tiles:
    """An SM computes 128 x `columns` of the output at a time, 64 products a step.

    Attributes:
      stages: The steps whose operands are in shared memory at once.
      band: Tiles go down this many blocks of rows before they go across, to reuse L2's contents.
    """

    columns: int = 256
    stages: int = 4
    band: int = 16

    def __post_init__(self) -> None:
        most = _RING_BYTES // (2 * _DEPTH * (SLAB + self.columns))
        if self.columns not in (128, 256) or not 2 <= self.stages <= most or self.band < 1:
            raise InputError(
                f"A tile has 128 columns and 2 to 6 stages, or 256 and 2 to 4, and a band of 1 or "
                f"more: {self}."
            )


DEFAULT = Tiles()


@functools.partial(jax.jit, static_argnames=("contract", "dtype", "tiles", "interpret"))
def grouped_gemm(
    a: Array,
    b: Array,
    slabs: Slabs,
    contract: Contract,
    dtype: DTypeLike,
    *,
    tiles: Tiles = DEFAULT,
    interpret: bool = False,
) -> Array:
    """As `SlabKernels.gemm`."""
    n, written = b.shape[-1 - contract[1]], dtype if dtype == jnp.bfloat16 else jnp.float32
    shape = (len(slabs.counts), a.shape[1], n) if contract == (0, 0) else (1, len(a), n)
    if n % tiles.columns:
        tiles = dataclasses.replace(tiles, columns=SLAB)
    edges = jnp.pad(slabs.ends // SLAB, (1, 0))
    block = jnp.arange(len(a) // SLAB, dtype=jnp.int32)
    groups = (block[:, None] >= edges[None, 1:]).sum(1, dtype=jnp.int32)
    sms, flops, stages = sm_count(interpret), 2 * slabs.even_slots * a.shape[1] * n, tiles.stages
    b_tile = (tiles.columns, _DEPTH) if contract == (1, 1) else (_DEPTH, tiles.columns)
    piece = _ROWS, LINE // jnp.dtype(written).itemsize
    with declared_cost(NAME, bf16=flops):
        (product,) = launch(
            lambda operands, outputs, **scratch: _Kernel(
                contract, tiles, sms, *operands, *outputs, **scratch
            ).run(),
            (a, b, edges, groups),
            [jax.ShapeDtypeStruct(shape, written)],
            name=NAME,
            flops=flops,
            interpret=interpret,
            grid=(sms,),
            grid_names=("sm",),
            num_threads=_CONSUMERS + 1,
            thread_name="warpgroup",
            scratch_types={
                "a_ring": swizzled((stages, _CONSUMERS, _ROWS, _DEPTH), a.dtype, tiled=True),
                "b_ring": swizzled((stages, *b_tile), b.dtype, tiled=True),
                "out_slots": swizzled((_CONSUMERS, _OUT_SLOTS, *piece), written, tiled=False),
                "full": plgpu.Barrier(num_arrivals=_CONSUMERS + 1, num_barriers=stages),
                "empty": plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=stages),
            },
        )
    return (product if contract == (0, 0) else product[0]).astype(dtype)


class _Tile(NamedTuple):
    """Its first row and column in the output, and its steps along the contracted axis."""

    group: Array
    row: Array
    column: Array
    first_step: Array | int
    steps: Array | int


@dataclasses.dataclass(frozen=True)
class _Kernel:
    contract: Contract
    tiles: Tiles
    sms: int
    a: Ref
    b: Ref
    edges: Ref
    """Group g has the blocks of 128 slots from `edges[g]` up to `edges[g + 1]`."""
    groups: Ref
    """Each block's."""
    out: Ref
    a_ring: Ref
    b_ring: Ref
    out_slots: Ref
    full: Ref
    empty: Ref

    @property
    def _is_dw(self) -> bool:
        return self.contract == (0, 0)

    def run(self) -> None:
        warpgroup = lax.axis_index("warpgroup")
        lax.cond(warpgroup == _CONSUMERS, self._produce, lambda: self._consume(warpgroup))

    def _each_tile(self, visit: Callable[[_Tile, Array], Array]) -> None:
        """Fold `visit(tile, stage)` over this SM's tiles. None lies after the last slab."""
        (matrices, rows, columns), band = self.out.shape, self.tiles.band
        across, first = columns // self.tiles.columns, lax.axis_index("sm")
        down = rows // SLAB if self._is_dw else self.edges[self.edges.shape[0] - 1]

        def turn(number: Array, stage: Array) -> Array:
            matrix, index = _divmod(first + number * self.sms, down * across)
            top, index = _divmod(index, band * across)
            j, i = _divmod(index, jnp.minimum(band, down - top * band))
            i += top * band
            place, per_block = (i * SLAB, j * self.tiles.columns), SLAB // _DEPTH
            if not self._is_dw:
                return visit(_Tile(self.groups[i], *place, 0, self.a.shape[1] // _DEPTH), stage)
            start, end = self.edges[matrix] * per_block, self.edges[matrix + 1] * per_block
            return visit(_Tile(matrix, *place, start, end - start), stage)

        turns = lax.div(matrices * down * across - first + self.sms - 1, self.sms)
        lax.fori_loop(0, turns, turn, jnp.int32(0))

    def _after(self, stage: Array) -> Array:
        return jnp.where(stage == self.tiles.stages - 1, 0, stage + 1)

    def _before(self, stage: Array) -> Array:
        return jnp.where(stage == 0, self.tiles.stages, stage) - 1

    def _produce(self) -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

        def load(tile: _Tile, step: Array, stage: Array) -> Array:
            depth, full = pl.ds((tile.first_step + step) * _DEPTH, _DEPTH), self.full.at[stage]
            plgpu.barrier_wait(self.empty.at[stage])
            for consumer in range(_CONSUMERS):
                rows = pl.ds(tile.row + consumer * _ROWS, _ROWS)
                a = self.a.at[depth, rows] if self._is_dw else self.a.at[rows, depth]
                plgpu.copy_gmem_to_smem(a, self.a_ring.at[stage, consumer], full)
            columns = pl.ds(tile.column, self.tiles.columns)
            part = (columns, depth) if self.contract[1] else (depth, columns)
            b = self.b.at[part] if self._is_dw else self.b.at[tile.group, *part]
            plgpu.copy_gmem_to_smem(b, self.b_ring.at[stage], full)
            return self._after(stage)

        self._each_tile(
            lambda tile, stage: lax.fori_loop(0, tile.steps, functools.partial(load, tile), stage)
        )
        for stage in range(self.tiles.stages):  # No barrier is left with an arrival unseen.
            plgpu.barrier_wait(self.empty.at[stage])

    def _consume(self, consumer: Array) -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        for stage in range(self.tiles.stages):
            plgpu.barrier_arrive(self.empty.at[stage])

        def multiply(steps: Array | int, stage: Array, total: Ref) -> tuple[Array, Array]:
            def add(step: Array, stage: Array) -> Array:
                plgpu.barrier_wait(self.full.at[stage])
                a, b = self.a_ring.at[stage, consumer], self.b_ring.at[stage]
                a = a.transpose((1, 0)) if self._is_dw else a
                plgpu.wgmma(total, a, b.transpose((1, 0)) if self.contract[1] else b)
                plgpu.wgmma_wait(1)
                self._release(self._before(stage), step > 0)
                return self._after(stage)

            stage = lax.fori_loop(0, steps, add, stage)
            return stage, total[...]

        def visit(tile: _Tile, stage: Array) -> Array:
            accumulator = plgpu.ACC((_ROWS, self.tiles.columns), jnp.float32)
            stage, sums = pl.run_scoped(functools.partial(multiply, tile.steps, stage), accumulator)
            self._release(self._before(stage), tile.steps > 0)
            self._store(consumer, tile, sums)
            return stage

        self._each_tile(visit)
        plgpu.wait_smem_to_gmem(0)

    def _release(self, stage: Array, was_used: Array | bool) -> None:
        pl.when(was_used)(lambda: plgpu.barrier_arrive(self.empty.at[stage]))

    def _store(self, consumer: Array, tile: _Tile, sums: Array) -> None:
        width, rows = self.out_slots.shape[-1], pl.ds(tile.row + consumer * _ROWS, _ROWS)
        out = self.out.at[tile.group if self._is_dw else 0]
        # A tile has an even number of pieces, so the two slots take turns across tiles too.
        for number, start in enumerate(range(0, self.tiles.columns, width)):
            slot = self.out_slots.at[consumer, number % _OUT_SLOTS]
            plgpu.wait_smem_to_gmem(_OUT_SLOTS - 1, wait_read_only=True)
            store(slot, sums[:, start : start + width].astype(slot.dtype))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(slot, out.at[rows, pl.ds(tile.column + start, width)])


def _divmod(x: Array, y: Array | int) -> tuple[Array, Array]:
    # `//` and `%` would add corrections for negative numbers.
    return lax.div(x, y), lax.rem(x, y)
