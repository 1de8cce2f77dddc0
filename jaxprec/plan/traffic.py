"""The bytes that one device sends in a step, by the mesh axes that they cross."""

import collections
import math
from collections.abc import Mapping
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from jaxprec.parallel.collectives import Axes
from jaxprec.plan.links import NCCL_EP
from jaxprec.plan.pipeline import Schedule, innermost_scope


def bytes_sent(
    closed_jaxpr: Any, sizes: Mapping[str, int], ep_axes: Axes, schedule: Schedule | None = None
) -> dict[Axes, float]:
    """With ring algorithms, and with experts evenly loaded. `ep_axes` shard them.

    Under a pipeline's `schedule`, it is the mean of the stages' devices.
    """
    jaxpr = closed_jaxpr.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    totals: dict[tuple[str, ...], float] = collections.defaultdict(float)
    _add(live, sizes, ep_axes, schedule.trips_a_tick() if schedule else {}, 1, totals)
    return {axes: total for axes, total in totals.items() if total}


def _add(
    jaxpr: Any,
    sizes: Mapping[str, int],
    ep_axes: Axes,
    trips: Mapping[str, float],
    times: float,
    totals: dict,
) -> None:
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        repeats = params["length"] if name == "scan" else 1
        # Besides a pipeline's, such loops are the experts' further rounds. An even load has none.
        if name == "while" and not (repeats := trips.get(innermost_scope(equation), 0)):
            continue
        inner = list(core.jaxprs_in_params(params))
        if platforms := params.get("branches_platforms"):
            inner = [inner[platforms.index(None)]]
        for body in inner:
            _add(body, sizes, ep_axes, trips, times * repeats, totals)
        if name in NCCL_EP:
            # Each token's row goes to every one of its experts.
            tokens = (*equation.invars, *equation.outvars)[NCCL_EP[name]].aval
            size = tokens.size * tokens.dtype.itemsize * params["top_k"]
            devices = math.prod(sizes[axis] for axis in ep_axes)
            totals[ep_axes] += times * size * _FRACTION_SENT["all_to_all"](devices)
        if name not in _FRACTION_SENT:
            continue
        named = params.get("axis_name", params.get("axes"))
        axes = tuple(
            axis for axis in sizes if axis in (named if isinstance(named, tuple) else [named])
        )
        operands = [v.aval.size * v.aval.dtype.itemsize for v in equation.invars]
        # A ragged exchange moves the smaller of its two buffers; the other has spare capacity.
        size = min(operands[:2]) if name == "ragged_all_to_all" else sum(operands)
        groups = params.get("axis_index_groups")
        devices = len(groups[0]) if groups else math.prod(sizes[axis] for axis in axes)
        totals[axes] += times * size * _FRACTION_SENT[name](devices)


_FRACTION_SENT = {
    "all_gather": lambda n: n - 1,
    "ppermute": lambda n: min(n - 1, 1),
    **dict.fromkeys(["all_to_all", "ragged_all_to_all", "reduce_scatter"], lambda n: 1 - 1 / n),
    **dict.fromkeys(["psum", "pmax"], lambda n: 2 - 2 / n),
}
