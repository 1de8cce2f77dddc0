"""Which of the errors that a run measured are faults.

An error counts where it is used: in a result, a matmul, a sum or a lookup. Each of its causes has a
limit of its own, since a sound program has much of some kinds and none of others.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxprec.audit.graph import Graph, Node, between, upstream
from jaxprec.audit.measured import Run, steps_of_state
from jaxprec.audit.primitives import CONTRACTIONS, ELEMENTWISE, SAME_VALUES, SUMS
from jaxprec.audit.report import describe_error
from jaxprec.audit.rules import updates
from jaxprec.audit.rules.common import source
from jaxprec.audit.twin.host import to_host
from jaxprec.audit.twin.lockstep import RESULT
from jaxprec.audit.twin.ops import Op
from jaxprec.audit.twin.pairs import (
    OF_RANGE,
    Cause,
    Pair,
    Shares,
    counted,
    differ,
    is_inexact,
    sample,
)

_LIMIT = 0.05
"""Some thirty roundings to BF16. A sound program has a few between two matmuls."""
_LIMITS = {"quantization": 0.25, "flip": 0.1, "random": 0.08}
_IN_A_GRADIENT = 0.15
"""A backward pass takes differences, as softmax's does, which magnify each rounding."""
_NOISE, _NOISE_IN_A_GRADIENT = 0.1, 0.5
_CHANGE, _ONE_CHANGE, _A_BRANCH = 0.1, 0.25, 0.5
"""Of an update's change: a known update, any other sum, and a residual branch."""
_SMALL = 0.02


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


def fresh_error(relative: float, shares: Shares) -> float:
    """What is not the noise of earlier matmuls."""
    fresh = sum(share for cause, share in shares.items() if cause.op and not cause.is_noise)
    return relative * math.sqrt(fresh) if fresh else 0.0


def _limit(cause: Cause, is_gradient: bool, noise: float = math.inf) -> float:
    if cause.kind in OF_RANGE:
        return _LIMIT
    if cause.is_noise:
        return noise * (5 if cause.kind == "quantization" else 1)
    least = _IN_A_GRADIENT if is_gradient and cause.kind != "serial" else 0
    return max(_LIMITS.get(cause.kind, _LIMIT), least)


def _certain(node: Node, text: str, error: float, causes: Sequence[Cause]) -> Symptom:
    return Symptom(node, text, error, dict.fromkeys(causes, 1.0), dict.fromkeys(causes, 1.0))


class Symptoms:
    """Iterate over it.

    Attributes:
      only_noise: The outputs that are zero but for rounding, and are small beside the others.
    """

    def __init__(self, graph: Graph, run: Run, names: Sequence[str], known_updates: set[Node]):
        self._graph, self._run, self._known_updates = graph, run, known_updates
        outputs = zip(names, graph.outputs, run.outputs, run.errors, strict=True)
        self._outputs = [output for output in outputs if not math.isnan(output[3])]
        sizes = {name: _norm(pair) for name, _, pair, _ in self._outputs if is_inexact(pair.own)}
        self._sizes, largest = sizes, max(sizes.values(), default=0)
        self.only_noise = {
            name
            for name, _, pair, _ in self._outputs
            if pair.difference.is_only_noise
            and not pair.broken
            and (
                pair.is_gradient or math.sqrt(pair.difference.error * pair.own.size) < largest / 16
            )
        }
        self._largest_gradient = max(
            (sizes.get(name, 0) for name, _, pair, _ in self._outputs if pair.is_gradient),
            default=0,
        )
        self._wrong: list[Node] = []
        self._is_stochastic = functools.cache(
            lambda op: op.key in graph.by_key and updates.is_stochastic(graph.by_key[op.key])
        )

    def __iter__(self) -> Iterator[Symptom]:
        for name, node, pair, error in self._outputs:
            if name not in self.only_noise:
                if error >= (_SMALL if is_inexact(pair.own) else 1e-30):
                    self._wrong.append(node)
                yield from map(self._of_state, self._of_an_output(name, node, pair, error))
        yield from self._on_the_way()
        for loop, verdict in self._run.readings.endless.items():
            causes = sorted(verdict.shares, key=verdict.shares.__getitem__, reverse=True)
            causes = [cause for cause in causes if cause.op][:1] or [Cause(loop, "flip")]
            for node in [n for n in self._graph.having("branch") if n.key == loop.key][:1]:
                yield _certain(node, f"the loop at {_place(node)} does not end", math.inf, causes)

    def _of_state(self, symptom: Symptom) -> Symptom:
        """Notes the argument, if the error was born between it and its value in the next call."""
        born = {cause.op.key for cause in symptom.causes}
        for output, at in self._run.feedback.items():
            if (new := self._graph.outputs[output]) is symptom.node and symptom.state is None:
                path = updates.path_of(old := self._graph.inputs[at], new)
                symptom = symptom._replace(state=old if born & {n.key for n in path} else None)
        return symptom

    def _judge(
        self, node: Node, text: str, error: float, shares: Shares, limit: Callable[[Cause], float]
    ) -> Iterator[Symptom]:
        size = min(error, 1e3)
        scores = {c: share * (size / limit(c)) ** 2 for c, share in shares.items() if c.op}
        if sum(scores.values()) < 1:
            return
        scores = {c: x for c, x in scores.items() if x and not self._is_stochastic(c.op)}
        # Shares are estimates, so a sliver of a large error proves nothing.
        if sum(scores.values()) >= 1 and sum(shares[cause] for cause in scores) >= 0.1:
            ranked = dict(sorted(scores.items(), key=lambda item: -item[1]))
            sizes = {c: size * math.sqrt(share) for c, share in shares.items() if c.op}
            yield Symptom(node, text, error, ranked, sizes)

    def _of_an_output(self, name: str, node: Node, pair: Pair, error: float) -> Iterator[Symptom]:
        if (is_inexact(pair.own) and math.isinf(error) and not pair.difference.is_only_noise) or (
            pair.broken and is_inexact(pair.own)
        ):
            # With no finite number in FP32 either, the line that made it is all there is to name.
            own = (
                [Cause(Op(node.origin), "invalid")] if node.op not in ("input", "constant") else []
            )
            causes = [cause for cause in pair.broken if cause.op] or own
            yield _certain(node, describe_error(name, math.inf), math.inf, causes)
        elif pair.twin is None:
            return
        elif not is_inexact(pair.own):
            yield from self._of_a_choice(name, node, pair)
        else:
            noise = math.inf if pair.follows_gradient else _NOISE
            if pair.is_gradient and self._sizes[name] > self._largest_gradient / 10:
                noise = _NOISE_IN_A_GRADIENT
            # A mask's large numbers would hide all else.
            error = max(
                error,
                pair.difference.relative
                if pair.difference.power * pair.own.size < _square(pair) / 100
                else 0,
            )
            found = [
                *self._judge(
                    node,
                    describe_error(name, error),
                    error,
                    pair.shares,
                    lambda c: _limit(c, pair.is_gradient, noise),
                ),
                *self._of_updates(name, node, pair),
            ]
            yield from found or self._of_elements(name, node, pair)

    def _of_a_choice(self, name: str, node: Node, pair: Pair) -> Iterator[Symptom]:
        wrong, count = np.count_nonzero(pair.own != pair.twin), pair.own.size
        if pair.own.dtype == bool:
            count = max(min(true := np.count_nonzero(pair.twin), count - true), wrong)
        error = (wrong - (count > 2)) / count  # One near tie among a few is chance.
        if pair.own.itemsize == 1 and pair.own.dtype != bool:  # A quantizer's codes are numbers.
            error = differ(sample(pair.own), sample(pair.twin)).relative
        text = f"{wrong:,} of the {pair.own.size:,} elements of {name} are wrong"

        def limit(cause: Cause) -> float:
            return (
                0.3
                if cause.is_noise
                else max(_LIMITS["quantization"] * (cause.kind == "quantization"), _LIMIT)
            )

        yield from self._judge(node, text, error, pair.shares, limit)

    def _of_elements(self, name: str, node: Node, pair: Pair) -> Iterator[Symptom]:
        """What the L2 norm hides: many small elements that are lost, or a few that are far out."""
        own, twin = sample(pair.own), sample(pair.twin)
        own, twin = own[kept := counted(own, twin)], twin[kept]
        if not twin.any():
            return
        errors = np.abs(own - twin)
        lost = np.count_nonzero((errors > np.abs(twin) / 2) & (twin != 0)) / np.count_nonzero(twin)
        flushes = [cause for cause in pair.shares if cause.kind == "underflow"]
        if lost > 0.25 and flushes:
            text = f"{lost:.0%} of the elements of {name} are more than half wrong"
            yield _certain(node, text, lost, [max(flushes, key=pair.shares.__getitem__)])
            return

        def limit(cause: Cause) -> float:
            is_smooth = not cause.is_noise and cause.kind not in _LIMITS
            return (0.5 if pair.follows_gradient else 0.2) if is_smooth else math.inf

        worst = errors.max() / np.abs(twin).max()
        text = f"an element of {name} is wrong by {worst:.0%} of the largest"
        yield from self._judge(node, text, worst, pair.shares, limit)
        wholes = [c for c, share in pair.shares.items() if c.kind == "whole" and share > 0.25]
        if wholes and not (twin % 1).any() and _is_no_total(node):
            distinct = len(np.unique(own)), len(np.unique(twin))
            if distinct[0] < 0.9 * distinct[1]:
                text = "{2} has {0:,} distinct whole numbers, not {1:,}".format(*distinct, name)
                yield _certain(node, text, 1 - distinct[0] / distinct[1], wholes)

    def _of_updates(self, name: str, new: Node, pair: Pair) -> Iterator[Symptom]:
        """An update is judged by its change, which can be lost whole with the value still right."""
        if not fresh_error(1.0, pair.shares) and not self._stalls:
            return

        def is_near(node: Node) -> bool:
            return node.size == new.size and (updates.is_on_elements(node) or node.op == "carry")

        history = list(upstream([new], is_near))
        for old in (node for node in history if node.op == "input" and node.shape == new.shape):
            if not is_inexact(start := to_host(old.value)):
                continue
            before, own, twin = sample(start), sample(pair.own), sample(pair.twin)
            change = differ(twin, before)
            if not 0 < change.error < change.power / 4 or self._is_made_up_for(new):
                continue
            path = updates.path_of(old, new, loops=True)
            error = math.sqrt(differ(own, twin).error / change.error)
            found = []
            if (limit := self._limit_of_a_change(old, new, path)) is not None:
                if fresh_error(error, pair.shares) > _SMALL:
                    self._wrong.append(new)
                text = describe_error(f"the change from {old.name} to {name}", error)
                limits = functools.partial(_of_a_change, limit)
                found = [
                    x._replace(state=old)
                    for x in self._judge(new, text, error, pair.shares, limits)
                ]
            yield from found or self._stalled(old, new, between([old], history))

    def _limit_of_a_change(self, old: Node, new: Node, path: dict[Node, None]) -> float | None:
        if not path or updates.is_working_copy(old, new, path):
            return None
        if any(map(updates.is_compensated, path)) or abs(updates.gain(old, new, path) or 1) <= 0.96:
            return None
        if not self._known_updates.isdisjoint(path):
            return _CHANGE
        others = [(n, x) for n in path for x in n.inputs if x not in path and x is not old]
        factors = upstream((x for n, x in others if n.op == "mul"), lambda n: n.op != "carry")
        if old in factors:  # A norm, a gate or a clip may happen to change little.
            return None
        if self._run.steps > 1 or (
            any(node.op == "carry" for node in path) and not _has_a_branch(old, others)
        ):
            return _CHANGE
        return _A_BRANCH if _has_a_branch(old, others) else _ONE_CHANGE

    @functools.cached_property
    def _stalls(self) -> dict[Node, float]:
        """The ops that left nearly all of an argument as it was, where the twin changed it."""
        counts = (
            (node, self._run.readings.stalls[node.key, at])
            for node, at in steps_of_state(self._graph)
        )
        return {
            node: stayed / moved
            for node, (stayed, moved) in counts
            if stayed > 0.9 * moved and moved > min(node.size, 2**13) / 2
        }

    def _stalled(self, old: Node, new: Node, path: list[Node]) -> Iterator[Symptom]:
        """A step that does nothing, beside a larger one or before a stochastic rounding."""
        for node in path:
            if node in self._stalls and old in map(source, node.inputs):
                if not updates.is_compensated(node):
                    text = f"{self._stalls[node]:.0%} of {old.name} comes out of it unchanged"
                    causes = [Cause(Op(node.origin), "absorption" if node.op in SUMS else "stall")]
                    yield _certain(new, text, self._stalls[node], causes)

    def _is_made_up_for(self, new: Node) -> bool:
        """Whether another output holds what the rounding of this one lost."""
        residuals = [
            n
            for name, n, p, _ in self._outputs
            if name in self.only_noise and not p.is_gradient and n.shape == new.shape
        ]
        near = set(upstream(residuals, updates.is_on_elements))
        return any(n in near for n in upstream([new], lambda n: n.op in SAME_VALUES) if n.is_narrow)

    def _on_the_way(self) -> Iterator[Symptom]:
        outputs = self._graph.outputs
        matters = set(upstream(self._wrong, lambda node: True))
        # A wrong value is cleared only by an array that comes out right: a loss hides too much.
        is_seen = set(upstream((node for node in outputs if node.size > 1), lambda node: True))
        for (key, at), tally in self._run.readings.consumed.items():
            if (user := self._graph.by_key.get(key)) is None or tally.difference.is_only_noise:
                continue
            error = tally.difference.relative
            if at == RESULT:
                wholes = [
                    c
                    for c, x in tally.shares.items()
                    if c.kind == "whole" and not c.is_noise and x > 0.3
                ]
                if wholes:
                    text = f"{error:.2%} of the results of {user.op} at {_place(user)} are wrong"
                    yield _certain(user, text, error, wholes)
            elif error > _LIMIT and (user in matters or user not in is_seen):
                limit = functools.partial(_limit, is_gradient=tally.is_gradient)
                for found in self._judge(user.inputs[at], "", error, tally.shares, limit):
                    what = f"an operand of {user.op} at {_place(user)}"
                    yield found._replace(text=describe_error(what, error))


def _of_a_change(limit: float, cause: Cause) -> float:
    return math.inf if cause.is_noise else limit


def _has_a_branch(old: Node, others: list[tuple[Node, Node]]) -> bool:
    """Whether what is added is a layer's output."""
    addends = upstream((x for node, x in others if node.op in SUMS), lambda n: n.op in ELEMENTWISE)
    products = [n for n in addends if n.op in CONTRACTIONS and not n.site.in_gradient]
    return old in upstream(products, lambda node: True)


def _is_no_total(node: Node) -> bool:
    """A count may be rounded once, as any result is. A position or an id may not."""
    history = upstream([node], lambda n: n.op in ELEMENTWISE)
    return all(
        n.op in ELEMENTWISE
        or n.op in ("input", "constant", "iota")
        or (not n.is_inexact and n.op not in CONTRACTIONS)
        for n in history
    )


def _square(pair: Pair) -> float:
    values = sample(pair.reference)
    values = values[np.isfinite(values)]
    return float(values @ values) / max(values.size, 1) * pair.own.size


def _norm(pair: Pair) -> float:
    return math.sqrt(_square(pair))


def _place(node: Node) -> str:
    frame = node.site.users
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"
