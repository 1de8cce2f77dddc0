"""Tracing only the usual case of a branch on the data.

On a GPU, the host reads the predicate of each `cond` and of each `while` of unknown length, and the
device waits. So a training step has two programs. The optimistic one takes the usual side of every
such branch, and notes whether that was wrong. Only then is the general one run in its place.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jaxtyping import Bool


@dataclasses.dataclass
class Assumptions:
    """Those made directly in one trace. A value of an inner trace could not leave it."""

    optimistic: bool
    trace: Any = dataclasses.field(default_factory=core.get_opaque_trace_state)
    failures: list[Array] = dataclasses.field(default_factory=list)

    def failed(self) -> Bool[Array, ""] | None:
        """None if there is none."""
        return jnp.stack(self.failures).any() if self.failures else None


_open = contextvars.ContextVar[Assumptions | None]("assumptions", default=None)


def assume(holds: Bool[Array, "*any"]) -> bool:
    """Whether the caller may trace only the case in which all of `holds` is true.

    Where it is not, that code may give anything, but must neither hang nor leave its buffers.
    """
    if (noted := _current()) is None:
        return False
    noted.failures.append(~holds.all())
    return noted.optimistic


def is_optimistic() -> bool | None:
    """None if nothing notes what is assumed here."""
    return None if (noted := _current()) is None else noted.optimistic


@contextlib.contextmanager
def noting_assumptions(optimistic: bool | None) -> Iterator[Assumptions]:
    """The caller must discard an optimistic result that has `failed`. None notes nothing."""
    noted = Assumptions(bool(optimistic))
    token = _open.set(None if optimistic is None else noted)
    try:
        yield noted
    finally:
        _open.reset(token)


def _current() -> Assumptions | None:
    noted = _open.get()
    return noted if noted and noted.trace == core.get_opaque_trace_state() else None
