"""Tracing a traced program again, with changes. Each equation keeps its source line and scopes."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util

from jaxprec.programs.bodies import body_of, constants_of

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
    *,
    inlined: bool = False,
) -> list[Any]:
    """A jaxpr's results. Whatever reads a variable gets what `store` made of its value.

    The equations of an `inlined` one take the source line of its call.
    """
    jaxpr = body_of(program)
    known = dict(zip(jaxpr.constvars, constants_of(program), strict=True))
    known |= {x: store(x, value) for x, value in zip(jaxpr.invars, inputs, strict=True)}
    scopes = source_info_util.current_name_stack()
    call = source_info_util.current().traceback if inlined else None

    def read(x: Any) -> Any:
        return x.val if isinstance(x, core.Literal) else known[x]

    for equation in jaxpr.eqns:
        source = equation.source_info
        names = scopes + source.name_stack
        with source_info_util.user_context(call or source.traceback, name_stack=names):
            with equation.ctx.manager:
                results = apply(equation, [*map(read, equation.invars)])
            known |= {x: store(x, y) for x, y in zip(equation.outvars, results, strict=True)}
    return [*map(read, jaxpr.outvars)]
