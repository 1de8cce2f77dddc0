"""Changing what a traced function's scans do with their stacked outputs.

Differentiating a scan over layers makes two: one stacks what the layers keep, and the other their
gradients. JAX fills each stack with zeros first, and copies each slice into it. Whatever is done
with a gradient has to wait for the whole loop, and read the stack again.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxprec.programs.exchange_order import GemmsFirst
from jaxprec.programs.replay import bind, replay

_SMALLEST_UNFILLED = 2**16
_SHORTEST_LAGGING = 5
"""In a scan this long, a fold runs a slice late. A layer's dw comes last, with nothing after it."""


@dataclasses.dataclass(frozen=True)
class Fold:
    """`fn(result, other, index)`, in place of a result. It must treat each layer of a stack alike.

    Attributes:
      other: Of the result's shape, or None.
      where: "in scan" calls `fn` on each slice and its index, if the result is a scan's output and
        nothing else reads it. A long scan does that a slice late, but for "at once".
        "in place" also overwrites `other`. Else the index is 0.
    """

    fn: Callable[[Array, Any, Any], Array]
    other: Array | None = None
    where: Literal["outside", "in scan", "at once", "in place"] = "outside"


def call_folding(
    fn: Callable[[], tuple[Any, Any]], folds: Any, *, for_gpu: bool
) -> tuple[Any, Any]:
    """`fn()`, with the tree `folds` applied to the first of its two results.

    Args:
      for_gpu: Whether large stacks start as memory that nothing has written, and exchanges of
        tokens are given GEMMs to run beside.
    """
    listed: list[Fold] = jax.tree.leaves(folds)
    done: set[int] = set()
    if for_gpu or any(fold.where != "outside" for fold in listed):
        program, shapes = jax.make_jaxpr(fn, return_shape=True)()
        results, done = _run(program, listed, for_gpu)
        first, second = jax.tree.unflatten(jax.tree.structure(shapes), results)
    else:
        first, second = fn()
    pairs = enumerate(zip(jax.tree.leaves(first), listed, strict=True))
    folded = [x if at in done else fold.fn(x, fold.other, 0) for at, (x, fold) in pairs]
    return jax.tree.unflatten(jax.tree.structure(first), folded), second


def _run(program: Any, folds: Sequence[Fold], for_gpu: bool) -> tuple[list[Any], set[int]]:
    """The program's results, and the positions of those that a scan has folded."""
    jaxpr, done = program.jaxpr, set[int]()
    reads = _count_reads(jaxpr)
    positions = {
        x: at
        for at, (x, fold) in enumerate(zip(jaxpr.outvars, folds, strict=False))
        if fold.where != "outside" and isinstance(x, core.Var) and reads[x] == 1
    }

    def other(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        is_backward = for_gpu and equation.params.get("differentiated")
        return (GemmsFirst() if is_backward else bind)(equation, inputs)

    def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        stacks = _stacks(equation)
        own = [folds[positions[x]] if x in positions else None for x in stacks]
        empty = [for_gpu and _is_worth_leaving_empty(x.aval) for x in stacks]
        done.update(positions[x] for x in stacks if x in positions)
        return (
            _scan(equation, inputs, own, empty, for_gpu)
            if any(own + empty)
            else other(equation, inputs)
        )

    return replay(program, [], apply), done


def _count_reads(jaxpr: Any) -> collections.Counter:
    operands = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    return collections.Counter(x for x in operands if isinstance(x, core.Var))


def _origins(jaxpr: Any) -> dict[Any, Any]:
    """For a value that was only named, or rounded to its own dtype as a remat does, the first."""
    origins: dict[Any, Any] = {}
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "reduce_precision":
            info = jnp.finfo(equation.invars[0].aval.dtype)
            name = (
                "name"
                if params == {"exponent_bits": info.nexp, "mantissa_bits": info.nmant}
                else name
            )
        if name == "name" and isinstance(source := equation.invars[0], core.Var):
            origins[equation.outvars[0]] = origins.get(source, source)
    return origins


def _stacks(equation: Any) -> list[Any]:
    """A scan's stacked outputs. They come last."""
    is_plain = all(isinstance(x.aval, jax.core.ShapedArray) for x in equation.invars)
    if equation.primitive.name != "scan" or not is_plain:
        return []
    pairs = zip(equation.outvars, equation.params["jaxpr"].out_avals, strict=True)
    return [outer for outer, inner in pairs if outer.aval.ndim > inner.ndim]


def _is_worth_leaving_empty(stack: Any) -> bool:
    on_device = stack.memory_space == jax.memory.Space.Device
    return (
        on_device and jnp.issubdtype(stack.dtype, jnp.number) and stack.size >= _SMALLEST_UNFILLED
    )


def _reread(body: Any, carried: int, stacks: Sequence[int]) -> dict[Any, int]:
    """The values that go into these stacks and that the body uses too, each with its stack.

    Read back from there, one needs no copy: XLA points its writer and its readers at the slice.
    """
    origins, uses = _origins(body), collections.Counter[Any]()
    for x, count in _count_reads(body).items():
        uses[origins.get(x, x)] += count
    uses.subtract(origins.values())
    outputs = {at: x for at in stacks if isinstance(x := body.outvars[carried + at], core.Var)}
    return {first: at for at, x in outputs.items() if uses[first := origins.get(x, x)] > 1}


def _scan(
    equation: Any,
    inputs: list[Any],
    folds: Sequence[Fold | None],
    empty: Sequence[bool],
    for_gpu: bool,
) -> list[Any]:
    body, options = equation.params["jaxpr"], equation.params
    length, reverse = options["length"], options["reverse"]
    pairs = zip(equation.invars, body.in_avals, strict=True)
    carried = len(equation.outvars) - len(folds)
    first_sliced = sum(outer.aval.ndim == inner.ndim for outer, inner in pairs)
    constants = inputs[: first_sliced - carried]
    start = inputs[len(constants) : first_sliced]
    stacks = [x.aval for x in equation.outvars[carried:]]
    # The stacks that this loop carries and writes itself, and the operands of the other folds.
    buffers, others, waiting = (dict[int, Any]() for _ in range(3))
    for at, (fold, stack) in enumerate(zip(folds, stacks, strict=True)):
        if fold and fold.where == "in scan" and length >= _SHORTEST_LAGGING:
            waiting[at] = jnp.zeros(stack.shape[1:], stack.dtype)
            result = jax.eval_shape(functools.partial(_late, fold), waiting[at], 0)
            buffers[at] = lax.empty((length, *result.shape), result.dtype)
        elif fold:
            (buffers if fold.where == "in place" else others)[at] = fold.other
        elif empty[at]:
            buffers[at] = lax.empty(stack.shape, stack.dtype)

    shared = _reread(body.jaxpr, carried, [at for at in buffers if not folds[at]])

    def step(state: tuple, slices: tuple) -> tuple[tuple, dict[int, Array]]:
        (count, carry, buffers, waiting), (xs, others, position) = state, slices
        index, written = length - 1 - count if reverse else count, {}

        def read(stack: Array, index: Array) -> Array:
            return lax.dynamic_index_in_dim(stack, index, allow_negative_indices=False)

        def write(at: int, y: Array, index: Array) -> None:
            written[at] = lax.dynamic_update_index_in_dim(
                buffers[at], y, index, 0, allow_negative_indices=False
            )

        def store(variable: Any, y: Any) -> Any:
            if variable not in shared:
                return y
            write(shared[variable], y, index)
            # Or XLA would see that this is `y`.
            return read(lax.optimization_barrier(written[shared[variable]]), index)[0]

        apply = GemmsFirst() if for_gpu and reverse else bind
        results, ys = replay(body, [*constants, *carry, *xs], apply, store), {}
        # XLA updates a slice in one kernel only if it sees one index, not the same sum twice. It
        # fails on a barrier in an index that it could work out from the count.
        fixed = lax.optimization_barrier(position)
        for at, (fold, y) in enumerate(zip(folds, results[carried:], strict=True)):
            if fold and at in waiting:
                # The first time, what this writes is nothing, and is overwritten the next.
                before = jnp.clip(index + (1 if reverse else -1), 0, length - 1)
                write(at, _late(fold, waiting[at], before), before)
                waiting = waiting | {at: y}
            elif fold and at in buffers:
                # Nor may the slice be reshaped on the way.
                y = fold.fn(y[None], read(buffers[at], fixed), index)
            elif fold:
                y = fold.fn(y, others[at], index)
            if at not in buffers:
                ys[at] = y
            elif at not in written:
                write(at, y, fixed if fold else index)
        return (count + 1, results[:carried], written, waiting), ys

    positions = lax.optimization_barrier(jnp.arange(length, dtype=jnp.int32))
    state, slices = (
        (jnp.int32(0), start, buffers, waiting),
        (inputs[first_sliced:], others, positions),
    )
    (_, end, written, waiting), ys = lax.scan(
        step, state, slices, length, reverse, options["unroll"]
    )
    last = 0 if reverse else length - 1
    for at, fold in enumerate(folds):
        if fold and at in waiting:
            y = _late(fold, waiting[at], last)
            written[at] = lax.dynamic_update_index_in_dim(written[at], y, last, 0)
    return [*end, *((written | ys)[at] for at in range(len(folds)))]


def _late(fold: Fold, y: Array, index: Any) -> Array:
    other = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), fold.other)
    return fold.fn(y, other, index)
