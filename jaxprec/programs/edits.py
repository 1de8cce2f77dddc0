"""Running a traced program with a few of its equations changed, or running a part of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxprec.programs.interpreter import Interpreter, has_body
from jaxprec.programs.replay import bind

Place = tuple[int, ...]
"""The ids of an equation and of those around it, innermost first. Two calls may share a body."""


class Editor(Interpreter):
    """It calls `edit` at the given places, and enters only the bodies that hold one."""

    def __init__(self, places: Iterable[Place]):
        self._places = set(places)
        self._holders = {place[at:] for place in self._places for at in range(1, len(place))}

    def place(self, equation: Any) -> Place:
        return (id(equation), *map(id, self.around))

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        is_edited = self.place(equation) in self._places
        return (self.edit if is_edited else self.unedited)(equation, inputs)

    def edit(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def unedited(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        is_entered = has_body(equation) and self.place(equation) in self._holders
        return (super().apply if is_entered else bind)(equation, inputs)


class Part(NamedTuple):
    """Some of a program's equations. It can be replayed as a jaxpr can."""

    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]
    constvars: Sequence[Any] = ()


def part_of(
    equations: Sequence[Any], given: Sequence[Any], wanted: Sequence[Any], *, effects: bool = False
) -> Part:
    """Those that lead from `given` to `wanted`, and with `effects`, to any such as a print."""
    known = set(given)
    needed, kept = set(variables(wanted)) - known, []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars) or (effects and equation.effects):
            kept.append(equation)
            needed |= set(variables(equation.invars)) - known
    return Part(given, kept[::-1], wanted)


def variables(atoms: Iterable[Any]) -> list[Any]:
    """Without the literals, which cannot be hashed."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
