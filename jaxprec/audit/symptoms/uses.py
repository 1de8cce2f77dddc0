"""Errors on the way: in what a matmul, a sum or a lookup reads, and in a program's choices."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import CONTRACTIONS, ELEMENTWISE
from jaxprec.audit.report import describe_error
from jaxprec.audit.rules.common import is_square, source
from jaxprec.audit.symptoms.limits import SMALL, Judge, Symptom, certain, limit_of
from jaxprec.audit.twin.lockstep import RESULT, Readings
from jaxprec.audit.twin.ops import Op
from jaxprec.audit.twin.pairs import OF_RANGE, Cause, Tally
from jaxprec.programs.dataflow import upstream


def of_uses(
    judge: Judge, graph: Graph, readings: Readings, wrong: Sequence[Node]
) -> Iterator[Symptom]:
    """`wrong` are the outputs whose error is not small."""
    matters = set(upstream(wrong, lambda node: True))
    # A wrong value is cleared only by an array that comes out right: a loss hides too much.
    is_seen = set(upstream((node for node in graph.outputs if node.size > 1), lambda node: True))
    is_in_a_stream = functools.cache(lambda op: _adds_a_branch(graph.by_key.get(op.key)))
    for (key, at), tally in readings.consumed.items():
        user, error = graph.by_key.get(key), tally.difference.relative
        if user is None or tally.difference.is_only_noise:
            continue
        if at == RESULT:
            yield from _of_a_choice(user, tally)
        elif error > SMALL and (user in matters or user not in is_seen):
            operand = user.inputs[at]
            limit = functools.partial(_limit, is_in_a_stream, operand, tally.is_gradient)
            for found in judge(operand, "", error, tally.shares, limit):
                what = f"an operand of {user.op} at {_place(user)}"
                yield found._replace(text=describe_error(what, error))


def _limit(
    is_in_a_stream: Callable[[Op], bool], operand: Node, is_gradient: bool, cause: Cause
) -> float:
    limit = limit_of(cause, is_gradient)
    if cause.kind in OF_RANGE or math.isinf(limit):
        return limit
    # Squaring doubles an error, and the norm's root will halve it again.
    limit *= 2 if is_square(source(operand)) else 1
    # A trained model writes a few huge activations to its stream, and later takes them off again.
    return limit * 3 if is_in_a_stream(cause.op) else limit


def _adds_a_branch(total: Node | None) -> bool:
    """Whether it is `x + layer(x)`."""

    def is_made_of(branch: Node, stream: Node) -> bool:
        last = upstream([branch], lambda node: node.op in ELEMENTWISE and node is not stream)
        layers = (node for node in last if node.op in CONTRACTIONS)
        return stream in upstream(layers, lambda node: node.op != "carry")

    if total is None or total.op != "add":
        return False
    return is_made_of(*total.inputs) or is_made_of(*total.inputs[::-1])


def _of_a_choice(choice: Node, tally: Tally) -> Iterator[Symptom]:
    """Others are judged by what comes of them. These have no near ties to excuse them."""
    wrong = tally.difference.relative**2
    is_many = wrong > 0.25 and tally.difference.error * choice.size > 4
    kinds = ("whole", "random") if is_many else ("whole",)
    fresh = (c for c, share in tally.shares.items() if share > 0.3 and not c.is_noise)
    if causes := [cause for cause in fresh if cause.kind in kinds]:
        fraction = tally.difference.error / tally.count
        text = f"{100 * fraction:.2g}% of the results of {choice.op} at {_place(choice)} are wrong"
        yield certain(choice, text, fraction, causes)


def of_endless_loops(graph: Graph, readings: Readings) -> Iterator[Symptom]:
    results = {node.key: node for node in graph.having("branch")}
    for loop, verdict in readings.endless.items():
        if node := results.get(loop.key):
            known = (cause for cause in verdict.shares if cause.op)
            cause = max(known, key=verdict.shares.__getitem__, default=Cause(loop, "flip"))
            yield certain(node, f"the loop at {_place(node)} does not end", math.inf, [cause])


def _place(node: Node) -> str:
    frame = node.site.users
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"
