"""Rotary position embeddings with FP32 tables.

BF16 cannot tell position 257 from 256. Tables are made from integer positions in each call and
are never module state, so casting a model cannot reach them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxprec.dtypes import wide_dtype
from jaxprec.errors import InputError, PrecisionError
from jaxprec.ops.indices import as_indices
from jaxprec.programs.xla_cpu import computed_once


class RopeTable(NamedTuple):
    """FP32 arrays of shape [..., T, head_dim / 2]."""

    cos: Array
    sin: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Llama 3's context extension: long waves slow down by `factor`, and short ones stay."""

    factor: float
    original_max_positions: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    kind: Literal["llama3"] = "llama3"

    def __post_init__(self) -> None:
        _check_scaling(self, "low_freq_factor", "high_freq_factor")

    def _slowed_fraction(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_max_positions * frequencies / (2 * math.pi)
        return np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (1, 0))

    def _amplitude(self) -> float:
        return 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """YaRN's context extension.

    Attributes:
      beta_fast: Waves that turn more often than this in the original context stay.
      beta_slow: Waves that turn less often than this slow down by `factor`.
      attention_factor: Multiplies cos and sin. None means 1 + 0.1 ln(factor).
      truncate: Whether the ramp between the two starts and ends at whole pairs.
    """

    factor: float
    original_max_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True
    kind: Literal["yarn"] = "yarn"

    def __post_init__(self) -> None:
        _check_scaling(self, "beta_slow", "beta_fast")

    def _slowed_fraction(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        start, end = (
            pairs * math.log(self.original_max_positions / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - start) / (end - start or 1e-3), 0, 1)

    def _amplitude(self) -> float:
        if self.attention_factor is None:
            return 1 + 0.1 * math.log(self.factor)
        return self.attention_factor


RopeScaling = Llama3Scaling | YarnScaling


def yarn_gain(scaling: RopeScaling | None, mscale: float) -> float:
    return 1.0 if scaling is None else 1 + 0.1 * mscale * math.log(scaling.factor)


def with_mscale(
    scaling: RopeScaling | None, mscale: float, mscale_all_dim: float
) -> RopeScaling | None:
    """DeepSeek's two gains, if both are set, give YaRN's amplitude as their ratio."""
    is_open = isinstance(scaling, YarnScaling) and scaling.attention_factor is None
    if not (is_open and mscale and mscale_all_dim):
        return scaling
    ratio = yarn_gain(scaling, mscale) / yarn_gain(scaling, mscale_all_dim)
    return dataclasses.replace(scaling, attention_factor=ratio)  # type: ignore[type-var]


def _check_scaling(scaling: RopeScaling, lower: str, upper: str) -> None:
    if not (scaling.factor >= 1 and scaling.original_max_positions >= 1):
        raise InputError(f"factor and original_max_positions must be 1 or more in {scaling}.")
    if not 0 < getattr(scaling, lower) < getattr(scaling, upper):
        raise InputError(f"{lower} must lie between 0 and {upper} in {scaling}.")


def rope_table(
    positions: ArrayLike,
    head_dim: int,
    theta: float = 1e4,
    *,
    scaling: RopeScaling | None = None,
    frequencies: Sequence[float] | None = None,
) -> RopeTable:
    """The FP32 table for integer `positions` of shape [..., T].

    To rotate only the first part of each head, give that part's width as `head_dim`.

    Args:
      frequencies: Radians a position for each pair, in place of those that `theta` gives: a
        checkpoint may store its own.
    """
    if not jnp.issubdtype(dtype := jnp.asarray(positions).dtype, jnp.integer):
        raise PrecisionError(
            f"RoPE positions must be integers, not {dtype}: as floats they may already "
            "have been rounded. Make them with jnp.arange and do not cast them."
        )
    if head_dim <= 0 or head_dim % 2:
        raise InputError(f"RoPE rotates pairs, so head_dim must be even and positive: {head_dim}.")
    if not 1 < theta < math.inf:
        raise InputError(f"RoPE's theta must be above 1, not {theta}. The usual value is 10000.")
    steps = float(theta) ** -(np.arange(0, head_dim, 2) / head_dim)
    if frequencies is not None:
        steps = np.asarray(frequencies, np.float64)
        if steps.shape != (head_dim // 2,) or not np.isfinite(steps).all():
            raise InputError(
                f"RoPE needs a finite frequency for each of {head_dim // 2} pairs, not {steps}."
            )
    amplitude = 1.0
    if scaling is not None:
        slowed = scaling._slowed_fraction(steps, theta)
        steps = steps * (1 - slowed + slowed / scaling.factor)
        amplitude = scaling._amplitude()
    angles = _angles(as_indices("positions", positions)[..., None], steps)
    return RopeTable(*(computed_once(f(angles) * amplitude) for f in (jnp.cos, jnp.sin)))


def _angles(positions: Array, frequencies: np.ndarray) -> Array:
    """Their products, less whole turns. An FP32 product would be 0.03 off at a million.

    A turn is 2^32 ticks, so that integers drop the whole turns exactly as they wrap around.
    """
    tick = 2 * math.pi / 2**32
    ticks = np.round(frequencies / tick)
    pair = ticks.astype(np.int64).astype(np.int32), (frequencies - ticks * tick).astype(np.float32)
    whole, rest = (lax.broadcast_to_rank(x, positions.ndim) for x in pair)
    return (positions * whole).astype(jnp.float32) * tick + positions.astype(jnp.float32) * rest


def apply_rope(
    x: Float[Array, "*batch T heads head_dim"], table: RopeTable, *, interleaved: bool = False
) -> Float[Array, "*batch T heads head_dim"]:
    """Rotate `x` in FP32 and return it in its own dtype. Features past the table's pass through.

    Args:
      interleaved: Pair features (0, 1), (2, 3), ... instead of each with its twin in the second
        half of the rotated part.
    """
    x, (cos, sin) = jnp.asarray(x), table
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(f"apply_rope rotates floats, not {x.dtype}. Cast x first.")
    for name, part in (("cos", cos), ("sin", sin)):
        if part.dtype not in (jnp.float32, jnp.float64):
            raise PrecisionError(
                f"RoPE tables must be FP32, but table.{name} is {part.dtype}. Something cast it "
                "after rope_table made it: leave it out of that cast, or pass positions instead."
            )
    fits = 2 <= cos.ndim < x.ndim and cos.shape == sin.shape and cos.shape[-2] == x.shape[-3]
    batch = zip(reversed(cos.shape[:-2]), reversed(x.shape[:-3]), strict=False)
    if not (fits and 2 * cos.shape[-1] <= x.shape[-1] and all(a in (1, b) for a, b in batch)):
        raise InputError(
            "apply_rope takes x of shape [..., T, heads, head_dim] and a table of shape "
            f"[..., T, at most head_dim / 2], but got {x.shape}, cos {cos.shape} and "
            f"sin {sin.shape}."
        )
    wide, pairs = wide_dtype(x.dtype), cos.shape[-1]
    cos, sin = (lax.broadcast_to_rank(t.astype(wide)[..., None, :], x.ndim) for t in (cos, sin))
    turned, rest = jnp.split(x.astype(wide), [2 * pairs], axis=-1)
    if interleaved:
        a, b = jnp.unstack(turned.reshape(*x.shape[:-1], pairs, 2), axis=-1)
    else:
        a, b = jnp.split(turned, 2, axis=-1)
    parts = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        parts = [jnp.stack(parts, axis=-1).reshape(turned.shape)]
    return jnp.concatenate([*parts, rest], axis=-1).astype(x.dtype)
