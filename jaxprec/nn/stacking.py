"""Finding the patterns that repeat in a model's stacks, and joining each into one run to scan."""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxprec.nn.stack import Run, Stack
from jaxprec.nn.staged import Staged
from jaxprec.parallel.schedule import Stages


def stack_runs(model: nnx.Module) -> None:
    """Replace, in place, each repeating pattern of layers in the model's stacks by one scan."""
    tied = _holders_of_ties(model)
    for path, stack in _outermost_stacks(model):
        if stack.scan:
            entries = stack.entries
            alone = {index for index in range(len(entries)) if (*path, index) in tied}
            stack.refill(_rolled(entries, _kinds(entries, alone)))


def unstack_runs(model: nnx.Module) -> None:
    """Undo `stack_runs` and `stage_layers`."""
    for _, stack in _outermost_stacks(model):
        stack.refill(_unrolled(stack.entries))


def largest_stack(model: nnx.Module) -> tuple[tuple, Stack] | None:
    """By its parameters, with its path."""

    def size(found: tuple[tuple, Stack]) -> int:
        return sum(x.size for x in jax.tree.leaves(nnx.state(found[1], nnx.Param)))

    return max((x for x in _outermost_stacks(model) if len(x[1])), key=size, default=None)


def stack_at(model: nnx.Module, path: tuple) -> Stack:
    return dict(_outermost_stacks(model))[path]


def stage_kinds(model: nnx.Module, path: tuple) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the stack at `path`: each layer's kind, from 0, and the kinds that cannot be stacked."""
    layers, tied = list(stack_at(model, path)), _holders_of_ties(model)
    alone = [index for index in range(len(layers)) if (*path, index) in tied]
    firsts = _kinds(layers, alone)
    kinds = tuple(map(sorted(set(firsts)).index, firsts))
    return kinds, tuple(kinds[index] for index in alone)


def stage_layers(model: nnx.Module, path: tuple, stages: Stages) -> Staged:
    """Replace, in place, the layers of the stack at `path` by a stack of each kind."""
    stack, (_, tied) = stack_at(model, path), stage_kinds(model, path)
    body, rows = [], []
    for kind in range(max(stages.kinds) + 1):
        rows.append(tuple(itertools.chain(*stages.held(kind))))
        # A slot that a device never reads can hold any layer.
        first = stages.kinds.index(kind)
        layers = [[stack[first if index is None else index]] for index in rows[-1]]
        body.append(stack[first] if kind in tied else _joined(layers).body[0])
    stack.refill([staged := Staged(nnx.List(body), tuple(rows), tied)])
    return staged


def _holders_of_ties(model: nnx.Module) -> set[tuple]:
    """Stacking copies, which would untie a variable that a layer shares with anything else."""
    paths = itertools.chain(*nnx.find_duplicates(model))
    return {path[:end] for path in paths for end in range(len(path) + 1)}


def _outermost_stacks(model: nnx.Module) -> list[tuple[tuple, Stack]]:
    stacks = {path: node for path, node in nnx.iter_modules(model) if isinstance(node, Stack)}
    nested = [path for path in stacks if any(path[:end] in stacks for end in range(len(path)))]
    return [(path, stack) for path, stack in stacks.items() if path not in nested]


def _kinds(layers: list[nnx.Module], alone: Collection[int]) -> list[int]:
    """A number for each layer, which it shares with those that it can be stacked with."""

    def structure(index: int) -> Any:
        if index in alone:
            return index
        graphdef, state = nnx.split(layers[index])
        leaves, treedef = jax.tree.flatten(state)
        return graphdef, treedef, [jax.typeof(leaf) for leaf in leaves]

    structures = [structure(index) for index in range(len(layers))]
    return [structures.index(own) for own in structures]


def _rolled(layers: list[nnx.Module], kinds: list[int]) -> list[nnx.Module]:
    """Take the repeat that saves the most layers first, and then look around it.

    Not inside it: nested scans would copy all that the layers keep once for each level.
    """
    saved, start, period, repeats = max(
        _repeats(kinds), key=lambda found: found[0], default=(0,) * 4
    )
    if not saved:
        return layers
    end = start + period * repeats
    run = _joined([layers[at : at + period] for at in range(start, end, period)])
    return [*_rolled(layers[:start], kinds[:start]), run, *_rolled(layers[end:], kinds[end:])]


def _repeats(kinds: list[int]) -> Iterator[tuple[int, ...]]:
    for period in range(1, len(kinds) // 2 + 1):
        at = 0
        for same, run in itertools.groupby(map(operator.eq, kinds, kinds[period:])):
            length = len(list(run))
            if same:
                yield length // period * period, at, period, length // period + 1
            at += length


def _unrolled(entries: Iterable[nnx.Module]) -> list[nnx.Module]:
    def layers(entry: nnx.Module) -> list[nnx.Module]:
        if isinstance(entry, Staged):
            return _unstaged(entry)
        return _unstacked(entry) if isinstance(entry, Run) else [entry]

    return list(itertools.chain(*map(layers, entries)))


def _unstaged(staged: Staged) -> list[nnx.Module]:
    layers: dict[int, nnx.Module] = {}
    for kind, (layer, rows) in enumerate(zip(staged.body, staged.rows, strict=True)):
        run = Run(nnx.List([layer]), len(rows))
        own = [layer] * len(rows) if kind in staged.tied else _unstacked(run)
        layers |= {index: x for index, x in zip(rows, own, strict=True) if index is not None}
    return [layers[index] for index in sorted(layers)]


def _joined(repeats: Sequence[list[nnx.Module]]) -> Run:
    bodies = [nnx.List(repeat) for repeat in repeats]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(nnx.state, bodies))
    return Run(nnx.merge(nnx.graphdef(bodies[0]), stacked), len(repeats))


def _unstacked(run: Run) -> list[nnx.Module]:
    graphdef, state = nnx.split(run.body)
    # XLA would bake a plain index into the kernels that read each layer, and share none.
    indices = [lax.optimization_barrier(np.uint32(index)) for index in range(run.length)]
    states = [jax.tree.map(lambda x, at=at: _pick(x, at), state) for at in indices]
    return [entry for own in states for entry in nnx.merge(graphdef, own)]


def _pick(stacked: Array, index: Array) -> Array:
    layer = lax.dynamic_index_in_dim(stacked, index, keepdims=False, allow_negative_indices=False)
    return _apart(layer)


@jax.jit
def _apart(x: Array) -> Array:
    """For a GPU, XLA would merge the readers of one stack into large kernels, no two alike."""
    return lax.platform_dependent(x, cpu=lambda x: x, default=lax.optimization_barrier)
