"""Autocast as a lifted transform of a bound module's method."""

from collections.abc import Callable
from typing import Any

from flax.core import lift
from flax.linen import transforms

from jaxprec.convert import own_code, report
from jaxprec.convert.exemptions import Rule
from jaxprec.errors import JaxprecError
from jaxprec.programs import marks


def under_autocast(method: Callable, rule_of: Callable[[Any], Rule]) -> Callable:
    def marked(module: Any, /, *args: Any, **options: Any) -> Any:
        """`method` may be a plain function, which no interceptor sees."""
        with marks.marked_as(rule_of(module)):
            return method(module, *args, **options)

    def wrapper(module: Any, /, *args: Any, **options: Any) -> Any:
        try:
            return _traced(marked, module, args, options)
        except own_code.UntraceableError as failure:
            error: Any = failure.__cause__
        if isinstance(error, JaxprecError):
            raise error
        # If the error is not the trace's doing, it comes again.
        result = method(module, *args, **options)
        report.warn_of_untraced(module, getattr(method, "__name__", "apply"), error)
        return result

    return wrapper


def _traced(method: Callable, module: Any, args: tuple, options: dict) -> Any:
    """On a copy, as `linen.remat` runs it, so that a bound module keeps no tracer."""
    scopes, *inputs = transforms.get_module_scopes(module, args, options)

    def packed(make_scopes: Callable, repack: Callable, variables: tuple, rngs: tuple) -> Any:
        def on_a_copy(params: Any, others: tuple) -> Any:
            state, rngs, args, options = others
            scopes = make_scopes((params, state), rngs)
            copy, args, options = transforms.set_module_scopes(module, args, options, scopes)
            object.__setattr__(copy, "_state", module._state.export())
            return method(copy, *args, **options), repack(scopes)

        params, state = variables
        others = state, rngs, *inputs
        return own_code.under_autocast(on_a_copy, params, others, inputs, own_code.Tracing())

    return lift.pack(packed, ("params", True), (True,), (True,))(scopes)
