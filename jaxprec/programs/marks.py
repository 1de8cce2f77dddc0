"""Notes on a traced program's equations, for a transform to read.

They ride in the name stack, as named scopes do, but show in no name.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

_SETTLED = "settled"

reader = jax.make_user_context(None)
"""Set by a transform that will read the marks. Part of jit's key: layers then trace otherwise."""


class _Mark(NamedTuple):
    value: Hashable
    name: str = "mark"

    def wrap(self, names: list[str]) -> None:
        """JAX asks each entry of a name stack to add its name."""


def marked_as(value: Hashable) -> contextlib.AbstractContextManager:
    entries: Any = (_Mark(value),)
    stack = source_info_util.current_name_stack() + source_info_util.NameStack(entries)
    return source_info_util.set_name_stack(stack)


def marks_of(equation: Any) -> list[Any]:
    """Innermost first. Those of the calls and loops around it are on their own equations."""
    stack = equation.source_info.name_stack.stack
    return [entry.value for entry in reversed(stack) if isinstance(entry, _Mark)]


@contextlib.contextmanager
def settled() -> Iterator[None]:
    """For code whose precision is already what it should be. Autocast leaves it as it is."""
    with marked_as(_SETTLED), reader(None):
        yield


def is_settled(equation: Any) -> bool:
    return _SETTLED in marks_of(equation)
