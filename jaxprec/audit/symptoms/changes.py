"""An update is judged by its change, which can be lost whole while the value is still right."""

import math
from collections.abc import Callable, Collection, Iterator

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.measured import Output, Run, steps_of_state
from jaxprec.audit.primitives import CONTRACTIONS, ELEMENTWISE, SAME_VALUES, SUMS
from jaxprec.audit.report import describe_error
from jaxprec.audit.rules import updates
from jaxprec.audit.rules.common import is_scalar, source
from jaxprec.audit.sites import place_of
from jaxprec.audit.symptoms.limits import SMALL, Judge, Symptom, certain, fresh_error, places_on
from jaxprec.audit.twin.host import to_host
from jaxprec.audit.twin.ops import Op
from jaxprec.audit.twin.pairs import Cause, differ, dot, is_inexact, sample
from jaxprec.programs.dataflow import between, upstream

_OF_AN_UPDATE, _OF_A_SUM, _OF_A_RESIDUAL_BRANCH = 0.1, 0.3, 0.5
Path = dict[Node, None]


class Changes:
    """Judges each output against the arguments that live on in it.

    Attributes:
      wrong: The outputs, of those judged so far, whose change has more than a small error.
    """

    def __init__(
        self,
        judge: Judge,
        graph: Graph,
        run: Run,
        known_updates: set[Node],
        only_noise: Collection[Output],
    ):
        self._judge, self._steps, self._known_updates = judge, run.steps, known_updates
        self._fed = {graph.outputs[new]: graph.inputs[old] for new, old in run.feedback.items()}
        remainders = (output.node for output in only_noise if not output.pair.is_gradient)
        self._made_up_for = set(upstream(remainders, updates.is_on_elements))
        self._stalls: dict[Node, float] = {}
        for node, at in steps_of_state(graph):
            stayed, moved, seen = run.readings.stalls[node.key, at]
            if stayed > 0.9 * moved and moved > seen / 2:
                self._stalls[node] = float(stayed / moved)
        self.wrong: list[Node] = []

    def of(self, output: Output) -> Iterator[Symptom]:
        new, pair = output.node, output.pair
        if pair.twin is None or not is_inexact(pair.own) or pair.broken:
            return
        if not (self._stalls or fresh_error(1.0, pair.shares)):
            return
        copies = upstream([new], lambda node: node.op in SAME_VALUES)
        if any(node.is_narrow and node in self._made_up_for for node in copies):
            return  # Another output holds what the rounding of this one lost.

        def is_near(node: Node) -> bool:
            return node.size == new.size and (updates.is_on_elements(node) or node.op == "carry")

        history = list(upstream([new], is_near))
        for old in history:
            if old.op == "input" and old.is_inexact and old.shape == new.shape:
                yield from self._of_an_update(old, output, between([old], history))

    def _of_an_update(self, old: Node, output: Output, between: list[Node]) -> Iterator[Symptom]:
        new, pair = output.node, output.pair
        twin, path = sample(pair.twin), updates.path_of(old, new, loops=True)
        change = differ(twin, before := sample(to_host(old.value)))
        is_one_scaling = not any(node.op in SUMS or node.op == "carry" for node in between)
        if (
            is_one_scaling
            and self._fed.get(new) is not old
            and dot(twin, twin) > dot(before, before)
        ):
            # A decay is applied again and again. A factor above 1 is a correction, made once.
            return
        limit = self._limit(old, new, path)
        is_small = 0 < change.error < change.power / 4
        found: list[Symptom] = []
        if limit and is_small:
            error = math.sqrt(differ(sample(pair.own), twin).error / change.error)
            if fresh_error(error, pair.shares) > SMALL:
                self.wrong.append(new)
            text = describe_error(f"the change from {old.name} to {output.name}", error)
            found += self._judge(
                new, text, error, pair.shares, lambda c: math.inf if c.is_noise else limit
            )
        if limit and not found and self._fed.get(new) is old:
            text = f"{describe_error(output.name, output.error)} after {self._steps:,} steps"
            found += self._judge(new, text, output.error, pair.shares, _on_the_way(path))
        # What a loop loses within one call can be carried wide, whatever it is stored in.
        is_stored = self._fed.get(new) is old or all(node.op != "carry" for node in path)
        yield from (symptom._replace(state=old if is_stored else None) for symptom in found)
        if is_small and not found:
            yield from self._stalled(old, new, between)

    def _limit(self, old: Node, new: Node, path: Path) -> float | None:
        """None if this is no update, or is one whose roundings do not add up."""
        others = [(node, x) for node in path for x in node.inputs if x not in path and x is not old]
        factors = [x for node, x in others if node.op == "mul"]
        addends = [x for node, x in others if node.op in SUMS]
        if not (addends or factors) or updates.is_working_copy(old, new, path):
            return None
        if any(map(updates.is_compensated, path)) or updates.forgets(old, new, path):
            return None
        if not self._known_updates.isdisjoint(path):
            return _OF_AN_UPDATE
        if old in upstream(factors, lambda node: node.op != "carry"):
            return None  # A norm, a gate or a clip may happen to change little.
        terms = upstream(addends, lambda node: node.op in ELEMENTWISE)
        layers = [node for node in terms if node.op in CONTRACTIONS and not node.site.in_gradient]
        if old in upstream(layers, lambda node: True):
            return _OF_A_RESIDUAL_BRANCH if self._fed.get(new) is not old else _OF_AN_UPDATE
        if self._fed.get(new) is old or any(node.op == "carry" for node in path):
            return _OF_AN_UPDATE
        return _OF_A_SUM if all(map(is_scalar, factors)) else None

    def _stalled(self, old: Node, new: Node, between: list[Node]) -> Iterator[Symptom]:
        """A step that does nothing, beside a larger one or before a stochastic rounding."""
        for node in filter(self._stalls.__contains__, between):
            if old in map(source, node.inputs) and not updates.is_compensated(node):
                text = f"{self._stalls[node]:.0%} of {old.name} comes out of it unchanged"
                cause = Cause(Op(node.origin), "absorption" if node.op in SUMS else "stall")
                yield certain(new, text, self._stalls[node], [cause])


def _on_the_way(path: Path) -> Callable[[Cause], float]:
    """A limit for the causes between the old value and the new. The rest are the step's own."""
    places = places_on(path)
    return lambda c: math.inf if c.is_noise or place_of(c.op.origin) not in places else SMALL
