"""The kernel that carries each head's state from chunk to chunk, in FP32 registers.

Forward, it gives y. The gradient of x obeys the same recurrence from the last token to the first,
with dy in place of x, and with B and C exchanged. So it speaks as attention does: keys write values
into the state, and queries read it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxprec.ops.hopper_scan import warpgroups as wg
from jaxprec.ops.hopper_scan.decays import DT, FROM_START, TO_END
from jaxprec.ops.hopper_scan.tiles import CHUNK, Tiles
from jaxprec.ops.hopper_scan.warpgroups import COLUMNS, ROWS, Ring, shared, span, transposed
from jaxprec.programs.declared import declared_cost
from jaxprec.programs.mosaic import Ref, launch, store


@functools.partial(jax.jit, static_argnames=("reverse", "keep_states", "tiles", "interpret"))
def recur(
    values: Array,
    keys: Array,
    queries: Array,
    table: Array,
    skip: Array,
    *,
    reverse: bool,
    keep_states: bool,
    tiles: Tiles,
    interpret: bool,
) -> list[Array]:
    """The result and, if kept, the states that enter the chunks: BF16 [chunks x heads, P, N].

    The first three are [batch, tokens, heads or groups, width], in whole chunks.
    """
    (batch, length, heads, _), (groups, size) = values.shape, keys.shape[2:]
    together = tiles.heads if heads // groups % tiles.heads == 0 else 1
    stages, name = tiles.stages, f"jaxprec_scan_{'reverse' if reverse else 'forward'}"
    # Keys by queries, the state by queries, and values by keys; then values by their weights.
    flops = 2 * values.size * (3 * size + CHUNK)
    outputs = [jax.ShapeDtypeStruct((batch * length, heads * CHUNK), values.dtype)]
    if keep_states:
        outputs.append(jax.ShapeDtypeStruct((len(table) * heads, CHUNK, size), values.dtype))

    def body(operands: tuple, outputs: tuple, *, barriers: list[Ref], **scratch: Ref) -> None:
        ring = Ring(length // CHUNK, stages, together, *barriers)
        refs: tuple = *operands, outputs
        kernel = _Kernel(reverse, heads // groups, ring, *refs, **scratch)
        ring.run(kernel.load, kernel.carry)

    matrices = [v.reshape(batch * length, v.shape[2] * v.shape[3]) for v in (values, keys, queries)]
    with declared_cost(name, bf16=flops):
        result, *states = launch(
            body,
            (*matrices, table, skip),
            outputs,
            name=name,
            flops=flops,
            interpret=interpret,
            # A group's heads run at the same time, so all but one find B and C in L2.
            grid=(batch * heads // together,),
            grid_names=("heads",),
            num_threads=together + 1,
            thread_name="warpgroup",
            scratch_types={
                "value_ring": shared(stages, together, CHUNK, CHUNK),
                "key_ring": shared(stages, CHUNK, size),
                "query_ring": shared(stages, CHUNK, size),
                "state_slots": shared(together, CHUNK, size),
                "result_slots": shared(together, CHUNK, CHUNK),
                "table_ring": plgpu.SMEM((stages, together, *table.shape[2:]), jnp.float32),
                "barriers": Ring.barriers(stages, together, copies=3 + together),
            },
        )
    return [result.reshape(values.shape), *states]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    reverse: bool
    group_size: int
    ring: Ring
    values: Ref
    keys: Ref
    queries: Ref
    table: Ref
    skip: Ref
    outputs: tuple[Ref, ...]
    value_ring: Ref
    key_ring: Ref
    query_ring: Ref
    state_slots: Ref
    result_slots: Ref
    table_ring: Ref

    def _first_head(self) -> Array:
        return lax.rem(lax.axis_index("heads") * self.ring.consumers, self.skip.shape[0])

    def _chunk(self, step: Array) -> Array:
        row = lax.div(lax.axis_index("heads") * self.ring.consumers, self.skip.shape[0])
        return row * self.ring.steps + (self.ring.steps - 1 - step if self.reverse else step)

    def load(self, step: Array, stage: Array, full: Ref) -> None:
        copy, size = plgpu.copy_gmem_to_smem, self.key_ring.shape[-1]
        chunk, first, count = self._chunk(step), self._first_head(), self.ring.consumers
        group = pl.ds(lax.div(first, self.group_size) * size, size)
        for own in range(count):
            values = self.values.at[span(chunk), span(first + own)]
            copy(values, self.value_ring.at[stage, own], full)
        copy(self.keys.at[span(chunk), group], self.key_ring.at[stage], full)
        copy(self.queries.at[span(chunk), group], self.query_ring.at[stage], full)
        copy(self.table.at[chunk, pl.ds(first, count)], self.table_ring.at[stage], full)

    def carry(self, own: Array) -> None:
        head, (result, *states) = self._first_head() + own, self.outputs
        skip, narrow_state = self.skip[head], self.state_slots.at[own]

        def put(slot: Ref, value: Array, target: Ref) -> None:
            # The two slots take turns, so the latest copy is the other's.
            plgpu.wait_smem_to_gmem(len(states), wait_read_only=True)
            store(slot, value.astype(slot.dtype))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(slot, target)

        def visit(step: Array, stage: Array, state: Array) -> Array:
            chunk = self._chunk(step)
            if states:
                put(narrow_state, state, states[0].at[chunk * self.skip.shape[0] + head])
            else:
                store(narrow_state, state.astype(narrow_state.dtype))
                plgpu.commit_smem()
            y, state = self._step(own, stage, state, skip)
            put(self.result_slots.at[own], y, result.at[span(chunk), span(head)])
            return state

        self.ring.fold(visit, wg.zeros(narrow_state.shape))
        plgpu.wait_smem_to_gmem(0)

    def _step(self, own: Array, stage: Array, state: Array, skip: Array) -> list[Array]:
        """One chunk's result, and the state that leaves it."""
        values, table = self.value_ring.at[stage, own], self.table_ring.at[stage, own]
        keys, queries = self.key_ring.at[stage], self.query_ring.at[stage]

        def from_start(axis: int) -> Array:
            return wg.along(axis, table.at[FROM_START])

        def to_end(axis: int) -> Array:
            return wg.along(axis, table.at[TO_END]) * wg.along(axis, table.at[DT])

        reading, writing = (to_end, from_start) if self.reverse else (from_start, to_end)
        later, earlier = (COLUMNS, ROWS) if self.reverse else (ROWS, COLUMNS)
        overlap, read = wg.products(
            (queries, transposed(keys)), (queries, transposed(self.state_slots.at[own]))
        )
        weights = overlap * wg.decay_matrix(table, later) * wg.along(earlier, table.at[DT])
        weights = weights.astype(values.dtype)
        y = read * reading(ROWS) + skip * wg.widened(values)
        written = (wg.widened(transposed(values)) * writing(COLUMNS)).astype(values.dtype)
        kept = state * table[FROM_START, CHUNK - 1]
        return wg.plus_products((y, weights, values), (kept, written, keys))
