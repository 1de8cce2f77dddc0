"""The sizes that the scan's kernels take, and their parameters."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxprec.errors import InputError

CHUNK = 64
"""Tokens, and also a head's width: the rows of one `wgmma`."""
STATE_SIZES = 64, 128
OLDEST_JAX = 0, 11, 2
OLDEST_INTERPRETER = 0, 12, 1
"""Older ones take no `wgmma` operand from registers."""


@dataclasses.dataclass(frozen=True)
class Tiles:
    """No choice changes a bit of the result.

    Attributes:
      heads: How many an SM carries along the sequence, a warpgroup each. They load B and C once.
      stages: The chunks whose operands are in shared memory at once, in that recurrence.
      gradient_stages: Likewise the heads, in the kernel for the gradients of dt, B and C.
    """

    heads: int = 2
    stages: int = 3
    gradient_stages: int = 3

    def __post_init__(self) -> None:
        if self.heads not in (1, 2):
            raise InputError(f"An SM has the registers for 1 or 2 heads: {self}.")
        # With a state of 128, a stage takes 41 KiB for one head, 51 for two and 49 for gradients.
        if not (1 <= self.stages <= 5 - self.heads and 1 <= self.gradient_stages <= 3):
            raise InputError(
                "Shared memory holds 1 to 4 stages of one head, 1 to 3 of two heads, and 1 to 3 "
                f"gradient stages: {self}."
            )


def obstacle(x: Any, b: Any, *, interpret: bool = False) -> str | None:
    """Why `scan` cannot take arrays of these shapes and dtypes, or None if it can."""
    if jax.__version_info__ < (oldest := OLDEST_INTERPRETER if interpret else OLDEST_JAX):
        return f"it needs jax {'.'.join(map(str, oldest))} or later, not {jax.__version__}"
    if wrong := [v.dtype for v in (x, b) if v.dtype != jnp.bfloat16]:
        return f"it needs BF16 activations, not {wrong[0]}"
    if x.shape[-1] != CHUNK:
        return f"it needs heads of {CHUNK}, not {x.shape[-1]}"
    if b.shape[-1] not in STATE_SIZES:
        return f"it needs a state of {' or '.join(map(str, STATE_SIZES))}, not {b.shape[-1]}"
    if x.shape[-2] % b.shape[-2]:
        return f"it needs equal groups of heads, not {x.shape[-2]} heads in {b.shape[-2]}"
    return None
