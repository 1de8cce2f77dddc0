"""A call with any pytrees and NNX modules, as a program of arrays."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxprec.errors import InputError

Weights = int | str | Sequence[int | str]
"""An argument's position or keyword, or several."""


class Call:
    """Traces `fn(*args, **kwargs)`. Whatever is no array is held fixed.

    Attributes:
      inputs: The program's.
      weights: The path of each input that is a weight, by its position.
    """

    def __init__(self, fn: Callable, args: tuple, kwargs: dict[str, Any], weights: Weights):
        self._fn = fn
        chosen = _chosen(weights, fn, args, kwargs)
        pairs, self._tree = jax.tree.flatten_with_path((args, kwargs), is_leaf=_is_nnx)
        self._leaves = [leaf for _, leaf in pairs]
        # Split as one graph, so that what the modules share stays shared.
        self._objects = [leaf for leaf in self._leaves if _is_nnx(leaf)]
        self._graph, state = nnx.split(self._objects, graph=True)
        homes = [_keys(path) for path, leaf in pairs if _is_nnx(leaf)]
        self._arrays = _Arrays(([None if _is_nnx(x) else x for x in self._leaves], state))
        self.inputs = self._arrays.values

        paths = [_keys(path) for path, leaf in pairs if _is_array(leaf)]
        for path, variable in jax.tree.leaves_with_path(state, is_leaf=_is_nnx):
            at, *inner = _keys(path)
            is_activation = isinstance(variable, nnx.Cache | nnx.Intermediate)
            count = sum(map(_is_array, jax.tree.leaves(variable)))
            paths += [() if is_activation else (*homes[at], *inner)] * count
        self.weights = {
            at: _name(path[1:] if len(chosen) > 1 and path[0] else path[2:])
            for at, path in enumerate(paths)
            if path[:2] in chosen
        }
        self.program = jax.make_jaxpr(self._flat)(*self.inputs)

    def _flat(self, *inputs: Any) -> list[Any]:
        plain, state = self._arrays.restore(inputs)
        objects = nnx.merge(self._graph, state, copy=True)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}
        fresh = iter(objects)
        leaves = [
            next(fresh) if _is_nnx(old) else x for old, x in zip(self._leaves, plain, strict=True)
        ]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        result = self._fn(*args, **kwargs)
        changed = [
            (path, x)
            for path, x in nnx.to_flat_state(nnx.state(objects, graph=True))
            if [*map(id, jax.tree.leaves(x))] != [*map(id, before.get(path, [x]))]
        ]
        self._results = _Arrays((result, nnx.from_flat_state(changed)))
        return self._results.values

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The function's result. What it changed in the modules is changed in the caller's."""
        result, changed = self._results.restore(outputs)
        for at, state in changed.items():
            nnx.update(self._objects[at], state)
        return result


class _Arrays:
    """Those in a pytree, and how to put others in their places."""

    def __init__(self, tree: Any):
        self._leaves, self._tree = jax.tree.flatten(tree)
        self.values = [x for x in self._leaves if _is_array(x)]

    def restore(self, values: Sequence[Any]) -> Any:
        new = iter(values)
        leaves = [next(new) if _is_array(x) else x for x in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)


def holds_weights(fn: Callable) -> bool:
    """Whether it is a model, or a model's method, in place of a function that takes one."""
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, jax.tree_util.Partial):
        return False
    return isinstance(owner, nnx.Module) or any(map(_is_array, jax.tree.leaves(owner)))


def _chosen(
    weights: Weights, fn: Callable, args: tuple, kwargs: dict[str, Any]
) -> set[tuple[int, int | str]]:
    """As keys of `(args, kwargs)`. A parameter may be passed the other way than it was named."""
    chosen: set[tuple[int, int | str]] = set()
    for one in [weights] if isinstance(weights, int | str) else weights:
        if isinstance(one, int) and -len(args) <= one < len(args):
            chosen.add((0, one % len(args)))
        elif one in kwargs:
            chosen.add((1, one))
        elif one in (names := _parameters(fn))[: len(args)]:
            chosen.add((0, names.index(one)))
        elif isinstance(one, int) and 0 <= one < len(names) and names[one] in kwargs:
            chosen.add((1, names[one]))
        else:
            raise InputError(
                f"weights={weights!r} must give the position or the keyword of an argument, but "
                f"this call has {len(args)} by position and the keywords {list(kwargs)}."
            )
    return chosen


def _parameters(fn: Callable) -> list[Any]:
    parameters = inspect.signature(fn).parameters.values()
    return [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | jax.Ref | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_nnx(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _keys(path: Sequence[Any]) -> tuple[Any, ...]:
    fields = ("key", "idx", "name")
    return tuple(next((getattr(k, f) for f in fields if hasattr(k, f)), k) for k in path)


def _name(path: Sequence[Any]) -> str:
    # Linen's collection is no part of a module's path.
    return "/".join(map(str, path)).removeprefix("params/")
