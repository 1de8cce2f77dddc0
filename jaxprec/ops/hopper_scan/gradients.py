"""The kernel for the gradients of B, C and the decays, given each chunk's state and its gradient.

An SM takes one chunk of one group through all the group's heads, so dB and dC add up in FP32
registers, in a fixed order, and are written once. One warpgroup adds what passes through the
states, and another what passes between the chunk's own tokens.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxprec.ops.hopper_scan import decays
from jaxprec.ops.hopper_scan import warpgroups as wg
from jaxprec.ops.hopper_scan.tiles import CHUNK, Tiles
from jaxprec.ops.hopper_scan.warpgroups import COLUMNS, ROWS, Ring, shared, span, transposed
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.mosaic import Ref, launch, store

_NAME = "jaxprec_scan_gradients"
_CONSUMERS = 2


@functools.partial(jax.jit, static_argnames=("tiles", "interpret"))
def gradients(
    x: Array,
    dy: Array,
    b: Array,
    c: Array,
    states: Array,
    d_states: Array,
    table: Array,
    *,
    tiles: Tiles,
    interpret: bool,
) -> tuple[Array, Array, Array]:
    """dB, dC and the table of `decays.SUMS`. Shapes are as for `recur`."""
    (batch, length, heads, _), (groups, size) = x.shape, b.shape[2:]
    stages = tiles.gradient_stages
    # Each head has two products with a state and two of squares; each group has three with B or C.
    flops = 4 * x.size * (size + CHUNK) + 6 * b.size * CHUNK
    narrow = jax.ShapeDtypeStruct((batch * length, groups * size), b.dtype)
    sums = jax.ShapeDtypeStruct((len(table), heads, len(decays.SUMS), CHUNK), jnp.float32)

    def body(operands: tuple, outputs: tuple, *, barriers: list[Ref], **scratch: Ref) -> None:
        ring = Ring(heads // groups, stages, _CONSUMERS, *barriers)
        kernel = _Kernel(ring, *operands, *outputs, **scratch)
        ring.run(kernel.load, kernel.consume)

    matrices = [v.reshape(batch * length, v.shape[2] * v.shape[3]) for v in (x, dy, b, c)]
    with declared_cost(_NAME, bf16=flops):
        db, dc, summed = launch(
            body,
            (*matrices, states, d_states, table),
            [narrow, narrow, sums],
            name=_NAME,
            flops=flops,
            interpret=interpret,
            grid=(len(table) * groups,),
            grid_names=("tile",),
            num_threads=_CONSUMERS + 1,
            thread_name="warpgroup",
            scratch_types={
                "x_ring": shared(stages, CHUNK, CHUNK),
                "dy_ring": shared(stages, CHUNK, CHUNK),
                "state_ring": shared(stages, CHUNK, size),
                "d_state_ring": shared(stages, CHUNK, size),
                "b_slot": shared(CHUNK, size),
                "c_slot": shared(CHUNK, size),
                "square": shared(CHUNK, CHUNK),
                "table_ring": plgpu.SMEM((stages, *table.shape[2:]), jnp.float32),
                "barriers": Ring.barriers(stages, _CONSUMERS, copies=3),
                # For dy and the state, the rest of a stage.
                "rest": plgpu.Barrier(num_arrivals=2, num_barriers=stages),
                "loaded": plgpu.Barrier(num_arrivals=2),
                "handed_over": plgpu.Barrier(),
            },
        )
    return db.reshape(b.shape), dc.reshape(c.shape), summed


@dataclasses.dataclass(frozen=True)
class _Kernel:
    ring: Ring
    x: Ref
    dy: Ref
    b: Ref
    c: Ref
    states: Ref
    d_states: Ref
    table: Ref
    db: Ref
    dc: Ref
    sums: Ref
    x_ring: Ref
    dy_ring: Ref
    state_ring: Ref
    d_state_ring: Ref
    b_slot: Ref
    c_slot: Ref
    square: Ref
    table_ring: Ref
    rest: Ref
    loaded: Ref
    handed_over: Ref

    def _place(self, step: Array | int) -> tuple[Array, Array]:
        """The chunk and the head."""
        index, heads = lax.axis_index("tile") * self.ring.steps + step, self.table.shape[1]
        return lax.div(index, heads), lax.rem(index, heads)

    def _of_group(self, matrix: Ref) -> Ref:
        (chunk, head), size = self._place(0), self.b_slot.shape[1]
        return matrix.at[span(chunk), pl.ds(lax.div(head, self.ring.steps) * size, size)]

    def _pieces(self, matrix: Ref) -> list[Ref]:
        """Squares, since there are no registers for a wider product."""
        return [matrix.at[:, span(piece)] for piece in range(matrix.shape[1] // CHUNK)]

    def _put(self, step: Array, row: int, terms: list[Array]) -> None:
        store(self.sums.at[*self._place(step), row], sum(terms[1:], terms[0]), optimized=False)

    def load(self, step: Array, stage: Array, full: Ref) -> None:
        copy, (chunk, head) = plgpu.copy_gmem_to_smem, self._place(step)
        state = chunk * self.table.shape[1] + head
        copy(self.x.at[span(chunk), span(head)], self.x_ring.at[stage], full)
        copy(self.d_states.at[state], self.d_state_ring.at[stage], full)
        copy(self.table.at[chunk, head], self.table_ring.at[stage], full)
        copy(self.dy.at[span(chunk), span(head)], self.dy_ring.at[stage], self.rest.at[stage])
        copy(self.states.at[state], self.state_ring.at[stage], self.rest.at[stage])

    def consume(self, warpgroup: Array) -> None:
        lax.cond(warpgroup == 0, self._through_states, self._between_tokens)

    def _through_states(self) -> None:
        for matrix, slot in [(self.b, self.b_slot), (self.c, self.c_slot)]:
            plgpu.copy_gmem_to_smem(self._of_group(matrix), slot, self.loaded)
        plgpu.barrier_wait(self.loaded)

        def visit(step: Array, stage: Array, totals: list[list[Array]]) -> list[list[Array]]:
            def add(
                totals: list[Array], weight: Array, tokens: Ref, state: Ref, own: Ref, row: int
            ) -> list[Array]:
                added, terms = [], []
                for total, piece, factor in zip(
                    totals, self._pieces(state), self._pieces(own), strict=True
                ):
                    [product] = wg.products((tokens, piece))
                    # Or the compiler adds it at the end of the loop, and spills meanwhile.
                    added.append(lax.optimization_barrier(total + weight * product))
                    terms.append((product * wg.widened(factor)).sum(COLUMNS))
                self._put(step, row, terms)
                return added

            table, (db, dc) = self.table_ring.at[stage], totals
            x, d_state = self.x_ring.at[stage], self.d_state_ring.at[stage]
            weight = wg.along(ROWS, table.at[decays.TO_END]) * wg.along(ROWS, table.at[decays.DT])
            db = add(db, weight, x, d_state, self.b_slot, decays.WRITTEN)
            # This wait is also a branch. Without one, ptxas starts dC's `wgmma`s before the
            # registers of dB's are free, and spills.
            plgpu.barrier_wait(self.rest.at[stage])
            dy, state = self.dy_ring.at[stage], self.state_ring.at[stage]
            weight = wg.along(ROWS, table.at[decays.FROM_START])
            return [db, add(dc, weight, dy, state, self.c_slot, decays.READ)]

        b, c = self._pieces(self.b_slot), self._pieces(self.c_slot)
        db, dc = self.ring.fold(visit, [[wg.zeros(wg.SQUARE) for _ in b] for _ in range(2)])
        plgpu.barrier_wait(self.handed_over)
        totals = wg.plus_products(
            *((total, self.square, piece) for total, piece in zip(db, c, strict=True)),
            *((total, transposed(self.square), piece) for total, piece in zip(dc, b, strict=True)),
        )
        # Nothing reads B and C any more.
        for piece, total in zip(b + c, totals, strict=True):
            store(piece, total.astype(piece.dtype))
        plgpu.commit_smem()
        for slot, matrix in [(self.b_slot, self.db), (self.c_slot, self.dc)]:
            plgpu.copy_smem_to_gmem(slot, self._of_group(matrix))
        plgpu.wait_smem_to_gmem(0)

    def _between_tokens(self) -> None:
        """A square's rows are the tokens that write, and its columns those that read."""
        plgpu.barrier_wait(self.loaded)
        [overlap] = wg.products((self.b_slot, transposed(self.c_slot)))

        def share(square: Array) -> None:
            store(self.square, square.astype(self.square.dtype))
            plgpu.commit_smem()

        def visit(step: Array, stage: Array, d_overlap: Array) -> Array:
            def put(row: int, *terms: Array) -> None:
                self._put(step, row, [square.sum(COLUMNS) for square in terms])

            table, rows, columns = self.table_ring.at[stage], wg.indices(ROWS), wg.indices(COLUMNS)
            plgpu.barrier_wait(self.rest.at[stage])
            [d_weights] = wg.products((self.x_ring.at[stage], transposed(self.dy_ring.at[stage])))
            put(decays.SKIPPED, jnp.where(rows == columns, d_weights, 0.0))
            decayed = d_weights * wg.decay_matrix(table, COLUMNS)
            dt, pairs = wg.along(ROWS, table.at[decays.DT]), decayed * overlap
            d_overlap += decayed * dt
            share(pairs * dt)
            put(decays.DIRECT, pairs)
            # A token's decay lies between the writers before it and the readers from it on.
            is_before = jnp.where(columns < rows, wg.zeros(wg.SQUARE) + 1, 0.0)
            [by_reader] = wg.products((is_before.astype(self.square.dtype), self.square))
            put(decays.CROSSING, jnp.where(columns >= rows, by_reader, 0.0))
            both = (self._pieces(ring.at[stage]) for ring in (self.state_ring, self.d_state_ring))
            put(decays.KEPT, *(wg.widened(s) * wg.widened(ds) for s, ds in zip(*both, strict=True)))
            return d_overlap

        share(self.ring.fold(visit, wg.zeros(wg.SQUARE)))
        plgpu.barrier_arrive(self.handed_over)
