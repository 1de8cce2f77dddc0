"""Model FLOPs, counted as Megatron does: three forward passes, whatever is computed again."""

import collections
import contextvars
from collections.abc import Callable
from typing import Any

import jax

_tally: contextvars.ContextVar[dict[str, float] | None] = contextvars.ContextVar(
    "tally", default=None
)


def note_flops(forward: float, matmul: str = "native") -> None:
    if (tally := _tally.get()) is not None:
        tally[matmul] += 3 * forward


def training_flops(forward: Callable, *args: Any) -> dict[str, float]:
    """By kind of matmul. It sees jaxprec's layers, once each time that Python calls one."""
    tally: dict[str, float] = collections.defaultdict(float)
    token = _tally.set(tally)
    try:
        jax.eval_shape(lambda *args: forward(*args), *args)
    finally:
        _tally.reset(token)
    return dict(tally)
