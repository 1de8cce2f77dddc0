"""Telling a gradient that is far above its recent level."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

_MEMORY = 20
"""The level follows about this many steps."""
_LEAST_STEPS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spikes:
    """Every run follows the level, so that one which starts to skip spikes already knows it.

    Attributes:
      log_level: A moving mean of the logarithm of the gradient's norm.
      steps: How many norms it has taken in, up to `_MEMORY`.
      skipped: The spikes so far.
    """

    log_level: Array
    steps: Array
    skipped: Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def after(self, norm: Array, finite: Array, factor: float | None) -> tuple[Self, Array]:
        """With a step's norm taken in, and whether that is over `factor` times the level."""
        # A batch without labels has no gradient, which says nothing of the level.
        counts = finite & (norm > 0)
        rise = jnp.log(norm.astype(jnp.float32)) - self.log_level
        is_spike = jnp.array(False)
        if factor is not None:
            is_spike = counts & (self.steps >= _LEAST_STEPS) & (rise > jnp.log(factor))
            # One spike must not hide the next. Yet it counts for something, or a run whose
            # gradients have grown for good would skip every step from then on.
            rise = jnp.where(is_spike, jnp.log(factor), rise)
        steps = jnp.minimum(self.steps + counts.astype(jnp.int32), _MEMORY)
        level = jnp.where(counts, self.log_level + rise / steps.astype(jnp.float32), self.log_level)
        return type(self)(level, steps, self.skipped + is_spike.astype(jnp.int32)), is_spike
