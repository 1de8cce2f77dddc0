"""Letting dead-code elimination reach into a kernel with several results.

Under `jax.checkpoint`, the forward pass needs a quantizer's one layout, and its second run only the
other. XLA keeps a custom call whole if any of its results is used.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

Wanted = tuple[bool, ...]

_pruned_p = Primitive("jaxprec_pruned")
_pruned_p.multiple_results = True


def with_unused_results_pruned(fn: Callable, wanted: Wanted, *operands: Any) -> tuple[Any, ...]:
    """`fn(wanted, *operands)`, called at last with only the results wanted that have a use.

    `fn` is hashable, and gives one pytree for each of `wanted`, or None where that is false. The
    operands all vary over the same `shard_map` axes, as the results will. There is no gradient.
    """
    arrays, tree = jax.tree.flatten(operands)
    results = _pruned_p.bind(*arrays, fn=fn, wanted=wanted, tree=tree)
    shapes = _shapes(fn, wanted, tree, *map(jax.typeof, arrays))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _call(*arrays: Any, fn: Callable, wanted: Wanted, tree: Any) -> list[Any]:
    return jax.tree.leaves(fn(wanted, *jax.tree.unflatten(tree, arrays)))


def _shapes(fn: Callable, wanted: Wanted, tree: Any, *avals: Any) -> Any:
    plain = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    return jax.eval_shape(_bound(fn, wanted), *jax.tree.unflatten(tree, plain))


@functools.cache
def _bound(fn: Callable, wanted: Wanted) -> Callable:
    """One object, so that JAX traces it once."""
    return functools.partial(fn, wanted)


def _abstract_eval(*avals: Any, fn: Callable, wanted: Wanted, tree: Any) -> list[Any]:
    like = avals[0]
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    shapes = jax.tree.leaves(_shapes(fn, wanted, tree, *avals))
    return [like.update(shape=y.shape, dtype=y.dtype, sharding=whole) for y in shapes]


def _prune(used: Sequence[bool], _live_inputs: Any, eqn: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    fn, wanted, tree = (eqn.params[key] for key in ("fn", "wanted", "tree"))
    shapes = _shapes(fn, wanted, tree, *(x.aval for x in eqn.invars))
    owners = [index for index, own in enumerate(shapes) for _ in jax.tree.leaves(own)]
    needed = {owner for owner, is_used in zip(owners, used, strict=True) if is_used}
    kept = [x for x, owner in zip(eqn.outvars, owners, strict=True) if owner in needed]
    params = {**eqn.params, "wanted": tuple(index in needed for index in range(len(wanted)))}
    return [True] * len(eqn.invars), eqn.replace(outvars=kept, params=params)


def _batch(_: Any, arrays: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    def each(slices: Sequence[Any]) -> list[Any]:
        own = (x if part is None else part for x, part in zip(arrays, slices, strict=True))
        return _pruned_p.bind(*own, **params)

    if all(dim is None for dim in dims):
        results = each(dims)
        return results, [None] * len(results)
    moved = zip(arrays, dims, strict=True)
    results = lax.map(each, [None if d is None else jax.numpy.moveaxis(x, d, 0) for x, d in moved])
    return results, [0] * len(results)


_pruned_p.def_impl(jax.jit(_call, static_argnames=("fn", "wanted", "tree")))
_pruned_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_pruned_p, mlir.lower_fun(_call, multiple_results=True))
partial_eval.dce_rules[_pruned_p] = _prune
batching.fancy_primitive_batchers[_pruned_p] = _batch
