"""A cast to FP8 that can overflow."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import ELEMENTWISE, PICKS, SAME_VALUES
from jaxprec.audit.rules.common import Hit, number, source, values
from jaxprec.programs.dataflow import upstream

Range = tuple[float, float]
_UNIT = {"tanh", "logistic", "sin", "cos", "erf", "sign"}


def find(graph: Graph) -> Iterator[Hit]:
    for cast in graph.having("convert_element_type"):
        if not cast.dtype.name.startswith("float8_e") or "e8m0" in cast.dtype.name:
            continue
        largest = float(jnp.finfo(cast.dtype).max)
        if max(map(abs, _range(cast.inputs[0]))) <= largest or _is_scaled_to_fit(cast.inputs[0]):
            continue
        result = "NaN" if np.isnan(np.float32(1e30).astype(cast.dtype)) else "infinity"
        problem = (
            f"Nothing bounds the {cast.size:,} values that are cast to {cast.dtype}. The cast does "
            f"not saturate: a value a little past {largest:g} becomes {result}."
        )
        fix = f"Clip to ±{largest:g} first, or use a format's quantize, such as jaxprec.fp8's."
        yield Hit(cast.site, problem, fix, [cast], harm=cast, tolerance=1.0)


def _range(node: Node, depth: int = 0) -> Range:
    limits = _limits(node)
    if depth > 16:
        return limits
    if (known := values(node)) is not None and known.size:
        return float(known.min()), float(known.max())
    if node.op in _UNIT:
        return -1, 1
    operands = node.inputs
    if node.op in ("select_n", "gather", "dynamic_slice"):
        operands = operands[1:] if node.op == "select_n" else operands[:1]
    if node.op not in SAME_VALUES | PICKS | {"min", "max", "clamp", "neg", "mul"}:
        return limits
    lows, highs = zip(*(_range(operand, depth + 1) for operand in operands), strict=True)
    match node.op:
        case "min" | "max":
            pick = min if node.op == "min" else max
            return pick(lows), pick(highs)
        case "clamp":
            return max(lows[:2]), min(highs[1:])
        case "neg":
            return -highs[0], -lows[0]
        case "mul":
            bound = math.prod(max(abs(a), abs(b)) for a, b in zip(lows, highs, strict=True))
            return -bound, bound
    return max(min(lows), limits[0]), min(max(highs), limits[1])


def _limits(node: Node) -> Range:
    if node.dtype == bool:
        return 0, 1
    info = jnp.finfo(node.dtype) if node.is_inexact else jnp.iinfo(node.dtype)
    return float(info.min), float(info.max)


def _is_scaled_to_fit(node: Node) -> bool:
    """Whether it is a tensor over a scale from that tensor's own maximum, or a softmax."""
    node = source(node)
    if node.op not in ("mul", "div"):
        return False
    for tensor, scale in (node.inputs, node.inputs[::-1]):
        history = list(upstream([scale], lambda n: n.op in ELEMENTWISE))
        # Rounded down to a power of two, a scale leaves the largest values out of range.
        if any(step.op == "floor" for step in history):
            return False
        kinds = ("reduce_max", "reduce_sum") if source(tensor).op == "exp" else ("reduce_max",)
        measured = (source(n.inputs[0], SAME_VALUES | {"abs"}) for n in history if n.op in kinds)
        if source(tensor) in measured or (number(scale) is not None and _is_scaled_to_fit(tensor)):
            return True
    return False
