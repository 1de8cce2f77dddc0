"""The programs inside an equation. Versions of JAX store them in different ways."""

from collections.abc import Sequence
from typing import Any

CALLS = {
    **dict.fromkeys(["jit", "remat2"], "jaxpr"),
    **dict.fromkeys(["call", "closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}
"""The primitives that run a body once on their operands, each with the parameter that holds it."""


def body_of(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def constants_of(program: Any) -> Sequence[Any]:
    return getattr(program, "consts", ())


def scan_counts(equation: Any) -> tuple[int, int]:
    """Its fixed operands and its carried ones."""
    body = body_of(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ((len(getattr(v.aval, "shape", ())) for v in side) for side in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried
