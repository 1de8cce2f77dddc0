"""A value of the program beside its twin's, with the causes of the difference."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxprec.audit.twin.host import narrow, widen

Kind = Literal[
    "rounding",
    "absorption",  # A sum lost much of its smaller addend.
    "serial",  # One op added many terms, and rounded after each.
    "constant",
    "vanished",  # A constant became 0 or 1.
    "stall",  # A factor near 1 changed nothing.
    "whole",  # Whole numbers were rounded.
    "flip",  # A rounding changed a comparison, an index or an order.
    "random",  # Random numbers were drawn with few bits.
    "quantization",  # A rounding within the range of a float of 8 bits or fewer.
    "underflow",
    "tail",  # Only the negligible tail of an exponential underflowed.
    "saturation",
    "overflow",
    "mask",  # A large negative constant became infinite.
    "caught",  # The program tested for an overflow, and found one.
    "invalid",  # A NaN that FP32 gives too.
    "excused",
]
OF_RANGE = {"underflow", "saturation", "overflow", "caught", "mask"}
"""The kinds that no sound program has much of. The others are in every narrow one."""
MASK = -9e3
"""What is below this stands for minus infinity. It is above -1e4 in BF16."""

_WHOLE_UP_TO, _SAMPLE, _CHUNK = 2**15, 2**13, 2**16


class Cause(NamedTuple):
    """One source of error.

    Attributes:
      op: Where it was born. One op stands for all of the same place in the source.
      is_noise: Whether it has since entered a matmul, or left a backward pass, at a harmless size.
        That is the price of narrow matmuls, and only a wrong result makes it a fault.
    """

    op: Any
    kind: Kind
    is_noise: bool = False


EXCUSED = Cause(None, "excused")
Shares = dict[Cause, float]
"""Each cause's part of a squared error. They add up to 1."""


class Difference(NamedTuple):
    """Mean squares, over the elements that are finite on both sides and are no mask.

    For integers, `error` is the fraction that differs and `power` is 1.
    """

    error: float = 0.0
    power: float = 0.0
    is_broken: bool = False

    @property
    def relative(self) -> float:
        return math.sqrt(self.error / self.power) if self.power else math.inf if self.error else 0.0

    @property
    def is_only_noise(self) -> bool:
        """Whether it is zero but for rounding, as the compensation of a Kahan sum is."""
        return self.relative > 2**10


@dataclasses.dataclass(eq=False, slots=True)
class Pair:
    """Arrays are never changed in place, so pairs share them.

    Attributes:
      own: In the program's dtype.
      twin: None if it has the same values.
      broken: The causes of a NaN in `own`, or of an infinity that the twin lacks.
      is_gradient: Whether a backward pass made it.
      follows_gradient: Whether it depends on one.
    """

    own: Any
    twin: Any = None
    difference: Difference = Difference()  # noqa: RUF009
    shares: Shares = dataclasses.field(default_factory=dict)
    broken: tuple[Cause, ...] = ()
    is_gradient: bool = False
    follows_gradient: bool = False

    @property
    def wide(self) -> Any:
        return widen(self.own) if self.twin is None else self.twin

    @property
    def reference(self) -> Any:
        """The twin's values, in any dtype."""
        return self.own if self.twin is None else self.twin

    def holding(self, own: Any, twin: Any) -> "Pair":
        """The same elements in another arrangement."""
        flags = self.is_gradient, self.follows_gradient
        return Pair(own, twin, self.difference, self.shares, self.broken, *flags)


def is_inexact(x: Any) -> bool:
    return isinstance(x, np.ndarray) and (x.dtype.kind in "fc" or narrow(x.dtype))


@functools.lru_cache(256)
def _places(shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    flat = np.sort(np.random.default_rng(0).integers(math.prod(shape), size=_SAMPLE))
    return flat, np.unravel_index(flat, shape)


def pick(x: np.ndarray) -> np.ndarray:
    """All of a small array, and of a large one the same places whenever the shape is the same."""
    if x.size <= _WHOLE_UP_TO:
        return x.ravel()
    flat, places = _places(x.shape)
    return x.ravel()[flat] if x.flags.c_contiguous else x[places]


def is_sampled(x: np.ndarray) -> bool:
    return x.size > _WHOLE_UP_TO


def doubles(x: np.ndarray) -> np.ndarray:
    """Of a vector. The squares of what FP32 can hold need FP64."""
    return x.astype(complex).view(float) if x.dtype.kind == "c" else widen(x).astype(float)


def sample(x: np.ndarray) -> np.ndarray:
    return doubles(pick(x))


def chunks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    flat = [x.ravel() for x in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        yield [doubles(x[start : start + _CHUNK]) for x in flat]


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """BLAS would wake its threads for each, which then spin."""
    return float(np.einsum("i,i", a, b))


def counted(own: np.ndarray, twin: np.ndarray) -> Any:
    """An index of the elements that a `Difference` is taken over."""
    if (total := dot(own, own) + dot(twin, twin)) < 1e5 * twin.size:
        return slice(None)
    kept = np.isfinite(own) & np.isfinite(twin) if not math.isfinite(total) else twin == twin
    lowest = twin.min(where=kept, initial=0)
    has_mask = lowest < MASK and twin.max(where=kept, initial=lowest) > lowest / 100
    return kept & (twin > MASK) if has_mask else kept


def differ(own: np.ndarray, twin: np.ndarray, kept: Any = None) -> Difference:
    """Of two vectors of doubles."""
    kept = counted(own, twin) if kept is None else kept
    is_broken = not isinstance(kept, slice) and bool((~np.isfinite(own) & (own != twin)).any())
    twin = twin[kept]
    error, count = own[kept] - twin, max(twin.size, 1)
    return Difference(dot(error, error) / count, dot(twin, twin) / count, is_broken)


def differ_in_full(own: np.ndarray, twin: np.ndarray) -> Difference:
    parts = [(len(a) / own.size, differ(a, b)) for a, b in chunks(own, twin)]
    return Difference(
        sum(weight * part.error for weight, part in parts),
        sum(weight * part.power for weight, part in parts),
        any(part.is_broken for _, part in parts),
    )


def mixed(parts: Iterable[tuple[float, Shares]]) -> Shares:
    """Weighted. A cause with no weight is kept, for it may yet be the cause of a NaN."""
    parts = [(weight, shares) for weight, shares in parts if shares]
    if len(parts) < 2:
        return parts[0][1] if parts else {}
    total = sum(weight for weight, _ in parts)
    result: Shares = {}
    for weight, shares in parts:
        weight = weight / total if 0 < total < math.inf else 1 / len(parts)
        for cause, share in shares.items():
            result[cause] = result.get(cause, 0.0) + weight * share
    return _pruned(result) if len(result) > 32 else result


def _pruned(shares: Shares) -> Shares:
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    rare = [cause for cause in ranked[16:] if cause.kind in ("underflow", "tail", "vanished")]
    kept = {cause: shares[cause] for cause in (*ranked[:16], *rare[:4])}
    rest = Cause(None, "rounding", is_noise=True)
    return kept | {rest: kept.get(rest, 0.0) + max(1 - sum(kept.values()), 0)}


class Tally:
    """The values that one place of a program has had, in all its passes and on all its devices."""

    def __init__(self) -> None:
        self.difference, self.shares, self.is_gradient = Difference(), Shares(), False
        self.count = 0

    def add(self, pair: Pair, difference: Difference) -> None:
        old = self.difference
        self.shares = mixed([(old.error, self.shares), (difference.error, pair.shares)])
        sums = old.error + difference.error, old.power + difference.power
        self.difference = Difference(*sums, old.is_broken or bool(pair.broken))
        self.is_gradient, self.count = pair.is_gradient, self.count + 1
