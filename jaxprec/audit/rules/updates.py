"""How a value lives on in its successor, and the ways in which a program makes that safe."""

from collections.abc import Iterable

import jax.numpy as jnp

from jaxprec.audit.graph import Node
from jaxprec.audit.primitives import CASTS, ELEMENTWISE, SAME_VALUES, SUMS
from jaxprec.audit.rules.common import number, source
from jaxprec.programs.dataflow import downstream, upstream

_KEEPS = SAME_VALUES | SUMS | {"mul", "select_n"}
_BITWISE = {"and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_ON_ELEMENTS = ELEMENTWISE | _BITWISE | _COMPARISONS | {"bitcast_convert_type", "nextafter"}


def is_kept(node: Node) -> bool:
    return node.is_inexact and node.op in _KEEPS


def is_on_elements(node: Node) -> bool:
    """Whether it works element by element, on floats or on their bits."""
    return node.op in _ON_ELEMENTS


def path_of(old: Node, new: Node, *, loops: bool = False) -> dict[Node, None]:
    """The nodes by which `old` lives on in `new`, changed only by sums, factors and casts."""

    def keeps(node: Node) -> bool:
        return is_kept(node) or (loops and node.op == "carry")

    behind = set(upstream([new], lambda n: n is not old and keeps(n)))
    if old not in behind:
        return {}
    return dict.fromkeys(
        n for n in downstream(old, behind.__contains__) if n in behind and keeps(n)
    )


def gain(old: Node, new: Node, path: dict[Node, None]) -> float | None:
    """The factor on `old` in `new`, if constants alone decide it."""
    known: dict[Node, float | None] = {old: 1.0}

    def of(node: Node, depth: int) -> float | None:
        if node not in known:
            known[node] = 0.0 if node not in path else None if depth > 64 else found(node, depth)
        return known[node]

    def found(node: Node, depth: int) -> float | None:
        gains = [of(x, depth + 1) for x in node.inputs]
        if node.op == "carry" or None in gains:
            return None
        first, last = gains[0] or 0.0, gains[-1] or 0.0
        if node.op == "mul":
            factor = None if first and last else number(node.inputs[bool(first)])
            return None if factor is None else factor * (first or last)
        if node.op in SUMS:
            return first - last if node.op == "sub" else first + last
        # Of a choice between taking a step and skipping it, the step counts.
        return min((x for x in gains if x), default=0.0)

    return None if any(node.op == "carry" for node in path) else of(new, 0)


def forgets(old: Node, new: Node, path: dict[Node, None]) -> bool:
    """Whether it decays so fast that its roundings cannot add up to more than a few percent."""
    return abs(gain(old, new, path) or 1) <= 0.96


def is_working_copy(old: Node, new: Node, path: Iterable[Node]) -> bool:
    """Whether `new` is only a narrowed copy of a wide value's wide update."""
    is_narrow_step = (node.is_narrow and node.op not in SAME_VALUES for node in path)
    return new.is_narrow and not old.is_narrow and not any(is_narrow_step)


def is_compensated(rounded: Node) -> bool:
    """Whether the program works out what this rounding lost, as a Kahan sum does."""
    exact = source(rounded)
    if rounded.op not in CASTS | SUMS or exact.op not in SUMS:
        return False
    addends = {source(x) for x in exact.inputs}

    def holds_an_addend(node: Node) -> bool:
        return any(source(x) in addends for x in (node, *source(node).inputs[:2]))

    copies = [rounded, *filter(_is_same, downstream(rounded, _is_same))]
    for copy in copies:
        for difference in (node for node in copy.users if node.op == "sub"):
            (other,) = [x for x in difference.inputs if x is not copy] or [copy]
            if other in copies or not holds_an_addend(other):
                continue
            # The change alone, as `new - old` reports it, is not yet what was lost.
            goes_on = any(node.op in SUMS for node in downstream(difference, _is_same))
            if source(other) not in addends or goes_on:
                return True
    return False


def is_stochastic(cast: Node) -> bool:
    """Whether it is part of a stochastic rounding that is written with floats."""
    if cast.op not in CASTS or not cast.is_narrow:
        return False

    def is_near(node: Node) -> bool:
        return is_on_elements(node) and node.size == cast.size and not node.site.in_gradient

    # Either noise of a step's size is added first, or noise picks one of two neighbours afterwards.
    before = list(upstream([cast], is_near))
    terms = {source(x) for node in before if node.op in SUMS for x in node.inputs}
    sized = (source(node.inputs[0]) for node in before if node.op in _FINDS_A_STEP)
    if any(x in terms or x.op == "abs" for x in sized) and any(map(_is_noise, before)):
        return True
    picks = [n for n in downstream(cast, is_near) if n.op in _COMPARISONS]
    history = list(upstream(picks, is_near))
    value = source(cast)
    has_remainder = any(
        n.op == "sub" and all(source(x) is value for x in n.inputs) for n in history
    )
    has_neighbour = any(n.op == "nextafter" for n in history)
    return (has_remainder or has_neighbour) and any(map(_is_noise, history))


_FINDS_A_STEP = {"abs", "bitcast_convert_type", "nextafter", "reduce_precision", "log", "log2"}


def _is_noise(node: Node) -> bool:
    is_bits = node.op == "input" and jnp.issubdtype(node.dtype, jnp.unsignedinteger)
    return is_bits or node.op in ("random_bits", "xor", "iota")


def _is_same(node: Node) -> bool:
    return node.op in SAME_VALUES
