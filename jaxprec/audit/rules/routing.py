"""Top-k over scores that were narrowed."""

from collections.abc import Iterator

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import CONTRACTIONS, ELEMENTWISE
from jaxprec.audit.rules.common import Hit, first_narrow, narrow_dtype, number, source, spacing
from jaxprec.programs.dataflow import upstream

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
        history = list(upstream([scores], _keeps_ties))
        if narrow := first_narrow(history):
            dtype = narrow_dtype(narrow)
            problem = (
                f"A choice among {scores.shape[-1]:,} scores follows their rounding to {dtype}. "
                f"Scores within {spacing(dtype)} of each other can tie, and the first then wins."
            )
            made = [node for node in history if node.is_narrow and number(node) is None]
            stored = next((node for node in made if node.op == "input"), None)
            hit = Hit(choice.site, problem, _FIX, [*history, choice], stored)
            # Scores that come in narrow, as a model's logits do for sampling, lose nothing here.
            is_given = all(source(node) is stored for node in made) and not any(
                node.op in CONTRACTIONS for node in history
            )
            yield hit._replace(harm=choice) if is_given else hit


def _keeps_ties(node: Node) -> bool:
    return node.is_inexact and (node.op in ELEMENTWISE or node.op == "top_k")
