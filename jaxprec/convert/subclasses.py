"""Converting a subclass of one of Flax's layers, and leaving its own code as it is."""

import copyreg
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any


def own_classes(cls: type, base: type) -> list[type]:
    """Those that come between `cls` and `base` or our subclass of it, `cls` included."""
    before = cls.__mro__[: cls.__mro__.index(base)]
    return [own for own in before if not own.__module__.startswith("jaxprec.")]


def names_used(cls: type) -> Iterator[set[str]]:
    """For each method that `cls` itself defines, the attributes and globals that it names."""

    def names(code: types.CodeType) -> set[str]:
        inner = (names(x) for x in code.co_consts if isinstance(x, types.CodeType))
        return set(code.co_names).union(*inner)

    for member in vars(cls).values():
        if code := getattr(inspect.unwrap(member), "__code__", None):
            yield names(code)


def replaces_call(cls: type, base: type) -> bool:
    """Whether a subclass has a `__call__` that never calls its parent's."""
    return any(
        _defines_call(own) and not any("__call__" in names for names in names_used(own))
        for own in own_classes(cls, base)
    )


def skips_super(cls: type, base: type) -> bool:
    """Whether a subclass calls its parent as `Parent.__call__(self, x)`."""
    callers = filter(_defines_call, own_classes(cls, base))
    used = (names for own in callers for names in names_used(own))
    return any("__call__" in names and "super" not in names for names in used)


def _defines_call(cls: type) -> bool:
    # A lifted transform, such as `linen.remat(Dense)`, only wraps the method that it inherits.
    inherited = (vars(parent).get("__call__") for parent in cls.__mro__[1:])
    own = inspect.unwrap(vars(cls)["__call__"]) if "__call__" in vars(cls) else None
    return own is not None and own not in map(inspect.unwrap, filter(None, inherited))


@functools.cache
def extended(cls: Any, ours: type | None, wrap_call: Callable | None = None) -> type:
    """A class named as the NNX class `cls` is, in which `super()` finds `ours` before Flax's."""
    bases = (cls,) if ours is None else (ours,) if issubclass(ours, cls) else (cls, ours)
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    if wrap_call:
        body["__call__"] = functools.wraps(cls.__call__)(wrap_call(cls.__call__))
        # The wrapper is no new code that could look across tokens.
        body |= {name: x for name, x in vars(cls).items() if name == "sequence_parallel"}
    # Pickle would look the name up, and find `cls`. Only a metaclass can tell it otherwise.
    metaclass = type(type(cls).__name__, (type(cls),), {})
    made = metaclass(cls.__name__, bases, body, pytree=cls._pytree__is_pytree)
    arguments = cls, ours, wrap_call
    copyreg.pickle(metaclass, lambda x: (extended, arguments) if x is made else x.__qualname__)
    return made
