"""An argument that was rounded before the call, and whose rounding the function magnifies.

A twin gets the same argument, and so cannot show this. It takes the argument's real values.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import PICKS, SAME_VALUES, SUMS
from jaxprec.audit.rules.common import Hit, is_scalar, number, source, stalls_at
from jaxprec.programs.dataflow import downstream, upstream

_MOVES = SAME_VALUES | PICKS
_LIMIT = 0.05


def find(graph: Graph) -> Iterator[Hit]:
    for given in graph.inputs:
        if given.is_narrow and not isinstance(given.value, jax.ShapeDtypeStruct | jax.core.Tracer):
            for node, error, effect in _magnified(given):
                if error > _LIMIT:
                    problem = f"{given.name} comes in as {given.dtype}, {effect}."
                    yield Hit(node.site, problem, f"Store {given.name} in FP32.", stored=given)


def _magnified(given: Node) -> Iterator[tuple[Node, float, str]]:
    def moves(node: Node) -> bool:
        return node.is_inexact and node.op in _MOVES

    for node in downstream(given, moves):
        if node.op == "sub" and number(node.inputs[0]) == 1:
            values, steps = _values(given)
            # Zeros and ones are a mask's.
            if given.size == 1 or (values.min(initial=1) > 0.5 and (values != 1).any()):
                error = float(np.median(steps / 2 / np.maximum(np.abs(1 - values), steps / 2)))
                effect = f"so close to 1 that 1 less it can be {error:.0%} wrong"
                yield node, error * (values.max(initial=0) <= 1), effect
        elif node.op == "sub" and _is_a_log_ratio(given, node):
            error = float(np.median(_values(given)[1])) / 2
            yield node, error, f"and the exponential of this difference can be {error:.0%} wrong"
        elif node.op == "convert_element_type" and node.dtype in (np.int32, np.uint32):
            values, _ = _values(given)
            if not (values % 1).any():
                limit = stalls_at(given.dtype)
                effect = f"which skips whole numbers above {limit:,}, and is used as integers"
                yield node, float(np.mean(np.abs(values) > limit)), effect


def _values(given: Node) -> tuple[np.ndarray, np.ndarray]:
    """Some of those that are finite, and the step from each to the next in their dtype."""
    values = np.asarray(given.value).ravel()[:: given.size // 4096 + 1].astype(float)
    values = finite if (finite := values[np.isfinite(values)]).size else np.zeros(1)
    return values, np.ldexp(float(jnp.finfo(given.dtype).eps), np.frexp(values)[1] - 1) * (
        values != 0
    )


def _is_a_log_ratio(given: Node, difference: Node) -> bool:
    """Whether it is `exp(other - given)`. A softmax subtracts a function of the same logits."""
    others = [x for x in difference.inputs if given not in upstream([x], lambda node: True)]
    if not others or is_scalar(others[0]) or source(others[0]).size != difference.size:
        return False
    passes = SAME_VALUES | SUMS | {"neg", "max", "min", "clamp", "select_n"}
    readers = downstream(difference, lambda node: node.op in passes)
    return any(node.op in ("exp", "expm1") for node in readers)
