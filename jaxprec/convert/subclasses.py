"""Converting a subclass of one of Flax's layers, and leaving its own code as it is."""

import copyreg
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("jaxprec.")


def extends_ours(layer: Any) -> bool:
    return any(map(is_ours, type(layer).__mro__))


def own_classes(cls: type, base: type) -> list[type]:
    """Those between `cls` and `base`, `cls` included, less ours and any that a policy made."""
    before = cls.__mro__[: cls.__mro__.index(base)]
    return [own for own in before if not (is_ours(own) or "_made" in vars(own))]


def names_used(cls: type) -> Iterator[set[str]]:
    """For each method that `cls` itself defines, the attributes and globals that it names."""

    def names(code: types.CodeType) -> set[str]:
        inner = (names(x) for x in code.co_consts if isinstance(x, types.CodeType))
        return set(code.co_names).union(*inner)

    for member in vars(cls).values():
        if code := getattr(inspect.unwrap(member), "__code__", None):
            yield names(code)


def replaces_call(cls: type, base: type, needs: frozenset[str] = frozenset()) -> bool:
    """Whether a subclass has a `__call__` that never calls its parent's, by the names `needs`."""
    return any(
        _defines_call(own) and not any({"__call__", *needs} <= names for names in names_used(own))
        for own in own_classes(cls, base)
    )


def _defines_call(cls: type) -> bool:
    # A lifted transform, such as `linen.remat(Dense)`, only wraps the method that it inherits.
    inherited = (vars(parent).get("__call__") for parent in cls.__mro__[1:])
    own = inspect.unwrap(vars(cls)["__call__"]) if "__call__" in vars(cls) else None
    return own is not None and own not in map(inspect.unwrap, filter(None, inherited))


@functools.cache
def extended(cls: Any, ours: type) -> type:
    """A class like the NNX class `cls`, in which `super()` finds `ours` before Flax's."""
    bases = (ours,) if issubclass(ours, cls) else (cls, ours)
    return named_as(cls, bases, {}, (extended, (cls, ours)))


def named_as(cls: Any, bases: tuple, body: dict[str, Any], recipe: tuple[Callable, tuple]) -> type:
    """An NNX class with the name of `cls`. It is pickled as `recipe`, the call that makes it."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    # Pickle would look the name up, and find `cls`. Only a metaclass can tell it otherwise.
    metaclass = type(type(cls).__name__, (type(cls),), {})
    body = names | body | {"_made": True}
    made = metaclass(cls.__name__, bases, body, pytree=cls._pytree__is_pytree)
    copyreg.pickle(metaclass, lambda x: recipe if x is made else x.__qualname__)
    return made
