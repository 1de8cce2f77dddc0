"""What each matmul is for, as told by what its result feeds."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from jax.extend import source_info_util

from jaxprec.convert.autocast import primitives as ops
from jaxprec.convert.autocast.provenance import (
    CLOSED,
    DATA,
    WEIGHTS,
    Phase,
    Place,
    Provenance,
    is_product,
    source,
)
from jaxprec.programs.dataflow import Value, downstream, upstream
from jaxprec.programs.interpreter import is_float

Kind = Literal["weight", "head", "router", "lookup", "convolution", "other"]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A matmul, a convolution or a lookup.

    Attributes:
      side: Which operand is the weight, if just one is.
      weights: The paths of the weights that it derives from, the largest first.
      by_result: Whether it is a head only because no matmul comes after it.
    """

    value: Value
    place: Place
    kind: Kind
    side: int | None = None
    weights: tuple[str, ...] = ()
    by_result: bool = False

    @property
    def weight(self) -> str | None:
        return self.weights[0] if self.weights else None

    @property
    def equation(self) -> Any:
        return self.value.origin[0]

    @property
    def around(self) -> tuple[Any, ...]:
        return tuple(x for x in self.value.origin[1:] if hasattr(x, "primitive"))

    @property
    def scope(self) -> str:
        return self.place.scope

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def line(self) -> str:
        return line_of(self.place)


def line_of(place: Place) -> str:
    return source_info_util.summarize(place.written.source_info)


def site_of(value: Value, known: Provenance) -> Site:
    """By its operands alone."""
    place = known.place(value.origin)
    if value.op == "gather":
        return Site(value, place, "lookup", 0, known.weights_of(value.inputs[0]))
    kind: Kind = "convolution" if value.op == "conv_general_dilated" else "other"
    sides = [at for at, x in enumerate(value.inputs[:2]) if known.is_weight(x)]
    if len(sides) != 1:
        return Site(value, place, kind, None, known.weights_of(value) if sides else ())
    if kind == "other":
        is_one_hot = source(value.inputs[1 - sides[0]]).op == "eq"
        kind = "lookup" if is_one_hot else "weight"
    return Site(value, place, kind, sides[0], known.weights_of(value.inputs[sides[0]]))


def is_lookup(value: Value, known: Provenance) -> bool:
    return value.op == "gather" and known.is_weight(value.inputs[0]) and not known.is_weight(value)


def is_softmax(value: Value) -> bool:
    """Whether it is the exponential of a softmax or of a log-sum-exp."""
    return value.op in ops.EXPONENTIALS and any(_totals(value))


def _totals(power: Value) -> Iterator[Value]:
    return (x for x in downstream(power, lambda x: x.op in ops.MOVES) if x.op in ops.SUMS)


class Roles:
    """Finds the heads and the routers among the sites of a forward pass.

    Attributes:
      before_a_matmul: The values that any matmul comes after.
    """

    def __init__(self, values: Sequence[Value], known: Provenance):
        self._known = known
        self._values = [x for x in values if known.phase(x) is Phase.FORWARD]
        products = [x for x in self._values if is_product(x)]
        operands = (operand for x in products for operand in x.inputs)
        self.before_a_matmul = set(upstream(operands, self._is_forward))

    def assign(self, sites: Sequence[Site]) -> list[Site]:
        routers: set[Value] = set()
        heads: set[Value] = set()
        ranked: set[Value] = set()
        for value in self._values:
            if value.op in ops.SELECTIONS and (found := self._behind(value)):
                if self._is_applied(value):
                    routers |= found
                else:  # An accuracy or a sample, or else a router with no experts in sight.
                    (heads if value.op.startswith("arg") else ranked).update(found)
            elif is_softmax(value) and (found := self._behind(value)):
                if self._has_logarithm(value):
                    heads |= found
                elif self._is_applied(value):
                    routers |= {x for x in found if any(map(self._known.is_weight, x.inputs))}
                else:
                    heads |= found - self._scores_of_ranks(value)
        routers |= ranked - heads
        last = self._last_layers([site for site in sites if site.kind == "weight"])

        def with_role(site: Site) -> Site:
            value = site.value
            # The scores of sparse attention are ranked too, but have two activations.
            is_fixed = site.side is not None or not all(map(self._known.past.get, value.inputs[:2]))
            if value in routers and is_fixed:
                return dataclasses.replace(site, kind="router")
            if site.kind == "weight" and (value in heads or value in last):
                return dataclasses.replace(site, kind="head", by_result=value not in heads)
            return site

        return [*map(with_role, sites)]

    def _is_forward(self, value: Value) -> bool:
        return self._known.phase(value) is Phase.FORWARD

    def _scores_of_ranks(self, power: Value) -> set[Value]:
        """A softmax on the way to a top-k makes no head."""
        after = downstream(power, lambda x: x.op in ops.ELEMENTWISE)
        return self._behind(power) if any(x.op in ("top_k", "sort") for x in after) else set()

    def _behind(self, scores: Value) -> set[Value]:
        """The matmuls whose results these scores are."""
        known = self._known

        def passes(x: Value) -> bool:
            if x.op == "mul" and len({known.past[operand] for operand in x.inputs} - {0}) > 1:
                return False  # Queries times keys.
            is_move = x.op in ops.ELEMENTWISE or x.op in ("branch", "gather")
            return is_move and is_float(x.dtype) and not known.is_residual(x)

        return {x for x in upstream(scores.inputs[:1], passes) if is_product(x)}

    def _is_applied(self, choice: Value) -> bool:
        """Whether it goes on to meet the work of other matmuls, as a choice of experts does."""
        past = self._known.past

        def passes(x: Value) -> bool:
            is_loss = x.size == 1 and is_float(x.dtype)
            return x.op != "carry" and not is_loss and self._is_forward(x)

        return any(past[x] != past[choice] and passes(x) for x in downstream(choice, passes))

    def _has_logarithm(self, power: Value) -> bool:
        def passes(x: Value) -> bool:
            return x.op in ops.MOVES or x.op in ("abs", "add", "div", "max", "gather", "psum")

        return any(x.op == "log" for total in _totals(power) for x in downstream(total, passes))

    def _last_layers(self, sites: Sequence[Site]) -> set[Value]:
        """Those that end a model. A residual branch does not, and one layer alone is no model."""
        known, last, joined = self._known, set(), set()

        def additions(value: Value) -> list[Value]:
            after = downstream(value, self._is_forward)
            return [x for x in after if x.op == "add" and x.size == value.size]

        for site in sites:
            if site.value in self.before_a_matmul or site.side is None:
                continue
            sources = known.sources[site.value.inputs[1 - site.side]]
            if sources & WEIGHTS and sources & (DATA | CLOSED):
                last.add(site.value)
            else:
                joined.update(additions(site.value))
        return {
            value
            for value in last
            if not any(x in joined or known.is_residual(x) for x in additions(value))
        }
