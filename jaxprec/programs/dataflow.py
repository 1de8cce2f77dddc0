"""A traced program as one graph of values, with every call, loop and branch opened."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import core

from jaxprec.programs.bodies import CALLS, body_of, constants_of, scan_counts

Origin = tuple[Any, ...]
"""An equation, and then those around it. It tells apart the calls of one function."""


Linked = TypeVar("Linked", bound=Any)
"""A `Value`, or anything else with `inputs` and `users` of its own type."""


class Value:
    """One result of one equation.

    Attributes:
      op: A primitive's name, or one of these: "input"; "constant"; "carry", whose inputs are a
        loop's first value and its next one; "moved", into or out of a scan or a `shard_map`;
        "branch", which is one of its inputs but the last.
      constant: A constant's own value.
    """

    __slots__ = ("aval", "constant", "dtype", "inputs", "op", "origin", "shape", "size", "users")

    def __init__(
        self, op: str, aval: Any, inputs: list["Value"], origin: Origin = (), constant: Any = None
    ):
        self.op, self.aval, self.inputs, self.origin = op, aval, inputs, origin
        self.constant = constant
        self.users: list[Value] = []
        self.dtype: Any = getattr(aval, "dtype", None)
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.size: int = math.prod(self.shape)

    @property
    def params(self) -> dict[str, Any]:
        return self.origin[0].params


class Dataflow:
    """The values that a program makes of `inputs`.

    Attributes:
      values: Each after its inputs, but for a carry's next value.
      calls: The operands and the results of each. A call has no value of its own.
    """

    def __init__(self, program: Any, inputs: Sequence[Value], around: Origin = ()):
        self.values: list[Value] = []
        self.calls: dict[Origin, tuple[list[Value], list[Value]]] = {}
        self.outputs = self._read(program, inputs, around)
        for value in self.values:
            for source in value.inputs:
                source.users.append(value)

    def _new(self, *fields: Any) -> Value:
        self.values.append(Value(*fields))
        return self.values[-1]

    def _read(self, program: Any, inputs: Sequence[Value], around: Origin) -> list[Value]:
        jaxpr = body_of(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants_of(program), strict=True):
            known[variable] = self._new("constant", variable.aval, [], around, constant)

        def find(variable: Any) -> Value:
            if isinstance(variable, core.Literal):
                return self._new("constant", variable.aval, [], around, variable.val)
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._results((equation, *around), [*map(find, equation.invars)])
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(find, jaxpr.outvars)]

    def _results(self, origin: Origin, inputs: list[Value]) -> list[Value]:
        op, params, outvars = origin[0].primitive.name, origin[0].params, origin[0].outvars
        if op in CALLS:
            self.calls[origin] = inputs, self._read(params[CALLS[op]], inputs, origin)
            return self.calls[origin][1]
        if op == "shard_map":
            inside = self._moved(origin, inputs, body_of(params["jaxpr"]).invars)
            return self._moved(origin, self._read(params["jaxpr"], inside, origin), outvars)
        if op == "scan":
            (fixed, carried), body = scan_counts(origin[0]), params["jaxpr"]
            end = fixed + carried
            each = self._moved(origin, inputs[end:], body_of(body).invars[end:])
            results = self._loop(origin, body, inputs[:fixed], inputs[fixed:end], each)
            return self._moved(origin, results, outvars)
        if op == "while":
            start = params["cond_nconsts"]
            end = start + params["body_nconsts"]
            last = self._loop(origin, params["body_jaxpr"], inputs[start:end], inputs[end:], [])
            (goes_on,) = self._read(params["cond_jaxpr"], inputs[:start] + last, origin)
            return [self._new("branch", x.aval, [x, goes_on], origin) for x in last]
        if op == "cond":
            branches = [self._read(branch, inputs[1:], origin) for branch in params["branches"]]
            return [
                self._new("branch", variable.aval, [*choices, inputs[0]], origin)
                for variable, *choices in zip(outvars, *branches, strict=True)
            ]
        if op == "optimization_barrier":
            return self._moved(origin, inputs, outvars)
        return [self._new(op, variable.aval, inputs, origin) for variable in outvars]

    def _moved(self, origin: Origin, values: list[Value], variables: Sequence[Any]) -> list[Value]:
        pairs = zip(values, variables, strict=True)
        return [self._new("moved", variable.aval, [x], origin) for x, variable in pairs]

    def _loop(
        self, origin: Origin, body: Any, fixed: list[Value], first: list[Value], each: list[Value]
    ) -> list[Value]:
        carries = [self._new("carry", x.aval, [x], origin) for x in first]
        results = self._read(body, fixed + carries + each, origin)
        for carry, result in zip(carries, results, strict=False):
            carry.inputs.append(result)
        return results


def upstream(starts: Iterable[Linked], passes: Callable[[Linked], Any]) -> Iterator[Linked]:
    """`starts` and their history, which goes on behind each value that `passes`."""
    return _search(starts, lambda value: value.inputs if passes(value) else ())


def downstream(start: Linked, passes: Callable[[Linked], Any]) -> Iterator[Linked]:
    """What reads `start`, directly or through values that pass."""
    return _search(start.users, lambda value: value.users if passes(value) else ())


def between(starts: Iterable[Linked], history: Iterable[Linked]) -> list[Linked]:
    """Those of `history` that are among `starts`, or that depend on one by way of the others."""
    within = set(history)
    firsts = (value for value in starts if value in within)
    return list(_search(firsts, lambda value: filter(within.__contains__, value.users)))


def _search(
    starts: Iterable[Linked], onward: Callable[[Linked], Iterable[Linked]]
) -> Iterator[Linked]:
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for value in queue:
        yield value
        for other in onward(value):
            if other not in seen:
                seen.add(other)
                queue.append(other)
