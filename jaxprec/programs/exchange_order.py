"""Putting a backward pass's GEMMs beside its exchanges of tokens.

The shared expert's gradients are traced just before the tokens go out, and the routed experts' dw
just before they come back. XLA's scheduler knows no sizes, and spends both on hiding small gathers.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxprec.programs.compiler import equations
from jaxprec.programs.replay import bind, replay

_EXCHANGE = re.compile(r"te_ep_(dispatch|combine)|ragged_all_to_all")
_GEMM = re.compile(r"gemm|dot_general|ffi_call|pallas_call|mpmd_map")
_EPILOGUE = {"mul", "convert_element_type"}


class GemmsFirst:
    """For `replay`: nothing reads what an exchange brings until the GEMMs before it are done."""

    def __init__(self) -> None:
        self._products: list[Any] = []

    def __call__(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        names = [x.primitive.name for x in (equation, *_inside(equation))]
        if not any(map(_EXCHANGE.search, names)):
            results = bind(equation, inputs)
            if any(map(_GEMM.search, names)):
                self._products += results[:1]
            elif equation.primitive.name in _EPILOGUE:
                # A second reader of the bare product would keep XLA from scaling it in the GEMM.
                self._products = [
                    results[0] if any(x is product for x in inputs) else product
                    for product in self._products
                ]
            return results
        if equation.params.get("differentiated"):
            # A remat's backward pass.
            body = equation.params["jaxpr"]
            new = jax.make_jaxpr(lambda *inputs: replay(body, inputs, GemmsFirst()))(*inputs)
            return bind(equation, inputs, jaxpr=body if new.consts else new.jaxpr)
        products, self._products = self._products, []
        return lax.optimization_barrier((bind(equation, inputs), products))[0]


def _inside(equation: Any) -> list[Any]:
    return [x for inner in core.jaxprs_in_params(equation.params) for x in equations(inner)]
