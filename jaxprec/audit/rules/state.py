"""Narrow values that are added to again and again: in a loop, or from one call to the next."""

from collections.abc import Iterable, Iterator

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import CASTS, RUNNING, SAME_VALUES, SUMS
from jaxprec.audit.rules.common import (
    Hit,
    first_narrow,
    is_scalar,
    narrow_dtype,
    number,
    source,
    spacing,
    stalls_at,
)
from jaxprec.audit.rules.updates import (
    forgets,
    gain,
    is_compensated,
    is_kept,
    is_stochastic,
    is_working_copy,
    path_of,
)
from jaxprec.audit.sites import place_of
from jaxprec.programs.dataflow import between, downstream, upstream

_SCALINGS = SAME_VALUES | {"neg", "mul", "select_n"}
_LARGEST_STEP = 0.2
"""A residual branch may be halved. An update is scaled down further."""
_QUICK_DECAY = 0.925
"""A first moment's 0.9 forgets each rounding within some ten steps, so they never add up."""
_UNROLLED = 8
_TOLERANCE = 0.008
"""About four roundings to BF16."""
_TOLERANCE_OF_A_MOMENT = 0.1
_WIDEN = "Carry it in FP32, and narrow the result once."


def find_accumulators(graph: Graph) -> Iterator[Hit]:
    def running(node: Node, what: str, steps: int | None, ops: Iterable[Node]) -> Hit:
        dtype, length = narrow_dtype(node), f"{steps:,} steps" if steps else "the steps of a loop"
        problem = (
            f"{what} is kept in {dtype} over {length}. A change below 1/{stalls_at(dtype):,} of "
            "its value can be lost whole."
        )
        return Hit(node.site, problem, _WIDEN, ops, harm=node, tolerance=_TOLERANCE)

    for node in graph.having(*RUNNING):
        if node.is_narrow and (steps := node.shape[node.params["axis"]]) > 2:
            yield running(node, f"A {node.op}", steps, [node])
    for node in graph.having(*SUMS):
        is_halving = node.is_narrow and any(x.op == "slice" for x in node.inputs)
        if is_halving and node.site.passes_through("associative_scan"):
            yield running(node, "An associative scan's state", None, [node])
    for chain in _unrolled_sums(graph):
        if culprit := first_narrow(node for node in chain if node.op in SUMS) or first_narrow(
            chain
        ):
            steps = sum(node.op in SUMS for node in chain)
            yield running(culprit, "A running sum or state", steps, chain)
    for carry in graph.having("carry"):
        if not (cycle := _own_cycle(carry)):
            continue
        steps = [node for node in cycle if node.op in SUMS or node.op == "mul"]
        if steps and first_narrow([carry, *cycle]):
            culprit = first_narrow([*steps, *cycle]) or steps[0]
            if not _is_sound(carry, carry.inputs[1], cycle):
                yield running(culprit, "A running sum or state", carry.trips, [carry, *cycle])
        elif decay := first_narrow(_decays(steps, cycle)):
            problem = (
                f"A state's decay is computed in {narrow_dtype(decay)}, where a factor within "
                f"1/{2 * stalls_at(narrow_dtype(decay)):,} of 1 is 1. The loop compounds the error."
            )
            ops = between([decay], upstream(steps, lambda node: node.op in _SCALINGS))
            fix = "Compute the decay in FP32."
            yield Hit(decay.site, problem, fix, ops, harm=steps[-1], tolerance=_TOLERANCE)


def find_updates(graph: Graph) -> Iterator[Hit]:
    results = {result: None for result in graph.outputs if result.is_inexact}
    pairs = [
        (old, new)
        for new in results
        for old in upstream([new], is_kept)
        if old.op == "input" and old.shape == new.shape
    ]
    carries = (c for c in graph.having("carry") if c.is_inexact and not _own_cycle(c))
    for old, new in (*pairs, *((carry, carry.inputs[1]) for carry in carries)):
        path = path_of(old, new)
        sums = [node for node in path if node.op in SUMS]
        if not (sums and first_narrow([old, *path]) and _is_update(old, path, sums)):
            continue
        # A wide master copy may also reach its own update through a narrow working copy.
        wide = {node for node in path if not node.is_narrow}
        if not old.is_narrow and old in upstream([new], wide.__contains__):
            continue
        if is_working_copy(old, new, path) or _is_sound(old, new, path):
            continue
        culprit = first_narrow([*sums, *path]) or sums[0]
        dtype = narrow_dtype(culprit)
        problem = (
            f"{old.name or 'A value that a loop carries'} is updated in {dtype} with nearest "
            f"rounding. Its steps are up to {spacing(dtype)} apart, so smaller updates, and a "
            "decay of 0.999, do nothing at all."
        )
        fix = (
            "Keep parameters in FP32. Keep moments in FP32 too, or round them stochastically, as "
            "jaxprec.optim.adamw does."
        )
        stored = old if old.op == "input" and old.is_narrow else None
        hit = Hit(culprit.site, problem, fix, [old, *path], stored)
        # A rate falls and a slow average settles, so one call's small error does not clear them.
        if forgets(old, new, path):
            yield hit._replace(harm=culprit, tolerance=_TOLERANCE_OF_A_MOMENT)
        elif any(map(_applies_a_gradient, sums)) or (gain(old, new, path) or 1) < 1:
            yield hit
        else:
            yield hit._replace(harm=culprit, tolerance=_TOLERANCE)


def _unrolled_sums(graph: Graph) -> Iterator[list[Node]]:
    """What a Python loop makes of a running sum: its nodes, from the last back to the first."""
    links: dict[Node, list[Node]] = {}
    for total in graph.having(*SUMS):
        for node in total.inputs if total.is_inexact else ():
            link = [total]
            while node.op in CASTS or (node.op == "mul" and any(map(is_scalar, node.inputs))):
                link.append(node)
                node = max(node.inputs, key=lambda x: (source(x).size, number(x) is None))
            if node.op == total.op and place_of(node.origin) == place_of(total.origin):
                links[total] = [*link, node]
    for last in links.keys() - {link[-1] for link in links.values()}:
        totals = [last]
        while totals[-1] in links:
            totals.append(links[totals[-1]][-1])
        if len(totals) < _UNROLLED or last.site.in_gradient:
            continue
        # In a residual stream, what is added is a function of the sum.
        step = dict.fromkeys(links[totals[1]][:-1])
        addends = (x for x in totals[1].inputs if x not in step and x is not totals[2])
        is_stream = totals[2] in upstream(addends, lambda node: True)
        if not (is_stream or _is_sound(totals[2], totals[1], step)):
            yield [node for total in totals for node in links.get(total, [total, total])[:-1]]


def _is_sound(old: Node, new: Node, path: dict[Node, None]) -> bool:
    """Whether its roundings are soon forgotten, are carried forward, or have no bias."""
    factor = gain(old, new, path)
    if factor is not None and abs(factor) < _QUICK_DECAY:
        return True
    return any(is_compensated(node) or is_stochastic(node) for node in path if node.is_narrow)


def _own_cycle(carry: Node) -> dict[Node, None]:
    """Its path to its next value, unless what is added to it is a function of it.

    That is a residual stream, or a network's hidden state, which are narrow in ordinary training.
    """
    if not carry.is_inexact or (carry.trips or 3) < 3:
        return {}
    cycle = path_of(carry, carry.inputs[1])
    others = [x for node in cycle for x in node.inputs if x not in cycle and x is not carry]
    loop = carry.origin[0]

    def in_this_pass(node: Node) -> bool:
        inside = any(equation is loop for equation in node.origin)
        return inside and not (node.op == "carry" and node.origin[0] is loop)

    return {} if carry in upstream((x for x in others if x.is_inexact), in_this_pass) else cycle


def _decays(steps: list[Node], cycle: dict[Node, None]) -> Iterator[Node]:
    factors = (x for node in steps if node.op == "mul" for x in node.inputs if x not in cycle)
    for factor in factors:
        # It may have been zeroed where a document starts.
        history = dict.fromkeys(upstream([factor], lambda node: node.op in _SCALINGS))
        for power in (node for node in history if node.op == "exp"):
            yield power
            yield from (node for node in downstream(power, history.__contains__) if node in history)


def _is_update(old: Node, path: dict[Node, None], sums: list[Node]) -> bool:
    """Whether `old` decays or takes a small step. A residual block also returns `x + f(x)`."""

    def factors(node: Node) -> list[float | None]:
        # In a backward pass, a scalar factor is the loss's cotangent, and no rate or decay.
        if node.op != "mul" or node.site.in_gradient:
            return []
        scalars = (x for x in node.inputs if x not in path and x is not old and is_scalar(x))
        return [number(x) for x in scalars if not _is_a_tensors_scale(x)]

    own = (node for node in path if any(source(x) is old for x in node.inputs))
    if any(f is None or 0.5 < f <= 1 for node in own for f in factors(node)):
        return True
    for addend in (x for node in sums for x in node.inputs if source(x) is not old):
        if (constant := number(addend)) is not None and 0 < abs(constant) < _LARGEST_STEP:
            return True
        scalings = upstream([addend], lambda node: node.op in _SCALINGS)
        if any(f is None or abs(f) < _LARGEST_STEP for node in scalings for f in factors(node)):
            return True
    return any(_applies_a_gradient(node) for node in sums)


def _is_a_tensors_scale(factor: Node) -> bool:
    """It comes from a largest magnitude, to undo a quantization, and so is no rate."""
    history = upstream([factor], lambda node: node.size <= 2 or node.op in SAME_VALUES)
    return any(node.op == "reduce_max" for node in history)


def _applies_a_gradient(total: Node) -> bool:
    """A backward pass also has sums, and two gradients may be added, but neither takes a step."""

    def is_gradient(addend: Node) -> bool:
        scalings = upstream([addend], lambda node: node.op in _SCALINGS)
        return any(node.site.in_gradient for node in scalings)

    if total.site.passes_through("apply_updates"):
        return True
    return not total.site.in_gradient and sum(map(is_gradient, total.inputs)) == 1
