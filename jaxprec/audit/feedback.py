"""Which of a function's outputs are its next call's inputs."""

import itertools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxprec.audit.tracing import Traced
from jaxprec.errors import InputError


def trace_with_feedback(fn: Callable, args: Sequence[Any]) -> tuple[Traced, dict[int, int]]:
    """The traced function, and for each output that is state, the input that it becomes."""
    traced = Traced(fn, args)
    names = _successors(traced)
    # A count that starts as a Python number would otherwise be the same in every call.
    counts = {
        old
        for new, old in names.items()
        if isinstance(value := traced.arguments[old], int | float) and traced.results[new] != value
    }
    if counts:
        leaves = (jnp.asarray(x) if name in counts else x for name, x in traced.arguments.items())
        traced = Traced(fn, jax.tree.unflatten(jax.tree.structure(tuple(args)), leaves))
    inputs = {name: at for at, name in enumerate(traced.input_names)}
    becomes = {at: names.get(name, name) for at, name in enumerate(traced.output_names)}
    feedback = {at: inputs[name] for at, name in becomes.items() if name in inputs}
    if not feedback:
        raise InputError(
            "With steps, the result is fed back as the first argument, so it must have the same "
            f"arrays, alone or as the first of a tuple. That has {_listed(traced, 'args/0')}, and "
            f"the result has {_listed(traced, 'result')}."
        )
    for output, at in feedback.items():
        old, new = traced.program.in_avals[at], traced.program.out_avals[output]
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise InputError(
                f"With steps, state must keep its shape and dtype, but {traced.input_names[at]} is "
                f"{old.str_short()} and comes back as {new.str_short()}. Change one of them."
            )
    return traced, feedback


def _successors(traced: Traced) -> dict[str, str]:
    """By name, the argument that each leaf of the result replaces."""
    avals = _avals(traced)

    def paired(result: str, argument: str) -> dict[str, str]:
        new, old = _below(result, traced.results), _below(argument, traced.arguments)
        shapes = [[getattr(avals.get(x), "shape", ()) for x in names] for names in (new, old)]
        return dict(zip(new, old, strict=True)) if shapes[0] == shapes[1] else {}

    if whole := paired("result", "args/0"):
        return whole
    pairs = paired("result/0", "args/0")
    # An optimizer's state may follow the parameters. A bare array there may be anything.
    for at in itertools.count(1):
        more = paired(f"result/{at}", f"args/{at}")
        is_alike = all(
            new.removeprefix("result") == old.removeprefix("args") for new, old in more.items()
        )
        if not (pairs and more and is_alike) or f"result/{at}" in more:
            break
        pairs |= more
    return pairs


def _avals(traced: Traced) -> dict[str, Any]:
    inputs = dict(zip(traced.input_names, traced.program.in_avals, strict=True))
    return inputs | dict(zip(traced.output_names, traced.program.out_avals, strict=True))


def _below(root: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f"{name}/".startswith(f"{root}/")]


def _listed(traced: Traced, root: str) -> str:
    avals = _avals(traced)
    shapes = ", ".join(avals[name].str_short() for name in _below(root, avals))
    return textwrap.shorten(shapes, 200) or "none"
