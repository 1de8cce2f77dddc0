"""Keeping in a traced program two things that JAX leaves out. This adapts JAX's private API.

JAX rounds the 0.999 of `x * 0.999` while it traces, so a BF16 program holds only a 1, and its FP32
twin would be as wrong as it is. Here such a constant stays FP32, and is followed by its cast.

JAX gives every op of a custom backward rule the line of the forward call. Here a rule that the
user wrote keeps its own lines.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import source_info_util
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.numpy import array_constructors

from jaxprec.audit.sites import is_installed
from jaxprec.dtypes import is_narrow

# It is one thread's own, and part of the key of JAX's caches, which so never mix the two kinds.
_in_detail = jax.make_user_context(False)
_lock = threading.RLock()


@contextlib.contextmanager
def tracing_in_detail() -> Iterator[None]:
    cast, rules = lax.convert_element_type_p, partial_eval.const_fold_rules
    with (
        _lock,
        _in_detail(True),
        mock.patch.dict(rules, {cast: functools.partial(_fold, rules[cast])}),
        mock.patch.object(lax, "_convert_element_type", _converting(lax._convert_element_type)),
        mock.patch.object(array_constructors, "array", _making(array_constructors.array)),
        mock.patch.object(jnp, "array", _making(jnp.array)),
        mock.patch.object(jax.custom_vjp, "__call__", _calling(jax.custom_vjp.__call__)),
    ):
        yield


def _unrounded(value: Any, dtype: Any) -> np.ndarray | None:
    """A value from the host in FP32, if `dtype` would change it."""
    if not (_in_detail.value and dtype is not None and is_narrow(dtype)):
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


def _calling(original: Callable) -> Callable:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        rule = inspect.unwrap(getattr(function.bwd, "func", function.bwd))
        if (
            _in_detail.value
            and hasattr(rule, "__code__")
            and not is_installed(rule.__code__.co_filename)
        ):
            own, function = vars(function), object.__new__(type(function))
            vars(function).update(own, bwd=_with_its_own_lines(own["bwd"]))
        return original(function, *args, **kwargs)

    return call


def _with_its_own_lines(rule: Callable) -> Callable:
    @functools.wraps(rule)
    def backward(*args: Any) -> Any:
        unplaced = source_info_util.SourceInfo(None, source_info_util.current_name_stack())
        with source_info_util.user_context(None):  # It puts back what was there.
            source_info_util._source_info_context.context = unplaced
            return rule(*args)

    return backward
