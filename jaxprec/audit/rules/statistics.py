"""Softmax, losses and norm statistics that are computed narrow."""

from collections.abc import Iterator

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import ARITHMETIC, DEVICE_SUMS, PICKS, SAME_VALUES
from jaxprec.audit.rules.common import (
    Hit,
    first_narrow,
    is_scalar,
    is_square,
    narrow_dtype,
    number,
    spacing,
    stalls_at,
    unless_fine,
)
from jaxprec.programs.dataflow import between, downstream, upstream


def find_softmax(graph: Graph) -> Iterator[Hit]:
    found = set()
    for normaliser in graph.having("div", "log"):
        operand = normaliser.inputs[-1]
        after = upstream([operand], _is_normaliser)
        for total in (node for node in after if node.op == "reduce_sum"):
            before = upstream(total.inputs, _is_linear)
            powers = [node for node in before if node.op in ("exp", "exp2")]
            if not powers or not (narrow := first_narrow([*powers, total, operand])):
                continue
            found.add(normaliser)
            dtype = narrow_dtype(narrow)
            kind = "softmax" if normaliser.op == "div" else "log-sum-exp"
            problem = (
                f"A {kind} over {total.inputs[0].size // max(total.size, 1):,} values is computed "
                f"in {dtype}, whose steps are up to {spacing(dtype)} apart. Logits near 10 are off "
                f"by up to {8 / stalls_at(dtype):.2g}, and so is each log-probability."
            )
            fix = "Cast the logits to FP32 first, as jaxprec.cross_entropy does."
            yield unless_fine(
                Hit(narrow.site, problem, fix, _whole_softmax(powers)), dtype, normaliser
            )
    yield from _narrow_losses(graph, found)


def _whole_softmax(powers: list[Node]) -> Iterator[Node]:
    """From the shift by the largest logit to the last op that reads the normaliser."""
    shifts = [x for power in powers for x in power.inputs if x.op == "sub"]
    yield from shifts
    for first in (*shifts, *powers):
        yield from filter(_is_of_softmax, downstream(first, _is_of_softmax))


def _is_of_softmax(node: Node) -> bool:
    return _is_linear(node) or node.op in ("exp", "exp2", "log", "reduce_sum", "integer_pow")


def _narrow_losses(graph: Graph, reported: set[Node]) -> Iterator[Hit]:
    scalars = [node for node in graph.outputs if node.shape == () and node.is_inexact]

    def joins_scalars(node: Node) -> bool:
        return node.size == 1 and (node.op in ARITHMETIC | SAME_VALUES | DEVICE_SUMS)

    returned = dict.fromkeys(upstream(scalars, joins_scalars))
    for total in returned:
        if total.op != "reduce_sum" or total.size > 1 or total.inputs[0].size == 1:
            continue
        terms = list(
            upstream(total.inputs, lambda node: _is_linear(node) or node.op == "reduce_sum")
        )
        logarithms = [node for node in terms if node.op == "log"]
        result = [total, *(n for n in downstream(total, joins_scalars) if joins_scalars(n))]
        narrow = first_narrow([*logarithms, *(node for node in result if node in returned)])
        if narrow is not None and reported.isdisjoint(logarithms):
            dtype = narrow_dtype(narrow)
            problem = (
                f"A loss, or another total of {total.inputs[0].size:,} terms, is computed in "
                f"{dtype}, whose steps are up to {spacing(dtype)} apart. Smaller changes vanish."
            )
            fix = "Cast the model's output to FP32 before the loss."
            ops = between([narrow], [*terms, *result])
            yield Hit(
                narrow.site, problem, fix, ops, harm=None if logarithms else narrow, tolerance=0.01
            )


def find_variance(graph: Graph) -> Iterator[Hit]:
    for root in graph.having("rsqrt", "sqrt", "pow"):
        if root.op == "pow" and number(root.inputs[1]) not in (0.5, -0.5):
            continue
        after = dict.fromkeys(upstream(root.inputs[:1], _is_statistic))
        for total in after:
            if not (squares := _squares_in(total)):
                continue
            ops = [*squares, *between([total], after), root]
            if narrow := first_narrow(ops):
                dtype, count = narrow_dtype(narrow), total.inputs[0].size // max(total.size, 1)
                problem = (
                    f"The variance or norm of {count:,} values is computed in {dtype}, whose steps "
                    f"are up to {spacing(dtype)} apart. All of them are scaled by the same error."
                )
                fix = "Cast to FP32 before squaring, and narrow only the normalised result."
                terms = between(squares, upstream([total], lambda node: node not in squares))
                scaled = [
                    n for n in downstream(root, lambda n: n.op in SAME_VALUES) if _is_linear(n)
                ]
                yield unless_fine(
                    Hit(narrow.site, problem, fix, [*ops, *terms, *scaled]), dtype, root
                )
                break


def _is_linear(node: Node) -> bool:
    return node.is_inexact and (node.op in SAME_VALUES or node.op in PICKS or node.op in ARITHMETIC)


def _is_normaliser(node: Node) -> bool:
    """A step between a sum and its use. One that goes by tiles rescales it in a loop."""
    return node.op != "div" and (_is_linear(node) or node.op in DEVICE_SUMS or node.op == "carry")


def _is_statistic(node: Node) -> bool:
    """A step between a sum and its root, such as taking the mean or adding epsilon."""
    if node.op in ("mul", "div"):
        return any(map(is_scalar, node.inputs))
    return _is_linear(node) or node.op in DEVICE_SUMS


def _squares_in(total: Node) -> list[Node]:
    if total.op == "dot_general":
        return [total] if is_square(total) else []
    if total.op != "reduce_sum":
        return []
    terms = upstream(
        total.inputs, lambda n: n.op in SAME_VALUES or n.op in ("select_n", "real", "add")
    )
    return [node for node in terms if node.is_inexact and is_square(node)]
