"""Sharing out the error of an op's result among its causes.

The part that is born in an op is its result less its unrounded result. The rest is inherited, and
goes to the operands' causes by how far each operand's error moves the result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprec.audit import primitives
from jaxprec.audit.sites import place_of
from jaxprec.audit.twin import host
from jaxprec.audit.twin.ops import Op, is_mask
from jaxprec.audit.twin.pairs import (
    EXCUSED,
    OF_RANGE,
    Cause,
    Difference,
    Kind,
    Pair,
    Shares,
    counted,
    differ,
    dot,
    is_inexact,
    is_sampled,
    mixed,
    pick,
    sample,
)

_JOINS = {"concatenate", "stack", "dynamic_update_slice", "pad", "scatter"}
_STEPS = {"floor", "ceil", "round", "sign"}
_FEW = 8


def as_noise(shares: Shares) -> Shares:
    def renamed(cause: Cause) -> Cause:
        if cause.is_noise or cause.kind in OF_RANGE or cause is EXCUSED:
            return cause
        return Cause(
            cause.op, "rounding" if cause.kind in ("tail", "vanished") else cause.kind, True
        )

    return _renamed(shares, renamed)


def _renamed(shares: Shares, rename: Callable[[Cause], Cause]) -> Shares:
    result: Shares = {}
    for cause, share in shares.items():
        cause = rename(cause)
        result[cause] = result.get(cause, 0.0) + share
    return result


def measure(pair: Pair, parts: Sequence[Pair], place: Op | None) -> Pair:
    """Completes a pair that was cut or joined from `parts`, or that grew from them unobserved."""
    pair.is_gradient = any(x.is_gradient for x in parts)
    pair.follows_gradient = any(x.follows_gradient for x in parts)
    if not isinstance(pair.own, np.ndarray):
        return pair
    if pair.twin is not None:
        pair.difference = _difference(pair)
        pair.shares = mixed((x.difference.error * x.own.size, x.shares) for x in parts)
    came = _first_broken(parts)
    if pair.difference.is_broken or (came and _is_broken(pair)):
        main = max(pair.shares, key=pair.shares.__getitem__, default=EXCUSED)
        pair.broken = came or (Cause(main.op or place, "overflow"),)
    return pair


def _difference(pair: Pair) -> Difference:
    if is_inexact(pair.own):
        return differ(sample(pair.own), sample(pair.twin))
    return Difference(np.count_nonzero(pair.own != pair.twin) / max(pair.own.size, 1), 1.0)


def _is_broken(pair: Pair) -> bool:
    if not is_inexact(pair.own) or np.isfinite(own := host.widen(pair.own)).all():
        return False
    return bool((~np.isfinite(own) & (own != pair.wide)).any())


def _first_broken(inputs: Sequence[Pair]) -> tuple[Cause, ...]:
    found = [x.broken for x in inputs if x.broken]
    return min(found, key=lambda causes: causes[0].kind == "mask", default=())


class Blame:
    """Explains results.

    Attributes:
      twins_own: For the ops whose twin does something else, the kind of the error that is born.
    """

    def __init__(self, twins_own: dict[tuple, Kind], follows_exp: Callable[[Op], bool]):
        self.twins_own, self._follows_exp = twins_own, follows_exp
        self._places: dict[tuple, Op] = {}

    def cause(self, op: Op, kind: Kind) -> Cause:
        return Cause(self._places.setdefault(place_of(op.origin), op), kind)

    def explain(self, op: Op, inputs: Sequence[Pair], pair: Pair, exact: Any) -> None:
        """Completes `pair`, one of the results that `op` made of `inputs`."""
        pair.is_gradient = op.in_gradient or (
            op.name in primitives.SAME_VALUES and inputs[0].is_gradient
        )
        pair.follows_gradient = op.in_gradient or any(x.follows_gradient for x in inputs)
        if not isinstance(pair.own, np.ndarray) or not pair.own.size:
            return
        wrong = [x for x in inputs if x.twin is not None]
        if pair.twin is None:
            if pair.own.dtype.kind == "f" and not op.move and np.isnan(pick(pair.own)).any():
                pair.broken = _first_broken(inputs) or (self.cause(op, "invalid"),)
            elif (came := _first_broken(inputs)) and _is_broken(pair):
                pair.broken = came
        elif is_inexact(pair.own):
            self._of_floats(op, inputs, wrong, pair, exact)
        else:
            pair.difference = _difference(pair)
            pair.shares = _of_a_choice(op, inputs, wrong, pair)

    def _of_floats(
        self, op: Op, inputs: Sequence[Pair], wrong: list[Pair], pair: Pair, exact: Any
    ) -> None:
        own, twin = sample(pair.own), sample(pair.twin)
        kept = counted(own, twin)
        pair.difference = differ(own, twin, kept)
        error = own[kept] - twin[kept]
        parts = [(1.0, _inherited(op, inputs, wrong, pair))]
        if op.key in self.twins_own:
            inherited = sum(x.difference.error for x in wrong if x.own.shape == pair.own.shape)
            born = max(pair.difference.error - inherited, 0)
            parts = [(inherited, parts[0][1]), (born, {self.cause(op, self.twins_own[op.key]): 1})]
        elif exact is not None:
            unrounded = twin if exact is pair.twin else sample(exact)
            if (born := (own - unrounded)[kept]).any():
                parts = [
                    (_part(error - born, error), parts[0][1]),
                    (_part(born, error), self._born(op, inputs, own[kept], unrounded[kept])),
                ]
        pair.shares = mixed(parts) or {self.cause(op, "rounding"): 1.0}
        if op.name in primitives.CONTRACTIONS or op.name == "reduce_sum":
            pair.shares = _after_a_sum(op, inputs, pair)

        came = _first_broken(inputs)
        # A sample can miss a lone infinity. BF16 has FP32's range, and so seldom makes one.
        may_hide = came or (host.narrow(pair.own.dtype) and pair.own.dtype != jnp.bfloat16)
        if pair.difference.is_broken or (may_hide and is_sampled(pair.own) and _is_broken(pair)):
            pair.broken = self._breaks(op, inputs, pair, exact, came)
        elif came and came[0].kind != "mask" and not (op.name == "select_n" and inputs[0] in wrong):
            # Such as a division by an infinity, which leaves a finite number that is wrong.
            usual = max(x.difference.relative for x in inputs)
            if any(x.broken and np.mean(~np.isfinite(sample(x.own))) > 0.05 for x in inputs):
                usual = 0
            if pair.difference.relative > max(0.02, 4 * usual):
                pair.shares = _of_a_break(came, pair.shares)

    def _born(self, op: Op, inputs: Sequence[Pair], own: np.ndarray, exact: np.ndarray) -> Shares:
        error, info = own - exact, jnp.finfo(op.dtypes[0] if host.narrow(op.dtypes[0]) else "f4")
        bits = op.params.get("mantissa_bits", info.nmant)
        tiny = (
            2.0 ** (2 - 2 ** (op.params["exponent_bits"] - 1))
            if "exponent_bits" in op.params
            else float(info.tiny)
        )
        kind: Kind = "rounding"
        if op.name == "convert_element_type" and not inputs[0].own.ndim and inputs[0].twin is None:
            kind = "vanished" if abs(own[0]) in (0, 1) else "constant"
        elif op.is_serial:
            kind = "serial"
        elif op.name in primitives.SUMS and _absorbs(inputs, error):
            kind = "absorption"
        elif bits < 5:
            kind = "quantization"
        elif exact[0] % 1 == 0 and not (exact % 1).any():
            kind = "whole"
        usual = {self.cause(op, kind): 1.0}
        if not 1e-30 < tiny < 0.1 or kind == "vanished" or not (low := np.abs(exact) < tiny).any():
            return usual
        lost, total = dot(error[low], error[low]), dot(error, error)
        flushed = np.count_nonzero(error[own == 0]) / np.count_nonzero(exact)
        is_negligible = lost < 4.0**-bits / 4 * dot(exact, exact)
        if is_negligible and not flushed:
            return usual
        is_tail = is_negligible and (
            flushed < 0.05 or (not op.in_gradient and self._follows_exp(op))
        )
        below = {self.cause(op, "tail" if is_tail else "underflow"): 1.0}
        return mixed([(max(total - lost, 0), usual), (lost, below)])

    def _breaks(
        self, op: Op, inputs: Sequence[Pair], pair: Pair, exact: Any, came: tuple[Cause, ...]
    ) -> tuple[Cause, ...]:
        own = host.widen(pair.own)
        if came and came[0].kind != "mask":
            return came
        if exact is not None and (np.isfinite(exact) & ~np.isfinite(own)).any():
            return (self.cause(op, "mask" if is_mask(exact) else "overflow"),)
        if came:
            return came
        if np.isnan(pair.twin[~np.isfinite(own)]).all():
            return (self.cause(op, "invalid"),)
        # An operand was rounded onto a pole, or out of the function's domain.
        shares = inputs[1].shares if op.name == "div" and inputs[1].shares else pair.shares
        ranked = sorted((c for c in shares if c.op), key=shares.__getitem__, reverse=True)
        lost = [cause for cause in ranked if cause.kind in ("vanished", "underflow", "tail")]
        others = [c for c in ranked if c.op.key != op.key or len(ranked) == 1]
        found = lost[:2] or others[:1] or [self.cause(op, "overflow")]
        is_chance = not lost and shares.get(EXCUSED, 0) > 0.5
        return tuple(cause._replace(is_noise=is_chance) for cause in found)


def _part(part: np.ndarray, whole: np.ndarray) -> float:
    """Errors that line up, as a running sum's do, count for more than their squares."""
    weight = max(dot(part, whole), 0.1 * dot(part, part))
    return weight if math.isfinite(weight) else 0.0


def _power(x: np.ndarray) -> float:
    return differ(values := sample(x), values).power


def _absorbs(inputs: Sequence[Pair], error: np.ndarray) -> bool:
    return dot(error, error) / error.size > 1e-3 * min(_power(x.own) for x in inputs)


def _inherited(op: Op, inputs: Sequence[Pair], wrong: list[Pair], pair: Pair) -> Shares:
    if op.name == "bitcast_convert_type":
        return {EXCUSED: 1.0} if wrong else {}
    if op.name in _STEPS and wrong:
        return _flipped(wrong[0].shares, 0.0)
    if len({id(x.shares) for x in wrong}) < 2:
        return wrong[0].shares if wrong else {}
    if op.name in host.ELEMENTWISE and all(x.own.dtype.kind != "c" for x in inputs):
        return mixed(zip(_effects(op, inputs), (x.shares for x in wrong), strict=True))
    if op.name in _JOINS and all(is_inexact(x.own) for x in wrong):
        return mixed((x.difference.error * x.own.size, x.shares) for x in wrong)
    return mixed((min(x.difference.relative, 1e3) ** 2, x.shares) for x in wrong)


def _effects(op: Op, inputs: Sequence[Pair]) -> list[float]:
    """How far each wrong operand alone moves an elementwise result."""
    shape, compute = op.equation.outvars[0].aval.shape, host.ELEMENTWISE[op.name]

    def picked(x: np.ndarray) -> np.ndarray:
        x = pick(x if x.shape == shape else np.broadcast_to(x, shape))
        return host.widen(x).astype(float) if is_inexact(x) else x

    twins = [picked(x.reference) for x in inputs]
    base, moves = compute(*twins).astype(float), []
    kept = counted(base, base)
    for at, x in enumerate(inputs):
        if x.twin is not None:
            move = (compute(*twins[:at], picked(x.own), *twins[at + 1 :]) - base)[kept]
            moves.append(np.where(np.isfinite(move), move, 0))
    total = np.sum(moves, axis=0)
    return [_part(move, total) for move in moves]


def _of_a_choice(op: Op, inputs: Sequence[Pair], wrong: list[Pair], pair: Pair) -> Shares:
    """For integers and booleans."""
    if op.name == "bitcast_convert_type":
        # Arithmetic on a float's bits is a rounding by hand, whose steps are meant.
        return {EXCUSED: 1.0}
    shares = _inherited(op, inputs, wrong, pair)
    if any(is_inexact(x.own) for x in wrong):
        if came := _first_broken(inputs):
            is_test = op.name in ("is_finite", "eq", "ne")
            shares = _of_a_break(came, _flipped(shares, pair.difference.error))
            if is_test:
                shares = _renamed(
                    shares, lambda c: c._replace(kind="caught") if c.kind == "overflow" else c
                )
        else:
            shares = _flipped(shares, pair.difference.error)
    if pair.own.size == 1:
        # One verdict on many values: the program skips the step, as under a dynamic loss scale.
        return _renamed(shares, lambda cause: EXCUSED if cause.kind == "caught" else cause)
    return shares


def _of_a_break(causes: tuple[Cause, ...], otherwise: Shares) -> Shares:
    """For a finite value that was made of one that was not."""
    if causes[0].kind == "invalid":
        return otherwise
    return {EXCUSED: 1.0} if causes[0].is_noise else dict.fromkeys(causes, 1 / len(causes))


def _flipped(shares: Shares, fraction: float) -> Shares:
    """Near ties go either way under a matmul's noise, as a ReLU's and a router's do."""
    noise = sum(share for cause, share in shares.items() if cause.is_noise)
    if shares.get(EXCUSED, 0) + noise > 0.35:
        return as_noise(shares) if fraction > 0.3 else {EXCUSED: 1.0}

    def renamed(cause: Cause) -> Cause:
        is_plain = cause.kind in ("rounding", "absorption", "constant", "serial")
        return cause._replace(kind="flip") if is_plain else cause

    return _renamed(shares, renamed)


def _after_a_sum(op: Op, inputs: Sequence[Pair], pair: Pair) -> Shares:
    """Terms of both signs can add up to little by chance, and their errors then look large."""
    is_dot, x = op.name != "reduce_sum", inputs[0]
    if is_dot and (pair.own.size > _FEW or op.name != "dot_general"):
        return pair.shares
    count, power = x.own.size / pair.own.size, _power(x.reference)
    if is_dot:
        count = math.prod(x.own.shape[dim] for dim in op.params["dimension_numbers"][0][0])
        power *= _power(inputs[1].reference)
    if count < 2 or pair.difference.power > count * power / 4:
        return pair.shares
    relative = max(y.difference.relative for y in inputs)
    is_biased = pair.difference.error > 16 * count * power * relative**2

    def renamed(cause: Cause) -> Cause:
        if cause.kind in OF_RANGE or cause is EXCUSED or (is_biased and not cause.is_noise):
            return cause
        return EXCUSED if pair.own.size <= _FEW else cause._replace(is_noise=True)

    return _renamed(pair.shares, renamed)


def entering_a_matmul(pair: Pair) -> Pair:
    return pair if pair.twin is None else dataclasses.replace(pair, shares=as_noise(pair.shares))
