"""How much error is too much. A sound program has much of some kinds, and none of others."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.rules.updates import forgets, is_stochastic, path_of
from jaxprec.audit.sites import place_of
from jaxprec.audit.twin.pairs import OF_RANGE, Cause, Shares

SMALL = 0.02
LIMIT = 0.05
"""Some thirty roundings to BF16. A sound program has a few between two matmuls."""
OWN_LIMITS = {"quantization": 0.25, "flip": 0.1, "random": 0.04}
_INTO_A_GRADIENT, _IN_A_GRADIENT = 0.08, 0.15
"""A backward pass takes differences, as softmax's does, which magnify each rounding."""


class Symptom(NamedTuple):
    """An error that is too large.

    Attributes:
      node: Where it shows.
      causes: How many times over its limit each alone would be, squared. The worst is first.
      sizes: The error that each cause alone makes.
      state: The argument of which `node` is the update.
    """

    node: Node
    text: str
    error: float
    causes: Shares
    sizes: Shares
    state: Node | None = None


def certain(node: Node, text: str, error: float, causes: Sequence[Cause]) -> Symptom:
    return Symptom(node, text, error, dict.fromkeys(causes, 1.0), dict.fromkeys(causes, 1.0))


def fresh_error(relative: float, shares: Shares) -> float:
    """What is not the noise of earlier matmuls."""
    fresh = sum(share for cause, share in shares.items() if cause.op and not cause.is_noise)
    return relative * math.sqrt(fresh) if fresh else 0.0


def limit_of(cause: Cause, is_gradient: bool, noise: float = math.inf) -> float:
    """`noise` is the limit for that of BF16 matmuls. FP8 ones have five times as much."""
    if cause.kind in OF_RANGE:
        return LIMIT
    if cause.is_noise:
        return noise * (5 if cause.kind == "quantization" else 1)
    limit = OWN_LIMITS.get(cause.kind, LIMIT)
    if is_gradient and cause.kind != "serial":
        return max(limit, _IN_A_GRADIENT if cause.op.in_gradient else _INTO_A_GRADIENT)
    return limit


def places_on(path: Iterable[Node]) -> set[tuple]:
    """Of its ops, and of the constants that they read."""
    nodes = (x for node in path for x in (node, *node.inputs) if x is node or x.size == 1)
    return {place_of(node.origin) for node in nodes if node.origin}


class Judge:
    """Gives a symptom if an error's causes, each against its own limit, are too much together."""

    def __init__(self, graph: Graph, feedback: Mapping[int, int]):
        states = [(graph.inputs[old], graph.outputs[new]) for new, old in feedback.items()]
        states += [(carry, carry.inputs[1]) for carry in graph.having("carry")]
        paths = ((old, new, path_of(old, new)) for old, new in states if old.is_narrow)
        # Under a steady gradient, a first moment settles a few percent off, and no further.
        self._bounded = {x for path in paths if forgets(*path) for x in places_on(path[2])}
        self._is_stochastic = functools.cache(
            lambda op: op.key in graph.by_key and is_stochastic(graph.by_key[op.key])
        )

    def __call__(
        self, node: Node, text: str, error: float, shares: Shares, limit: Callable[[Cause], float]
    ) -> Iterator[Symptom]:
        size = min(error, 1e3)
        scores = {c: share * (size / limit(c)) ** 2 for c, share in shares.items() if c.op}
        if sum(scores.values()) < 1:
            return
        scores = {
            cause: score / (4 if place_of(cause.op.origin) in self._bounded else 1)
            for cause, score in scores.items()
            if score and not self._is_stochastic(cause.op)
        }
        # Shares are estimates, so a sliver of a large error proves nothing.
        if sum(scores.values()) >= 1 and sum(shares[cause] for cause in scores) >= 0.1:
            ranked = dict(sorted(scores.items(), key=lambda item: -item[1]))
            sizes = {c: size * math.sqrt(share) for c, share in shares.items() if c.op}
            yield Symptom(node, text, error, ranked, sizes)
