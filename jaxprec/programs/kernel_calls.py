"""Which kernels a program calls, noted while it is traced."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class MatmulCall:
    backend: Any
    is_grouped: bool


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    kernel: str
    dtype: Any
    length: int
    group: int  # The query heads for each key head.
    widths: tuple[int, int]  # Of a query head and of a value head.
    causal: bool
    documents: int | None  # The most in a row, or None for rows that are not packed.


@dataclasses.dataclass(frozen=True)
class NormCall:
    dtype: Any
    width: int
    centre: bool


@dataclasses.dataclass(frozen=True)
class ScanCall:
    kernel: str
    dtype: Any
    group: int  # The heads that share a b and a c.
    widths: tuple[int, int]  # Of a head and of the state.
    documents: int  # The most in a row.


@dataclasses.dataclass(frozen=True)
class ExchangeCall:
    kernel: str
    owners: tuple[str, ...]  # The mesh axes that the experts are sharded over.
    dtype: Any
    tokens: int  # Those of one device.
    width: int
    top_k: int
    experts: int
    capacity: float | None

    @property
    def sizes(self) -> dict[str, Any]:
        """Those for which the exchange is connected."""
        names = "tokens", "width", "top_k", "experts", "capacity"
        return {name: getattr(self, name) for name in names}


Call = MatmulCall | AttentionCall | NormCall | ScanCall | ExchangeCall

_calls: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("calls", default=None)


def note_call(call: Call) -> None:
    if (calls := _calls.get()) is not None and call not in calls:
        calls.append(call)


@contextlib.contextmanager
def noting_calls() -> Iterator[list[Call]]:
    """The distinct calls that are traced inside, in order. It misses what `jit` has cached."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)
