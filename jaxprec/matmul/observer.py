"""Showing each matmul to whatever measures a run's numerics. An ordinary step has no observer."""

from typing import Any, Protocol, TypeVar

import jax
from jax import Array

from jaxprec.matmul.backend import Backend
from jaxprec.matmul.weight import Weight
from jaxprec.parallel.collectives import Axes

Result = TypeVar("Result")

observing = jax.make_user_context(None)
"""Holds an `Observer`. It is part of jit's cache key, so no step can reuse an observed trace."""


class Observer(Protocol):
    def product(
        self, y: Any, x: Array, w: Weight, backend: Backend, axes: Axes, group_sizes: Array | None
    ) -> Any:
        """`y`, unchanged: the product of `x` and `w`, whole or in segments of columns."""


def observed(
    y: Result,
    x: Array,
    w: Array | Weight,
    backend: Backend,
    axes: Axes = (),
    group_sizes: Array | None = None,
) -> Result:
    observer: Observer | None = observing.value
    if observer is None:
        return y
    weight = w if isinstance(w, Weight) else Weight(w)
    return observer.product(y, x, weight, backend, axes, group_sizes)
