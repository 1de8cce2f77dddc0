"""The persistent, warp-specialized kernel behind every GEMM: out = a b^T, both K-major.

One warpgroup feeds a ring of stages by TMA. Two more multiply: each gives the tensor cores 128
products at a time, then scales their sum and adds it to FP32 registers while the other one's
`wgmma` runs. The ring runs on from tile to tile, so loads overlap the output's store.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxprec.formats.fp8_block.hopper.layout import BLOCK, Blocks
from jaxprec.formats.fp8_block.hopper.tiles import CONSUMER_ROWS, CONSUMERS, Tiles
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.mosaic import LINE, Ref, launch, sm_count, store, swizzled

Index = Array | int

# 128 x (24 + 2 x 240) registers are what three warpgroups of 168 start with.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_PIECE = CONSUMER_ROWS, BLOCK
_LAYOUT = plgpu.Layout.WGMMA


class Work(NamedTuple):
    """What one block of 128 rows of `a` is multiplied by, and where the product goes.

    Attributes:
      matrix: Which of the stack `b`.
      first_step: The first block along the contracted axis.
      steps: How many of those. With none, the product is zero.
      out_matrix: Which of the output's stack.
      row_count: How many rows to store, if it may be fewer than 128.
    """

    steps: Index
    out_row: Index
    first_step: Index = 0
    matrix: Index = 0
    out_matrix: Index = 0
    row_count: Index | None = None


Schedule = Callable[[Any, Array, Array], Work]
"""From the tables' references, the number of the product and a block of `a`'s rows."""


@dataclasses.dataclass(frozen=True)
class Product:
    """Everything static about one launch.

    Attributes:
      shape: The output's: a stack of products, each of all of `a`'s rows.
      column_scales: Whether `b` has 1x128 blocks, as `Blocks`. If not, its scales are
        [matrix, n/128, k/128].
      ragged: Whether the schedule gives a `row_count`.
    """

    name: str
    schedule: Schedule
    shape: tuple[int, int, int]
    dtype: DTypeLike
    tiles: Tiles
    flops: int
    column_scales: bool = False
    ragged: bool = False

    def __call__(self, a: Blocks, b: Array, b_scale: Array, tables: Any, interpret: bool) -> Array:
        if jnp.dtype(self.dtype).itemsize > 4:
            narrow = dataclasses.replace(self, dtype=jnp.float32)
            return narrow(a, b, b_scale, tables, interpret).astype(self.dtype)
        tiles, cluster = self.tiles, math.prod(self.tiles.cluster)
        count = self.shape[0] * math.prod(self.grid(len(a.data)))
        clusters = max(min(sm_count(interpret) // cluster, count), 1)
        with declared_cost(self.name, fp8=self.flops):
            return launch(
                lambda operands, outputs, **scratch: _Kernel(
                    self, clusters, *operands, *outputs, **scratch
                ).run(),
                (*a, b, b_scale, tables),
                [jax.ShapeDtypeStruct(self.shape, self.dtype)],
                name=self.name,
                flops=self.flops,
                interpret=interpret,
                grid=(clusters,),
                grid_names=("cluster",),
                num_threads=CONSUMERS + 1,
                thread_name="warpgroup",
                scratch_types=self._scratch(b.dtype),
                **({"cluster": (cluster,), "cluster_names": ("pair",)} if tiles.pair else {}),
            )[0]

    def grid(self, rows: int) -> tuple[int, int]:
        """The clusters' tiles in one product."""
        down, across = self.tiles.cluster
        return pl.cdiv(rows, BLOCK * down), pl.cdiv(self.shape[2], self.tiles.columns * across)

    def _scratch(self, dtype: DTypeLike) -> dict[str, Any]:
        tiles, stages, itemsize = self.tiles, self.tiles.stages, jnp.dtype(self.dtype).itemsize
        slots = tiles.output_slots(itemsize, column_scales=self.column_scales, ragged=self.ragged)
        piece = CONSUMER_ROWS, LINE // itemsize
        ring: dict[str, Any] = {"num_arrivals": CONSUMERS, "num_barriers": stages}
        scratch = {
            "a_ring": swizzled((stages, BLOCK, BLOCK), dtype, tiled=True),
            "b_ring": swizzled((stages, tiles.columns, BLOCK), dtype, tiled=True),
            "out_slots": swizzled((CONSUMERS, slots, *piece), self.dtype, tiled=False),
            "a_scale_ring": plgpu.SMEM((stages, BLOCK), jnp.float32),
            # One for each 128 columns. The first also counts `a` and the scales.
            "full": [
                plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
                for copies in [3 + self.column_scales, 1][: tiles.columns // BLOCK]
            ],
            # A shared operand lands in both SMs, so both must be done with the stage.
            "empty": plgpu.ClusterBarrier(collective_axes=("pair",), **ring)
            if tiles.pair
            else plgpu.Barrier(**ring),
        }
        if self.column_scales:
            # Twice as long, so that scales can be read after their stage has been released.
            scratch["b_scale_ring"] = plgpu.SMEM((2 * stages, tiles.columns), jnp.float32)
        if self.ragged:
            scratch["edge_slots"] = plgpu.SMEM((CONSUMERS, *piece), self.dtype)
        return scratch


@dataclasses.dataclass(frozen=True)
class _Kernel:
    product: Product
    clusters: int
    a: Ref
    a_scale: Ref
    b: Ref
    b_scale: Ref
    tables: Any
    out: Ref
    a_ring: Ref
    b_ring: Ref
    out_slots: Ref
    a_scale_ring: Ref
    full: list[Ref]
    empty: Ref
    b_scale_ring: Ref = None
    edge_slots: Ref = None

    def run(self) -> None:
        warpgroup = lax.axis_index("warpgroup")
        lax.cond(warpgroup == CONSUMERS, self._produce, lambda: self._consume(warpgroup))

    def _each_tile(self, visit: Callable[[Work, Array, Array, Array], Array]) -> None:
        """Fold `visit(work, block of rows, first column, position)` over this SM's tiles."""
        product, tiles = self.product, self.product.tiles
        down, across = product.grid(self.a.shape[0])
        band = min(tiles.band // tiles.cluster[0], down)
        first = lax.axis_index("cluster")

        def turn(number: Array, position: Array) -> Array:
            which, index = _divmod(first + number * self.clusters, down * across)
            top, index = _divmod(index, band * across)
            height = jnp.minimum(band, down - top * band) if down % band else band
            j, i = _divmod(index, height)
            i += top * band
            if tiles.pair == "rows":
                i = 2 * i + lax.axis_index("pair")
            elif tiles.pair == "columns":
                j = 2 * j + lax.axis_index("pair")
            return visit(product.schedule(self.tables, which, i), i, j * tiles.columns, position)

        turns = lax.div(product.shape[0] * down * across - first + self.clusters - 1, self.clusters)
        lax.fori_loop(0, turns, turn, jnp.int32(0))

    def _stage(self, position: Array) -> tuple[Array, Array]:
        """The stage at a position in the longest ring, and the position after it."""
        stages, laps = self.product.tiles.stages, 1 + self.product.column_scales
        stage = position if laps == 1 else position - jnp.where(position < stages, 0, stages)
        return stage, jnp.where(position == laps * stages - 1, 0, position + 1)

    def _produce(self) -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        tiles, copy = self.product.tiles, plgpu.copy_gmem_to_smem
        shares_a, shares_b = (("pair",) if tiles.pair == by else None for by in ("columns", "rows"))

        def tile(work: Work, block: Array, column: Array, position: Array) -> Array:
            # TMA fills what lies outside an array with zeros, so no edge needs a case of its own.
            rows = pl.ds(block * BLOCK, BLOCK)

            def step(number: Array, position: Array) -> Array:
                k, (stage, following) = work.first_step + number, self._stage(position)
                depth, first = pl.ds(k * BLOCK, BLOCK), self.full[0].at[stage]
                plgpu.barrier_wait(self.empty.at[stage])
                a = self.a.at[rows, depth]
                copy(a, self.a_ring.at[stage], first, collective_axes=shares_a)
                copy(self.a_scale.at[k, rows], self.a_scale_ring.at[stage], first)
                if self.product.column_scales:
                    b_scale = self.b_scale.at[k, pl.ds(column, tiles.columns)]
                    copy(b_scale, self.b_scale_ring.at[position], first)
                for piece, full in enumerate(self.full):
                    b = self.b.at[work.matrix, pl.ds(column + piece * BLOCK, BLOCK), depth]
                    target = self.b_ring.at[stage, pl.ds(piece * BLOCK, BLOCK)]
                    copy(b, target, full.at[stage], collective_axes=shares_b)
                return following

            return lax.fori_loop(0, work.steps, step, position)

        self._each_tile(tile)
        # An SM must not exit while the other of its pair may still signal it.
        for stage in range(tiles.stages):
            plgpu.barrier_wait(self.empty.at[stage])

    def _consume(self, consumer: Array) -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        for stage in range(self.product.tiles.stages):
            plgpu.barrier_arrive(self.empty.at[stage])

        def tile(work: Work, block: Array, column: Array, position: Array) -> Array:
            position, totals = self._multiply(consumer, work, column, position)
            self._store(consumer, work, column, totals)
            return position

        self._each_tile(tile)
        plgpu.wait_smem_to_gmem(0)

    def _multiply(
        self, consumer: Array, work: Work, column: Array, position: Array
    ) -> tuple[Array, list[Array]]:
        pieces = range(self.product.tiles.columns // BLOCK)

        def weight_scales(number: Index) -> list[Array]:
            if self.product.column_scales:
                return []
            _, blocks, steps = self.b_scale.shape
            j, k = lax.div(column, BLOCK), jnp.minimum(number, steps - 1)
            return [self.b_scale[work.matrix, jnp.minimum(j + p, blocks - 1), k] for p in pieces]

        def step(number: Array, carry: tuple) -> tuple:
            position, totals, weights = carry
            # A step ahead, to hide global memory's latency.
            next_weights = weight_scales(number + 1)
            totals = self._step(consumer, position, totals, weights)
            return self._stage(position)[1], totals, next_weights

        zeros = [_zeros(_PIECE) for _ in pieces]
        return lax.fori_loop(0, work.steps, step, (position, zeros, weight_scales(0)))[:2]

    def _step(
        self, consumer: Array, position: Array, totals: list[Array], weights: list[Array]
    ) -> list[Array]:
        """Add 128 products to each total."""
        rows, (stage, _) = pl.ds(consumer * CONSUMER_ROWS, CONSUMER_ROWS), self._stage(position)
        plgpu.barrier_wait(self.full[0].at[stage])
        by_row = plgpu.load(self.a_scale_ring.at[stage, rows], layout=_LAYOUT.reduce(1))

        def by_column(start: int) -> Array:
            source = self.b_scale_ring.at[position, pl.ds(start, BLOCK // 2)]
            return plgpu.load(source, layout=_LAYOUT.reduce(0))

        def add_piece(piece: int, partial: Ref) -> Array:
            start, is_last = piece * BLOCK, piece == len(totals) - 1
            b = self.b_ring.at[stage, pl.ds(start, BLOCK)].transpose((1, 0))
            plgpu.wgmma(partial, self.a_ring.at[stage, rows], b)
            early = by_row * weights[piece] if weights else by_column(start)
            if is_last:
                # One thread releases the stage, so every warp must have read `by_row`.
                plgpu.commit_smem()
            summed = partial[...]
            if is_last:
                plgpu.barrier_arrive(self.empty.at[stage])
            if weights:
                return totals[piece] + summed * _spread(early, 0)
            # There are registers to load only half the columns' scales ahead.
            columns = jnp.concatenate([early, by_column(start + BLOCK // 2)])
            return totals[piece] + summed * (_spread(by_row, 0) * _spread(columns, 1))

        sums = []
        for piece in range(len(totals)):
            if piece:
                # This wait is also a branch. Without one, ptxas starts this piece's `wgmma`
                # before the last one's registers are free, and spills.
                plgpu.barrier_wait(self.full[piece].at[stage])
            partial = plgpu.ACC(_PIECE, jnp.float32)
            sums.append(pl.run_scoped(functools.partial(add_piece, piece), partial))
        # With a later use, zero keeps a register of its own. Only then does ptxas let every
        # `wgmma` ignore its accumulator, which saves clearing 64 registers a step.
        lax.optimization_barrier(_zeros((CONSUMER_ROWS, 8)))
        return sums

    def _store(self, consumer: Array, work: Work, column: Array, totals: list[Array]) -> None:
        product, (_, slots, _, width) = self.product, self.out_slots.shape
        row = work.out_row + consumer * CONSUMER_ROWS

        def pieces() -> Any:
            for start in range(0, product.tiles.columns, width):
                piece = totals[start // BLOCK][:, start % BLOCK : start % BLOCK + width]
                yield piece.astype(product.dtype), pl.ds(column + start, width)

        def whole() -> None:
            for number, (piece, columns) in enumerate(pieces()):
                slot = self.out_slots.at[consumer, number % slots]
                if number == 0 or number >= slots:
                    plgpu.wait_smem_to_gmem(slots - 1 if number else 0, wait_read_only=True)
                store(slot, piece)
                plgpu.commit_smem()
                target = self.out.at[work.out_matrix, pl.ds(row, CONSUMER_ROWS), columns]
                plgpu.copy_smem_to_gmem(slot, target)

        if work.row_count is None:
            whole()
            return
        count = work.row_count - consumer * CONSUMER_ROWS

        def edge() -> None:
            # Not swizzled, so that a copy can start at any row.
            slot = self.edge_slots.at[consumer]
            for piece, columns in pieces():
                store(slot, piece, optimized=False)
                plgpu.commit_smem()
                # A single row is copied without a descriptor, so past the last column it would
                # run into the next row. The interpreter does not show that.
                inside = jnp.where(columns.start < product.shape[2], count, 0)
                _copy_rows(slot, self.out.at[work.out_matrix, :, columns], row, inside)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        pl.when(count >= CONSUMER_ROWS)(whole)
        pl.when((count > 0) & (count < CONSUMER_ROWS))(edge)


def _zeros(shape: tuple[int, int]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _LAYOUT)


def _spread(scale: Array, axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(scale, _PIECE, (axis,)), _LAYOUT)


def _copy_rows(source: Ref, target: Ref, row: Index, count: Index) -> None:
    """A TMA copy's size is static, so this makes one for each set bit of `count`."""

    def copy(size: int) -> None:
        done = count & -2 * size
        plgpu.copy_smem_to_gmem(source.at[pl.ds(done, size)], target.at[pl.ds(row + done, size)])

    for bit in range(source.shape[0].bit_length() - 1):
        pl.when(count & 1 << bit != 0)(functools.partial(copy, 1 << bit))


def _divmod(x: Array, y: Index) -> tuple[Array, Array]:
    # `//` and `%` would add corrections for negative numbers.
    return lax.div(x, y), lax.rem(x, y)
