"""From a measured error to the lines that caused it, and to the ops that would mend it."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxprec.audit.graph import Node
from jaxprec.audit.primitives import CONTRACTIONS
from jaxprec.audit.rules.common import Hit, spacing, stalls_at
from jaxprec.audit.sites import Site, place_of
from jaxprec.audit.symptoms.limits import Symptom
from jaxprec.audit.twin.host import narrow
from jaxprec.audit.twin.pairs import OF_RANGE, Cause
from jaxprec.programs.dataflow import between, downstream, upstream

RULE = "measured-error"

_WIDEN = "Compute this in FP32, and keep it so as far as the place where the error shows."
_ROUNDED = "This rounds to {dtype}, whose steps are up to {spacing} apart"
_UNDERFLOW = (
    "Values here are below {tiny:.2g}, where {dtype} loses precision and then flushes to zero.",
    "Scale them up first, as a loss scale or an FP8 scale does, or use BF16 or FP32.",
)
_OVERFLOW = (
    "Values here pass {largest:g}, the largest that {dtype} holds.",
    "Scale them down first, or compute this in BF16 or FP32.",
)
_WORDS = {
    "rounding": (
        _ROUNDED + ", and what follows magnifies that, as a difference or an exponential does.",
        _WIDEN,
    ),
    "absorption": (
        "This adds in {dtype}, where an addend below 1/{stalls:,} of the other can be lost whole.",
        "Add in FP32, and keep the sum in FP32 for as long as more is added or taken away.",
    ),
    "serial": (
        "This rounds to {dtype} after each of many terms, so the later ones are lost.",
        "Widen the terms, and narrow the result once.",
    ),
    "constant": ("A constant here is rounded to {dtype}, by up to half of {spacing}.", _WIDEN),
    "vanished": (
        "A constant here becomes exactly 0 or 1 in {dtype}.",
        "Cast the other operand to FP32 first: a Python number takes that operand's dtype.",
    ),
    "stall": (
        "This multiplies in {dtype} by a factor so near 1 that it changes nothing.",
        "Apply the factor in FP32, together with the rest of the update, and round once.",
    ),
    "whole": (
        "Whole numbers are held in {dtype}, which skips some of those above {stalls:,}.",
        "Keep positions, ids and counts as integers, or in FP32.",
    ),
    "flip": (_ROUNDED + ", which changes a comparison, an index or an order.", _WIDEN),
    "random": (
        "This draws random numbers in {dtype}, which gives only {draws:,} different ones.",
        "Draw them in FP32. For jax.random.categorical, cast the logits to FP32.",
    ),
    "quantization": (_ROUNDED + ", and what follows adds that up or magnifies it.", _WIDEN),
    "saturation": (
        "This clips values that do not fit the narrow float that they are then cast to.",
        "Scale them to fit first, with a scale from their own largest magnitude.",
    ),
    "mask": (
        "A constant here is beyond {dtype}'s range, and becomes infinite.",
        "Mask in FP32, or use a value that the dtype holds, such as half of jnp.finfo(dtype).min.",
    ),
    "invalid": (
        "This gives a NaN or an infinity in FP32 too.",
        "Check its operands: a wider dtype will not help.",
    ),
    **dict.fromkeys(["underflow", "tail"], _UNDERFLOW),
    **dict.fromkeys(["overflow", "caught"], _OVERFLOW),
}


def hits_of(symptom: Symptom) -> Iterator[Hit]:
    """One for each line that has a large part in it."""
    lines: dict[Any, list[Cause]] = {}
    for cause in symptom.causes:
        lines.setdefault(Site.of(cause.op.origin).users[:2], []).append(cause)
    scores = {line: sum(map(symptom.causes.__getitem__, lines[line])) for line in lines}
    shows = f"Measured against FP32, {symptom.text}."
    hit = Hit(symptom.node.site, "", "", error=symptom.error, measurement=shows)
    if not lines:
        yield hit._replace(problem="It was so when it came in.", fix="Check the arguments.")
    state = symptom.state if symptom.node.is_narrow else None
    for rank, line in enumerate(sorted(lines, key=scores.__getitem__, reverse=True)[:3]):
        if not rank or scores[line] > sum(scores.values()) / 4:
            problem, fix = _in_words(cause := lines[line][0])
            hit = hit._replace(site=Site.of(cause.op.origin), problem=problem, kind=cause.kind)
            if state and state.is_narrow:
                fix = f"Store {state.name} in FP32, or round its update stochastically."
                hit = hit._replace(stored=state)
            yield hit._replace(fix=fix, ops=() if cause.kind == "invalid" else _Region(symptom))


def explains(rule: str, measured: Hit) -> bool:
    """Whether a rule's finding gives the reason for what was measured on its line."""
    if rule == "unsaturated-fp8":
        return measured.kind in ("overflow", "caught")
    return measured.kind not in OF_RANGE


def _in_words(cause: Cause) -> tuple[str, str]:
    op = cause.op
    dtype = next(filter(narrow, (*op.dtypes, *op.operand_dtypes)), jnp.dtype(jnp.bfloat16))
    info = jnp.finfo(dtype)
    problem, fix = _WORDS[cause.kind]
    numbers = {"tiny": float(info.tiny), "largest": float(info.max), "draws": 2**info.nmant}
    return problem.format(
        dtype=dtype, spacing=spacing(dtype), stalls=stalls_at(dtype), **numbers
    ), fix


class _Region:
    """The ops from a symptom's causes to where it shows. Only `mend` looks for them."""

    def __init__(self, symptom: Symptom):
        self._symptom = symptom

    def __iter__(self) -> Iterator[Node]:
        node, sizes = self._symptom.node, self._symptom.sizes
        blamed = self._symptom.causes
        # Once the worst cause is gone, the next would be found, so all that count go at once.
        fresh = {c for c, size in sizes.items() if not c.is_noise and size > 0.002} | blamed.keys()
        far = {c for c in fresh if c.is_noise or c.kind in OF_RANGE or c.kind == "tail"}
        far |= {
            c
            for c, size in sizes.items()
            if c.is_noise and size > 0.02 and not node.site.in_gradient
        }
        near = list(upstream([node], lambda n: n.op not in CONTRACTIONS))
        everything = list(upstream([node], lambda n: True)) if far else []
        for causes, history in ((fresh - far, near), (far, everything)):
            places = {place_of(cause.op.origin) for cause in causes}
            starts = [n for n in history if n.origin and place_of(n.origin) in places]
            yield from between(starts, history)
        if any(cause.kind in OF_RANGE for cause in blamed) and node.is_narrow:
            # What does not fit the dtype here may not fit it further on either.
            yield from downstream(node, lambda n: n.is_narrow)
