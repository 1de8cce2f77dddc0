"""Auditing a function that the command line names."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from jaxprec.audit.checker import check
from jaxprec.audit.report import Report
from jaxprec.errors import InputError, suggest
from jaxprec.recipe.own_code import import_source


def check_function(
    target: str, shapes: Sequence[Any], waive: Mapping[str, str], steps: int = 1
) -> Report:
    """`target` is `file.py:function`. With no `shapes`, it may return `(fn, *args)` to audit."""
    source, _, name = target.rpartition(":")
    found = {k: x for k, x in vars(import_source("The target", source)).items() if callable(x)}
    if (fn := found.get(name)) is None:
        raise InputError(f"{source} has no function {name!r}. {suggest(name, found)}")
    if shapes:
        return check(fn, *shapes, steps=steps, waive=waive)
    try:
        inspect.signature(fn).bind()
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called as it is: {error}. Give each argument's shape, as in "
            "--input 'bf16[8,64]', or name a function that returns (fn, *args)."
        ) from None
    made = fn()
    is_pair = isinstance(made, tuple) and made and callable(made[0])
    return check(*(made if is_pair else (fn,)), steps=steps, waive=waive)
