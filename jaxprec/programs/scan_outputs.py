"""Changing what a traced function's scans do with their stacked outputs.

Differentiating a scan over layers makes two: one stacks what the layers keep, and the other their
gradients. JAX fills each stack with zeros first, and copies each slice into it. Whatever is done
with a gradient has to wait for the whole loop, and read the stack again.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core, source_info_util

_SMALLEST_UNFILLED = 2**16


@dataclasses.dataclass(frozen=True)
class Fold:
    """`fn(result, other, index)`, in place of a result. It must treat each layer of a stack alike.

    Attributes:
      other: Of the result's shape, or None.
      where: "in scan" calls `fn` on each slice and its index, if the result is a scan's output and
        nothing else reads it. "in place" also overwrites `other`. Else the index is 0.
    """

    fn: Callable[[Array, Any, Any], Array]
    other: Array | None = None
    where: Literal["outside", "in scan", "in place"] = "outside"


def call_folding(
    fn: Callable[[], tuple[Any, Any]], folds: Any, *, unfilled: bool
) -> tuple[Any, Any]:
    """`fn()`, with the tree `folds` applied to the first of its two results.

    Args:
      unfilled: Whether large stacks start as memory that nothing has written.
    """
    listed: list[Fold] = jax.tree.leaves(folds)
    done: set[int] = set()
    if unfilled or any(fold.where != "outside" for fold in listed):
        program, shapes = jax.make_jaxpr(fn, return_shape=True)()
        results, done = _run(program, listed, unfilled)
        first, second = jax.tree.unflatten(jax.tree.structure(shapes), results)
    else:
        first, second = fn()
    pairs = enumerate(zip(jax.tree.leaves(first), listed, strict=True))
    folded = [x if at in done else fold.fn(x, fold.other, 0) for at, (x, fold) in pairs]
    return jax.tree.unflatten(jax.tree.structure(first), folded), second


def _run(program: Any, folds: Sequence[Fold], unfilled: bool) -> tuple[list[Any], set[int]]:
    """The program's results, and the positions of those that a scan has folded."""
    jaxpr, done = program.jaxpr, set()
    reads = _count_reads(jaxpr)
    positions = {
        x: at
        for at, (x, fold) in enumerate(zip(jaxpr.outvars, folds, strict=False))
        if fold.where != "outside" and isinstance(x, core.Var) and reads[x] == 1
    }

    def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        stacks = _stacks(equation)
        own = [folds[positions[x]] if x in positions else None for x in stacks]
        empty = [unfilled and _is_worth_leaving_empty(x.aval) for x in stacks]
        done.update(positions[x] for x in stacks if x in positions)
        return _scan(equation, inputs, own, empty) if any(own + empty) else _bind(equation, inputs)

    return _evaluate(program, [], apply, lambda _, value: value), done


def _count_reads(jaxpr: Any) -> collections.Counter:
    operands = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    return collections.Counter(x for x in operands if isinstance(x, core.Var))


def _evaluate(program: Any, inputs: Sequence[Any], apply: Callable, store: Callable) -> list[Any]:
    """`apply(equation, inputs)` gives the results, and readers get `store(variable, result)`."""
    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.constvars, program.consts, strict=True))
    known |= {x: store(x, value) for x, value in zip(jaxpr.invars, inputs, strict=True)}

    def read(x: Any) -> Any:
        return x.val if isinstance(x, core.Literal) else known[x]

    for equation in jaxpr.eqns:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names):
            with equation.ctx.manager:
                results = apply(equation, [*map(read, equation.invars)])
            known |= {x: store(x, y) for x, y in zip(equation.outvars, results, strict=True)}
    return [*map(read, jaxpr.outvars)]


def _bind(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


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


def _scan(
    equation: Any, inputs: list[Any], folds: Sequence[Fold | None], empty: Sequence[bool]
) -> list[Any]:
    body, options = equation.params["jaxpr"], equation.params
    length, reverse = options["length"], options["reverse"]
    pairs = zip(equation.invars, body.in_avals, strict=True)
    carried = len(equation.outvars) - len(folds)
    first_sliced = sum(outer.aval.ndim == inner.ndim for outer, inner in pairs)
    constants, start = (
        inputs[: first_sliced - carried],
        inputs[first_sliced - carried : first_sliced],
    )
    # The stacks that this loop carries and writes itself, and the operands of the other folds.
    buffers, others = {}, {}
    for at, (fold, stack) in enumerate(zip(folds, equation.outvars[carried:], strict=True)):
        if fold:
            (buffers if fold.where == "in place" else others)[at] = fold.other
        elif empty[at]:
            buffers[at] = lax.empty(stack.aval.shape, stack.aval.dtype)

    outputs = [x if isinstance(x, core.Var) else None for x in body.jaxpr.outvars[carried:]]
    reread = {x for x, count in _count_reads(body.jaxpr).items() if count > 1}
    # What the body itself goes on to use. Read back from the stack, it needs no copy there: XLA
    # points the kernels that write and read it at the slice.
    shared = {outputs[at]: at for at in buffers if not folds[at] and outputs[at] in reread}

    def step(state: tuple, slices: tuple) -> tuple[tuple, dict[int, Array]]:
        (count, carry, buffers), (xs, others) = state, slices
        index, written = length - 1 - count if reverse else count, {}

        def read(stack: Array) -> Array:
            return lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)

        def write(at: int, y: Array) -> None:
            written[at] = lax.dynamic_update_index_in_dim(
                buffers[at], y, index, 0, allow_negative_indices=False
            )

        def store(variable: Any, y: Any) -> Any:
            if variable not in shared:
                return y
            write(shared[variable], y)
            # Or XLA would see that this is `y`.
            return read(lax.optimization_barrier(written[shared[variable]]))

        results, ys = _evaluate(body, [*constants, *carry, *xs], _bind, store), {}
        for at, (fold, y) in enumerate(zip(folds, results[carried:], strict=True)):
            if fold:
                y = fold.fn(y, read(buffers[at]) if at in buffers else others[at], index)
            if at not in buffers:
                ys[at] = y
            elif at not in written:
                write(at, y)
        return (count + 1, results[:carried], written), ys

    state, slices = (jnp.int32(0), start, buffers), (inputs[first_sliced:], others)
    (_, end, written), ys = lax.scan(step, state, slices, length, reverse, options["unroll"])
    return [*end, *((written | ys)[at] for at in range(len(folds)))]
