"""Errors in what a function returns."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxprec.audit.graph import Node
from jaxprec.audit.measured import Output
from jaxprec.audit.primitives import CONTRACTIONS, ELEMENTWISE
from jaxprec.audit.report import describe_error
from jaxprec.audit.symptoms.limits import LIMIT, OWN_LIMITS, Judge, Symptom, certain, limit_of
from jaxprec.audit.twin.ops import Op
from jaxprec.audit.twin.pairs import Cause, Pair, counted, differ, dot, is_inexact, sample
from jaxprec.programs.dataflow import upstream

_NOISE, _NOISE_IN_A_GRADIENT = 0.1, 0.5
"""Sound BF16 networks are a few percent from FP32."""


class Results:
    """Judges each output by its own value.

    Attributes:
      only_noise: The outputs that are zero but for rounding, as the gradient of a key's bias is.
    """

    def __init__(self, judge: Judge, outputs: Sequence[Output]):
        self._judge = judge
        self._norms = {x: _norm(x.pair) for x in outputs if is_inexact(x.pair.own)}
        gradients = (norm for x, norm in self._norms.items() if x.pair.is_gradient)
        self._largest_gradient = max(gradients, default=0)
        largest = max(self._norms.values(), default=0)

        def is_negligible(pair: Pair) -> bool:
            size = math.sqrt(pair.difference.error * pair.own.size)
            return not pair.broken and (pair.is_gradient or size < largest / 16)

        noisy = (x for x in self._norms if x.pair.difference.is_only_noise)
        self.only_noise = dict.fromkeys(x for x in noisy if is_negligible(x.pair))

    def of(self, output: Output) -> Iterator[Symptom]:
        name, node, pair = output.name, output.node, output.pair
        if not is_inexact(pair.own):
            if pair.twin is not None and isinstance(pair.own, np.ndarray):
                yield from self._of_a_choice(output)
        elif pair.broken or (math.isinf(output.error) and not pair.difference.is_only_noise):
            causes = [cause for cause in pair.broken if cause.op]
            if not causes and node.op not in ("input", "constant"):
                causes = [Cause(Op(node.origin), "invalid")]
            yield certain(node, describe_error(name, math.inf), math.inf, causes)
        elif pair.twin is not None:
            yield from [*self._of_a_norm(output)] or self._of_elements(output)

    def _of_a_norm(self, output: Output) -> Iterator[Symptom]:
        pair, error = output.pair, output.error
        if pair.difference.power * pair.own.size < self._norms[output] ** 2 / 100:
            error = pair.difference.relative  # A mask's large numbers would hide all else.
        noise = math.inf if pair.follows_gradient else _NOISE
        if pair.is_gradient and self._norms[output] > self._largest_gradient / 10:
            noise = _NOISE_IN_A_GRADIENT
        limit = functools.partial(limit_of, is_gradient=pair.is_gradient, noise=noise)
        text = describe_error(output.name, error)
        return self._judge(output.node, text, error, pair.shares, limit)

    def _of_a_choice(self, output: Output) -> Iterator[Symptom]:
        own, twin = output.pair.own, output.pair.twin
        wrong, count = int(np.count_nonzero(own != twin)), own.size
        if own.dtype == bool:
            count = max(min(true := int(np.count_nonzero(twin)), count - true), wrong, 1)
        error = (wrong - (count > 2)) / count  # One near tie among a few is chance.
        if own.itemsize == 1 and own.dtype != bool:  # A quantizer's codes are numbers.
            error = differ(sample(own), sample(twin)).relative

        def limit(cause: Cause) -> float:
            return 0.3 if cause.is_noise or cause.kind == "quantization" else LIMIT

        text = f"{wrong:,} of the {own.size:,} elements of {output.name} are wrong"
        return self._judge(output.node, text, max(error, 0), output.pair.shares, limit)

    def _of_elements(self, output: Output) -> Iterator[Symptom]:
        """What the L2 norm hides: many small elements that are lost, or a few that are far out."""
        name, node, pair = output.name, output.node, output.pair
        own, twin = sample(pair.own), sample(pair.twin)
        own, twin = own[kept := counted(own, twin)], twin[kept]
        if not twin.any():
            return
        errors = np.abs(own - twin)
        lost = float(np.mean((errors > np.abs(twin) / 2)[twin != 0]))
        flushes = [cause for cause in pair.shares if cause.kind == "underflow"]
        if lost > 0.25 and flushes:
            text = f"{lost:.0%} of the elements of {name} are more than half wrong"
            yield certain(node, text, lost, [max(flushes, key=pair.shares.__getitem__)])
            return

        def limit(cause: Cause) -> float:
            is_smooth = not cause.is_noise and cause.kind not in OWN_LIMITS
            return (0.5 if pair.follows_gradient else 0.2) if is_smooth else math.inf

        worst = float(errors.max() / np.abs(twin).max())
        text = f"an element of {name} is wrong by {worst:.0%} of the largest"
        yield from self._judge(node, text, worst, pair.shares, limit)

        wholes = [c for c, share in pair.shares.items() if c.kind == "whole" and share > 0.25]
        if wholes and not (twin % 1).any() and _is_no_total(node):
            left, all_ = len(np.unique(own)), len(np.unique(twin))
            if left < 0.9 * all_:
                text = f"{name} has {left:,} distinct whole numbers, not {all_:,}"
                yield certain(node, text, 1 - left / all_, wholes)


def _is_no_total(node: Node) -> bool:
    """A count may be rounded once, as any result is. A position or an id may not."""
    history = upstream([node], lambda n: n.op in ELEMENTWISE)
    sources = (n for n in history if n.op not in ELEMENTWISE | {"input", "constant", "iota"})
    return not any(n.is_inexact or n.op in CONTRACTIONS for n in sources)


def _norm(pair: Pair) -> float:
    values = sample(pair.reference)
    values = values[np.isfinite(values)]
    return math.sqrt(dot(values, values) / max(values.size, 1) * pair.own.size)
