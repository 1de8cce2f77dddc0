"""Tracing a traced program again, with changes. Each equation keeps its source line and scopes."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util

Apply = Callable[[Any, list[Any]], Sequence[Any]]
"""From an equation and its inputs to its results."""


def bind(equation: Any, inputs: list[Any], **changes: Any) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params({**equation.params, **changes}))
    return results if primitive.multiple_results else [results]


def replay(
    program: Any,
    inputs: Sequence[Any],
    apply: Apply = bind,
    store: Callable[[Any, Any], Any] = lambda variable, value: value,
) -> list[Any]:
    """A jaxpr's results. Whatever reads a variable gets what `store` made of its value."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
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
