"""One device's part in a pipeline: a loop over the ticks of the schedule.

Every device runs the same program. Each piece is compiled once, in a loop whose length the device
reads from a table, and which is often zero. A branch would copy the buffers that it writes to.
The devices of a collective inside a piece are on one stage, and so read the same lengths.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprec.dtypes import wide_dtype
from jaxprec.optim.rounding import Noise
from jaxprec.parallel.collectives import Axes, shift
from jaxprec.parallel.schedule import BACKWARD, FORWARD, Stages
from jaxprec.programs.scan_outputs import Fold, call_folding
from jaxprec.sharding.gradients import add_gradient
from jaxprec.sharding.pipeline.passes import Passes
from jaxprec.sharding.pipeline.pieces import Operands, Piece, Pieces, only_floats
from jaxprec.sharding.pipeline.timetable import timetable


class Inputs(NamedTuple):
    """The program's operands as a device holds them, all by position.

    Attributes:
      arrays: A kind's are stacked, a slot for each layer, and the batch's a row for each
        micro-batch.
      batched: The batch's.
      owners: The kind of layer, for those that are stacked.
    """

    arrays: Operands
    batched: frozenset[int]
    owners: Mapping[int, int]


class Message(NamedTuple):
    """What a stage sends on, or the gradient of that.

    Attributes:
      sides: For each kind, stacks of the side outputs that the loss uses. A layer fills its row.
    """

    stream: list[Any]
    sides: list[list[Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """What the loops carry. Without gradients, the last three are empty.

    Attributes:
      outputs: The sums of the program's results, which are zero on all devices but the last.
      stash: For each kind, the residuals that wait for their backward pass.
    """

    forward: Message
    outputs: list[Array]
    variables: dict[int, Array]
    backward: Message | None
    stash: list[list[Array]]
    gradients: dict[int, Array]


class _Turn(NamedTuple):
    """Half a tick."""

    stage: Array
    microbatch: Array
    stash: Array


class Loop:
    """Args:

    seed: What the stochastic rounding of the gradients' sums depends on. With None there is no
      backward pass.
    offload_above: A residual with more elements than this waits in host memory.
    """

    def __init__(
        self,
        pieces: Pieces,
        inputs: Inputs,
        stages: Stages,
        axes: Axes,
        microbatches: int,
        *,
        seed: Sequence[Array] | None,
        for_gpu: bool,
        offload_above: int | None = None,
    ):
        self._pieces, self._inputs, self._stages, self._axes = pieces, inputs, stages, axes
        self._seed, self._for_gpu, self._offload_above = seed, for_gpu, offload_above
        self._table = jax.tree.map(jnp.asarray, timetable(stages, microbatches))
        self._ticks = microbatches * stages.per_device + stages.devices - 1
        self._device = lax.axis_index(axes)
        self._slots = [len(stages.held(kind)[0]) for kind in range(len(pieces.layers))]
        self._passes = []
        if seed is not None:
            self._passes = [Passes(piece, piece.writes) for piece in pieces.layers]
            self._ticks = self._table.stage.shape[1]

    def run(self) -> State:
        with jax.named_scope("pipeline"):
            return lax.fori_loop(0, self._ticks, self._tick, self._start())

    def _start(self) -> State:
        (first, layers, last, _), arrays = self._pieces, self._inputs.arrays
        stream = [jnp.zeros(x.shape, x.dtype) for x in first.results]
        sides = [
            [
                jnp.zeros((slots * self._stages.devices, *x.shape), x.dtype)
                for x in piece.results[len(stream) :]
            ]
            for piece, slots in zip(layers, self._slots, strict=True)
        ]
        message = Message(stream, sides)
        outputs = [_summand(jnp.zeros(x.shape, x.dtype)) for x in last.results]
        variables = {at: arrays[at] for piece in (*layers, last) for at in piece.writes}
        if self._seed is None:
            return State(message, outputs, variables, None, [], {})
        stash = [
            [self._buffer(self._stages.stash_size(kind), x) for x in passes.kept]
            for kind, passes in enumerate(self._passes)
        ]
        trained = {at for piece in (first, *layers, last) for at in piece.trained}
        gradients = {at: jnp.zeros_like(arrays[at]) for at in trained}
        backward = Message(only_floats(stream), list(map(only_floats, sides)))
        return State(message, outputs, variables, backward, stash, gradients)

    def _tick(self, tick: Array, state: State) -> State:
        table, replace = self._table, dataclasses.replace
        forward, backward = (
            _Turn(
                *(x[half, tick, self._device] for x in (table.stage, table.microbatch, table.stash))
            )
            for half in (FORWARD, BACKWARD)
        )
        # Each send has a half to travel in, since nothing in that half reads what it brings.
        returning = jax.tree.map(lambda x: shift(x, self._axes, -1), state.backward)
        state = _once("stage_first_forward", self._first_forward, forward, 0, state)
        state = self._through_layers(FORWARD, self._layer_forward, forward, state)
        returning, leaving = _awaited_after(returning, state.forward)
        arriving = jax.tree.map(lambda x: shift(x, self._axes, 1), leaving)
        state = replace(state, forward=leaving, backward=returning)
        # The last stage takes a micro-batch back in the tick in which it took it forward.
        state = _once("stage_last", self._last, forward, len(self._stages.split) - 1, state)
        if self._seed is not None:
            state = self._through_layers(BACKWARD, self._layer_backward, backward, state)
            state = _once("stage_first_backward", self._first_backward, backward, 0, state)
        arriving, returning = _awaited_after(arriving, state.backward)
        return replace(state, forward=arriving, backward=returning)

    def _through_layers(self, half: int, one_layer: Callable, turn: _Turn, state: State) -> State:
        table, kinds = self._table, list(range(len(self._pieces.layers)))

        def in_order(count: Array, name: str, fn: Callable, state: State) -> State:
            def body(index: Array, state: State) -> State:
                return fn(index if half == FORWARD else count - 1 - index, state)

            return _repeated(name, count, body, state)

        def one_repeat(repeat: Any, state: State) -> State:
            for kind in kinds if half == FORWARD else kinds[::-1]:

                def layer(index: Array, state: State, kind: int = kind) -> State:
                    place = table.starts[turn.stage, repeat, kind] + index
                    slot = table.slots[turn.stage, kind] + place
                    return one_layer(kind, turn.microbatch, slot, turn.stash[kind, place], state)

                name = f"stage_{'forward' if half == FORWARD else 'backward'}_{kind}"
                state = in_order(table.counts[turn.stage, repeat, kind], name, layer, state)
            return state

        if table.counts.shape[1] == 1:
            return one_repeat(0, state)
        return in_order(table.repeats[turn.stage], "stage_pattern", one_repeat, state)

    def _operands(self, piece: Piece, microbatch: Array, state: State, slot: Any = 0) -> Operands:
        inputs = self._inputs
        held = {**inputs.arrays, **self._pieces.constants, **state.variables}
        rows = dict.fromkeys(inputs.batched, microbatch) | dict.fromkeys(inputs.owners, slot)
        return {at: _row(held[at], rows[at]) if at in rows else held[at] for at in piece.reads}

    def _first_forward(self, microbatch: Array, state: State) -> State:
        piece = self._pieces.first
        stream, _ = piece(self._operands(piece, microbatch, state), [])
        return dataclasses.replace(state, forward=state.forward._replace(stream=stream))

    def _layer_forward(
        self, kind: int, microbatch: Array, slot: Array, place: Array, state: State
    ) -> State:
        piece, (stream, sides), stash = self._pieces.layers[kind], state.forward, state.stash
        operands = self._operands(piece, microbatch, state, slot)
        if self._seed is None:
            results, changed = piece(operands, stream)
        else:
            (results, changed), kept = self._passes[kind].forward(operands, stream)
            pairs = zip(stash[kind], kept, strict=True)
            stash = _replaced(stash, kind, [_with_row(*pair, place) for pair in pairs])
        row, own = self._device * self._slots[kind] + slot, results[len(stream) :]
        filled = [_with_row(*pair, row) for pair in zip(sides[kind], own, strict=True)]
        changed = {at: _with_row(state.variables[at], x, slot) for at, x in changed.items()}
        message = Message(results[: len(stream)], _replaced(sides, kind, filled))
        return dataclasses.replace(
            state, forward=message, stash=stash, variables=state.variables | changed
        )

    def _last(self, microbatch: Array, state: State) -> State:
        piece, (stream, sides) = self._pieces.last, state.forward
        operands = self._operands(piece, microbatch, state)
        arriving = [*stream, *itertools.chain(*sides)]
        if self._seed is None:
            results, changed = piece(operands, arriving)
        else:
            totals, ((results, changed), found) = self._pulled(
                piece, operands, arriving, None, self._noise(microbatch, -2, 0), state
            )
            rest = iter(found[len(stream) :])
            message = Message(found[: len(stream)], [[next(rest) for _ in own] for own in sides])
            state = dataclasses.replace(state, backward=message, gradients=totals)
        outputs = [total + _summand(x) for total, x in zip(state.outputs, results, strict=True)]
        return dataclasses.replace(state, outputs=outputs, variables={**state.variables, **changed})

    def _layer_backward(
        self, kind: int, microbatch: Array, slot: Array, place: Array, state: State
    ) -> State:
        assert state.backward
        (stream, sides), totals = state.backward, dict(state.gradients)
        row = self._device * self._slots[kind] + slot
        gradients, stream = self._passes[kind].backward(
            self._operands(self._pieces.layers[kind], microbatch, state, slot),
            [_fetched(buffer, place) for buffer in state.stash[kind]],
            [*stream, *jax.tree.map(lambda x: _row(x, row), sides[kind])],
            for_gpu=self._for_gpu,
        )
        # XLA updates a slice in one kernel only if it sees one index, and no reshape on the way.
        noise, fixed = self._noise(microbatch, kind, slot), lax.optimization_barrier(slot)
        for at, gradient in gradients.items():
            if at in self._inputs.owners:
                total = lax.dynamic_index_in_dim(totals[at], fixed, allow_negative_indices=False)
                total = add_gradient(total, gradient[None], noise, _path(at))
                totals[at] = _with_row(totals[at], total, fixed)
            else:
                totals[at] = add_gradient(totals[at], gradient, noise, _path(at))
        return dataclasses.replace(state, backward=Message(stream, sides), gradients=totals)

    def _first_backward(self, microbatch: Array, state: State) -> State:
        """It keeps nothing: a lookup's gradient needs only the ids."""
        assert state.backward
        piece, noise = self._pieces.first, self._noise(microbatch, -1, 0)
        operands = self._operands(piece, microbatch, state)
        totals, _ = self._pulled(piece, operands, [], state.backward.stream, noise, state)
        return dataclasses.replace(state, gradients=totals)

    def _pulled(
        self,
        piece: Piece,
        operands: Operands,
        arriving: list[Any],
        cotangents: list[Any] | None,
        noise: Noise,
        state: State,
    ) -> tuple[dict[int, Array], Any]:
        """After both passes of a piece: the sums, its results, and the gradient of what arrived.

        With no `cotangents`, its first result is the loss.
        """

        def both() -> tuple[Operands, Any]:
            found, pull = piece.vjp(operands, arriving, 1 if cotangents is None else None)
            gradients, returned = pull(
                [jnp.ones_like(found[0][0])] if cotangents is None else cotangents
            )
            return gradients, (found, returned)

        def add(at: int, gradient: Array, total: Array, _: Any) -> Array:
            return add_gradient(total, gradient, noise, _path(at))

        folds = {at: Fold(functools.partial(add, at), state.gradients[at]) for at in piece.trained}
        totals, rest = call_folding(both, folds, for_gpu=self._for_gpu)
        return state.gradients | totals, rest

    def _noise(self, microbatch: Array, piece: int, slot: Any) -> Noise:
        return Noise(*self._seed or (), microbatch, piece + 2, slot)

    def _buffer(self, size: int, like: Any) -> Array:
        buffer = (lax.empty if self._for_gpu else jnp.zeros)((size, *like.shape), like.dtype)
        is_large = (
            self._offload_above is not None and math.prod(like.shape[-2:]) > self._offload_above
        )
        return jax.device_put(buffer, jax.memory.Space.Host) if is_large else buffer


def _awaited_after(sent: Any, made: Any) -> Any:
    """Both, so that the send ends only once the half that `made` came from has run beside it.

    With no barrier, XLA joins a tick's two sends into one, and moves it to where nothing hides it.
    Its scheduler goes back from the last barrier, and meets first whichever of the two is fewer
    operations away. That must be the send.
    """
    for _ in range(3):
        made = lax.optimization_barrier(made)
    return lax.optimization_barrier((sent, made))


def _repeated(
    name: str, count: Array, body: Callable[[Array, State], State], state: State
) -> State:
    with jax.named_scope(name):
        return lax.fori_loop(jnp.int32(0), count, body, state)


def _once(name: str, fn: Callable, turn: _Turn, stage: int, state: State) -> State:
    """`fn(microbatch, state)`, if it is the turn of `stage`."""
    count = (turn.stage == stage).astype(jnp.int32)
    # The counter is zero. Without it all of the body would be invariant, and could be hoisted.
    return _repeated(name, count, lambda zero, state: fn(turn.microbatch + zero, state), state)


def _row(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _is_on_host(x: Array) -> bool:
    return bool(jax.typeof(x).memory_space == jax.memory.Space.Host)


def _fetched(stack: Array, index: Array) -> Array:
    if not _is_on_host(stack):
        return _row(stack, index)
    return jax.device_put(_row(stack, index), jax.memory.Space.Device)


def _with_row(stack: Array, x: Array, index: Array) -> Array:
    x = jax.device_put(x, jax.memory.Space.Host) if _is_on_host(stack) else x
    return lax.dynamic_update_index_in_dim(stack, x, index, 0, allow_negative_indices=False)


def _replaced(items: list[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def _summand(x: Any) -> Array:
    """In the dtype that a sum of such arrays has."""
    x = jnp.asarray(x)
    return x.astype(wide_dtype(x.dtype))[None].sum(0)


def _path(position: int) -> tuple:
    return (jax.tree_util.SequenceKey(position),)
