"""Whether a loss can be taken over a few rows of a batch at a time, and then added up.

Its program is traced for a batch and for one twice as large, and `row_flow` compares the two.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from jaxprec.programs.kernel_calls import noting_calls
from jaxprec.sharding.row_flow import Body, differ
from jaxprec.sharding.row_rules import Kind, Mixing, Value, row_dims

NAMES_AN_AXIS = Mixing("it names an axis of the mesh")


def find_mixing(
    fn: Callable, fixed: Any, batch: Any, gradient: Callable | None = None
) -> Mixing | None:
    """The surest reason, if there is any, why `fn` cannot be run on groups of the batch's rows.

    Args:
      fn: `(fixed, rows) -> (sums, state)`. The groups' sums must add up to the batch's, and
        every group must give the batch's state.
      gradient: Like `fn`. It is judged too if `fn` has a backward pass of its author's own.
    """

    def trace(times: int) -> tuple[Any, Any]:
        rows = jax.tree.map(lambda x: _shaped(x, (times * x.shape[0], *x.shape[1:])), batch)
        return jax.make_jaxpr(fn, return_shape=True)(jax.tree.map(_shaped, fixed), rows)

    try:
        with noting_calls():  # No call of these sizes will run, so none needs checking.
            (program, (sums, _)), (twin, _) = trace(1), trace(2)
    except Exception as error:  # One that is not about the size comes again in the step itself.
        if isinstance(error, NameError) and "unbound axis name" in str(error):
            return NAMES_AN_AXIS
        return Mixing("it cannot be traced for another number of rows")
    body = Body.of(program.jaxpr)
    if unlike := body.pair_with(Body.of(twin.jaxpr)):
        return unlike
    inputs = [Value(Kind.FIXED)] * len(jax.tree.leaves(fixed))
    inputs += [Value(Kind.DATA)] * len(jax.tree.leaves(batch))
    results = body.run(inputs, 2 * jax.tree.leaves(batch)[0].shape[0])

    found: list[Mixing] = []
    if any(map(row_dims, program.jaxpr.constvars, twin.jaxpr.constvars)):
        found.append(Mixing("it has a constant with a value for each row"))
    names = [
        jax.tree_util.keystr(at[-1:], simple=True) for at, _ in jax.tree.leaves_with_path(sums)
    ]
    outputs = zip(results, program.jaxpr.outvars, twin.jaxpr.outvars, strict=True)
    for name, (value, own, other) in itertools.zip_longest(names, outputs):
        kind = Kind.COUNT if differ(own, other) else value.kind
        found += value.mixings
        if name is None and kind > Kind.FIXED:
            found.append(Mixing("it changes a variable by what is in the batch"))
        elif name is not None and row_dims(own, other):
            found.append(Mixing(f"its output {name!r} has a value for each row"))
        elif name is not None and kind == Kind.FIXED:
            found.append(Mixing(f"its output {name!r} is no sum over rows", "", True))
    if gradient and any(op.has_authors_gradient for op in body.judged()):
        found += filter(None, [find_mixing(gradient, fixed, batch)])
    return max(found, key=lambda mixing: mixing.is_certain, default=None)


def _shaped(x: Any, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)
