"""Top-k over scores that were narrowed."""

from collections.abc import Iterator

from jaxprec.audit.graph import Graph, Node, upstream
from jaxprec.audit.primitives import ELEMENTWISE
from jaxprec.audit.rules.common import Hit, first_narrow, narrow_dtype, source, spacing

_FIX = (
    "Compute the router's matmul with an FP32 result, and keep its scores and any bias in FP32. "
    "Widening the scores afterwards does not separate those that have tied."
)


def find(graph: Graph) -> Iterator[Hit]:
    for choice in graph.having("top_k", "approx_top_k", "sort"):
        if choice.op == "sort" and source(choice.inputs[choice.index]).op != "iota":
            continue
        scores = choice.inputs[0]
        if not scores.is_inexact or choice.is_inexact:
            continue
        if narrow := first_narrow(upstream([scores], _keeps_ties)):
            dtype = narrow_dtype(narrow)
            problem = (
                f"A choice among {scores.shape[-1]:,} scores follows their rounding to {dtype}. "
                f"Scores within {spacing(dtype)} of each other can tie, and the first then wins."
            )
            yield Hit(choice.site, problem, _FIX)


def _keeps_ties(node: Node) -> bool:
    return node.is_inexact and (node.op in ELEMENTWISE or node.op == "top_k")
