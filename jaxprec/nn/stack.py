"""A sequence of layers that a training step can scan."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxprec.errors import check_choice
from jaxprec.ops.linear import PRODUCT_NAME

Remat = Literal["none", "keep_matmuls", "full"]
_SAVED = {
    "keep_matmuls": jax.checkpoint_policies.save_only_these_names(PRODUCT_NAME),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Stack(nnx.List):
    """Layers applied in turn, each as `layer(x, *shared)`.

    Parameters are stored per layer. In a training step's working copy, each run of layers with
    equal structure and precision is stacked and scanned, so it compiles once.

    Args:
      scan: Whether the step scans. Layers that are scanned must keep x's shape and dtype.
      remat: What each layer computes again in the backward pass instead of keeping it: nothing
        ("none"), all but its dense products ("keep_matmuls"), or everything ("full").
    """

    def __init__(self, layers: Iterable[nnx.Module], *, scan: bool = True, remat: Remat = "none"):
        check_choice("remat", remat, ("none", *_SAVED))
        super().__init__(layers)
        self.scan = scan
        self.remat = remat

    def __call__(self, x: Any, *shared: Any) -> Any:
        return self._apply(lambda layer, x: (layer(x, *shared), None), x)[0]

    def with_side_outputs(self, x: Any, *shared: Any) -> tuple[Any, list[Any]]:
        """For layers that return `(x, side)`: the last x, and each layer's side output."""
        return self._apply(lambda layer, x: layer(x, *shared), x)

    def _apply(self, call: Callable[[Any, Any], tuple[Any, Any]], x: Any) -> tuple[Any, list[Any]]:
        sides = []
        for entry in self:
            if isinstance(entry, _Run):
                x, side = self._trace(call, entry.layer, x, length=entry.length)
                sides += _unstack(side, entry.length)
            else:
                x, side = call(entry, x) if self.remat == "none" else self._trace(call, entry, x)
                sides.append(side)
        return x, sides

    def _trace(
        self, call: Callable, layer: nnx.Module, x: Any, length: int | None = None
    ) -> tuple[Any, Any]:
        """`call(layer, x)` as a pure function, which remat and scan need."""
        graphdef, (params, state) = nnx.graphdef(layer), nnx.state(layer, nnx.Param, ...)

        def pure(x: Any, variables: tuple[nnx.State, nnx.State]) -> tuple[Any, Any]:
            layer = nnx.merge(graphdef, *variables, copy=True)
            x, side = call(layer, x)
            return x, (side, nnx.state(layer, nnx.Not(nnx.Param)))

        if self.remat != "none":
            pure = jax.checkpoint(pure, policy=_SAVED[self.remat], prevent_cse=length is None)
        if length is None:
            x, (side, state) = pure(x, (params, state))
        else:
            x, (side, state) = lax.scan(pure, x, (params, state), length=length)
        nnx.update(layer, state)
        return x, side


class _Run(nnx.Module):
    """Equal layers as one, with a leading axis on every variable."""

    def __init__(self, layers: Sequence[nnx.Module]):
        states = [nnx.state(layer) for layer in layers]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        self.layer = nnx.merge(nnx.graphdef(layers[0]), stacked)
        self.length = len(layers)

    def layers(self) -> list[nnx.Module]:
        graphdef, state = nnx.split(self.layer)
        return [nnx.merge(graphdef, part) for part in _unstack(state, self.length)]


def stack_runs(model: nnx.Module) -> None:
    """Replace, in place, each run of equal layers in the model's stacks by one scanned layer."""
    # Stacking copies, which would untie a variable that a layer shares with anything else.
    tied = {
        path[:end]
        for paths in nnx.find_duplicates(model)
        for path in paths
        for end in range(len(path) + 1)
    }
    for path, stack in _outermost_stacks(model):
        if stack.scan:
            alone = {index for index in range(len(stack)) if (*path, index) in tied}
            runs = _equal_runs(list(stack), alone)
            _refill(stack, [run[0] if len(run) == 1 else _Run(run) for run in runs])


def unstack_runs(model: nnx.Module) -> None:
    """Undo `stack_runs`."""
    for _, stack in _outermost_stacks(model):
        runs = [entry.layers() if isinstance(entry, _Run) else [entry] for entry in stack]
        _refill(stack, [layer for run in runs for layer in run])


def _outermost_stacks(model: nnx.Module) -> list[tuple[tuple, Stack]]:
    stacks = {path: node for path, node in nnx.iter_modules(model) if isinstance(node, Stack)}
    nested = [path for path in stacks if any(path[:end] in stacks for end in range(len(path)))]
    return [(path, stack) for path, stack in stacks.items() if path not in nested]


def _equal_runs(layers: list[nnx.Module], alone: Collection[int]) -> list[list[nnx.Module]]:
    def structure(index: int) -> Any:
        if index in alone:
            return index
        graphdef, state = nnx.split(layers[index])
        leaves, treedef = jax.tree.flatten(state)
        return graphdef, treedef, [jax.typeof(leaf) for leaf in leaves]

    runs = itertools.groupby(range(len(layers)), structure)
    return [[layers[index] for index in run] for _, run in runs]


def _refill(stack: Stack, entries: list[nnx.Module]) -> None:
    stack.clear()
    stack.extend(entries)


def _unstack(tree: Any, length: int) -> list[Any]:
    leaves, treedef = jax.tree.flatten(tree)
    columns: list[Sequence[Array]] = [jnp.unstack(leaf) for leaf in leaves]
    return [
        jax.tree.unflatten(treedef, [column[index] for column in columns])
        for index in range(length)
    ]
