"""Keeping a constant's rounding in the traced program. This adapts JAX's private API.

JAX rounds the 0.999 of `x * 0.999` while it traces, so a BF16 program holds only a 1, and its FP32
twin would be as wrong as it is. Here such a constant stays FP32, and is followed by its cast.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.numpy import array_constructors

from jaxprec.dtypes import is_narrow

# It is one thread's own, and part of the key of JAX's caches, which so never mix the two kinds.
_unfolding = jax.make_user_context(False)
_lock = threading.RLock()


@contextlib.contextmanager
def unfolded_constants() -> Iterator[None]:
    cast, rules = lax.convert_element_type_p, partial_eval.const_fold_rules
    with (
        _lock,
        _unfolding(True),
        mock.patch.dict(rules, {cast: functools.partial(_fold, rules[cast])}),
        mock.patch.object(lax, "_convert_element_type", _converting(lax._convert_element_type)),
        mock.patch.object(array_constructors, "array", _making(array_constructors.array)),
        mock.patch.object(jnp, "array", _making(jnp.array)),
    ):
        yield


def _unrounded(value: Any, dtype: Any) -> np.ndarray | None:
    """A value from the host in FP32, if `dtype` would change it."""
    if not (_unfolding.value and dtype is not None and is_narrow(dtype)):
        return None
    leaves = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(x, int | float | np.ndarray | np.generic) for x in leaves):
        return None
    if np.iscomplexobj(value):
        return None
    with np.errstate(all="ignore"):
        wide = np.array(value, np.float32)
        rounded = wide.astype(dtype).astype(np.float32)
    return None if np.array_equal(wide, rounded, equal_nan=True) else wide


def _fold(original: Callable, constants: list[Any], params: dict[str, Any], avals: Any) -> Any:
    is_exact = _unrounded(constants[0], params["new_dtype"]) is None
    return original(constants, params, avals) if is_exact else None


def _converting(original: Callable) -> Callable:
    def convert(operand: Any, new_dtype: Any = None, *args: Any, **options: Any) -> Any:
        wide = _unrounded(operand, new_dtype)
        return original(operand if wide is None else jnp.asarray(wide), new_dtype, *args, **options)

    return convert


def _making(original: Callable) -> Callable:
    def array(object: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
        wide = _unrounded(object, dtype)
        return original(object if wide is None else jnp.asarray(wide), dtype, *args, **options)

    return array
