"""A traced program as one graph of values, with every call, loop and branch opened."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxprec.audit.primitives import CALLS, called, is_opaque
from jaxprec.audit.sites import Site
from jaxprec.dtypes import is_narrow
from jaxprec.programs.bodies import body_of, constants_of, scan_counts

_is_narrow = functools.cache(is_narrow)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """One value.

    Attributes:
      op: A primitive's name, or one of these: "input"; "constant"; "carry", whose inputs are a
        loop's first value and its next one; "moved", into or out of a scan or a `shard_map`;
        "branch", which is one of its inputs.
      origin: Its equation, and then those of the calls around it.
      index: Which of the equation's results it is.
      value: A constant's, and an input's if it is a real array.
      trips: A carry's, if its loop's length is known.
      is_manual: Whether it is one device's own, out of the partitioner's reach.
    """

    op: str
    aval: Any
    inputs: list["Node"]
    origin: tuple[Any, ...] = ()
    index: int = 0
    value: Any = None
    name: str = ""
    trips: int | None = None
    is_manual: bool = False
    users: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def params(self) -> dict[str, Any]:
        return self.origin[0].params

    @property
    def key(self) -> tuple[int, ...]:
        """Of its equation, in this one of the calls that may share it."""
        return tuple(map(id, self.origin))

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", np.dtype(bool))

    @property
    def is_narrow(self) -> bool:
        return _is_narrow(self.dtype)

    @property
    def is_inexact(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))

    @property
    def site(self) -> Site:
        return Site.of(self.origin)


class Graph:
    """A program's nodes.

    Attributes:
      nodes: Those that the outputs depend on.
      opaque: Those among them that come from an operation with no inside to read.
    """

    def __init__(self, program: Any, input_names: Sequence[str], inputs: Sequence[Any]):
        variables = body_of(program).invars
        self.inputs = [
            Node("input", v.aval, [], value=x, name=name)
            for v, name, x in zip(variables, input_names, inputs, strict=True)
        ]
        self.outputs = _read(program, self.inputs, (), False)
        self.nodes = list(upstream(self.outputs, lambda node: True))
        self._by_op: dict[str, list[Node]] = {}
        for node in self.nodes:
            self._by_op.setdefault(node.op, []).append(node)
            for source in node.inputs:
                source.users.append(node)
        self.opaque = [
            node
            for op in self._by_op.keys() - _OWN_OPS
            if is_opaque(op)
            for node in self._by_op[op]
            if any(n.is_inexact for n in (node, *node.inputs))
        ]

    def having(self, *ops: str) -> list[Node]:
        return [node for op in ops for node in self._by_op.get(op, ())]

    @functools.cached_property
    def by_key(self) -> dict[tuple[int, ...], Node]:
        """A used result of each primitive."""
        return {node.key: node for node in self.nodes if node.op not in _OWN_OPS}


_OWN_OPS = {"input", "constant", "carry", "moved", "branch"}


def upstream(starts: Iterable[Node], passes: Callable[[Node], bool]) -> Iterator[Node]:
    """`starts` and their history, which goes on behind each node that `passes`."""
    return _search(starts, lambda node: node.inputs if passes(node) else ())


def downstream(start: Node, passes: Callable[[Node], bool]) -> Iterator[Node]:
    """What reads `start`, directly or through nodes that pass."""
    return _search(start.users, lambda node: node.users if passes(node) else ())


def between(starts: Iterable[Node], history: Iterable[Node]) -> list[Node]:
    """Those of `history` that are among `starts`, or that depend on one by way of the others."""
    within = set(history)
    firsts = (node for node in starts if node in within)
    return list(_search(firsts, lambda node: filter(within.__contains__, node.users)))


def _search(starts: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for node in queue:
        yield node
        for other in onward(node):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def _read(program: Any, inputs: Sequence[Node], around: tuple, manual: bool) -> list[Node]:
    jaxpr = body_of(program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, constants_of(program), strict=True):
        known[variable] = Node("constant", variable.aval, [], around, value=value)

    def find(variable: Any) -> Node:
        if isinstance(variable, core.Literal):
            return Node("constant", variable.aval, [], around, value=variable.val)
        return known[variable]

    for equation in jaxpr.eqns:
        results = _results(equation, [find(v) for v in equation.invars], around, manual)
        known.update(zip(equation.outvars, results, strict=True))
    return [find(variable) for variable in jaxpr.outvars]


def _results(equation: Any, inputs: list[Node], around: tuple, manual: bool) -> list[Node]:
    op, params, origin = equation.primitive.name, equation.params, (equation, *around)

    def moved(nodes: Sequence[Node], variables: Sequence[Any]) -> list[Node]:
        return [Node("moved", v.aval, [n], origin) for n, v in zip(nodes, variables, strict=True)]

    def loop(body: Any, fixed: list, first: list, each: list, trips: int | None) -> list[Node]:
        carries = [
            Node("carry", x.aval, [x], origin, at, trips=trips) for at, x in enumerate(first)
        ]
        results = _read(body, fixed + carries + each, origin, manual)
        for carry, result in zip(carries, results, strict=False):
            carry.inputs.append(result)
        return results

    if op in CALLS:
        return _read(*called(equation, inputs), origin, manual)
    if op == "shard_map":
        body, mesh = params["jaxpr"], params["mesh"]
        axes = params.get("newly_manual_axes", params.get("manual_axes", ()))
        whole = manual or all(mesh.shape[axis] == 1 or axis in axes for axis in mesh.axis_names)
        results = _read(body, moved(inputs, body_of(body).invars), origin, whole)
        return moved(results, equation.outvars)
    if op == "scan":
        (fixed, carried), body = scan_counts(equation), params["jaxpr"]
        end = fixed + carried
        each = moved(inputs[end:], body_of(body).invars[end:])
        results = loop(body, inputs[:fixed], inputs[fixed:end], each, params["length"])
        return moved(results, equation.outvars)
    if op == "while":
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        results = loop(params["body_jaxpr"], inputs[start:end], inputs[end:], [], None)
        (goes_on,) = _read(params["cond_jaxpr"], inputs[:start] + results, origin, manual)
        return [Node("branch", x.aval, [x, goes_on], origin, at) for at, x in enumerate(results)]
    if op == "cond":
        branches = [_read(branch, inputs[1:], origin, manual) for branch in params["branches"]]
        return [
            Node("branch", v.aval, [*choices, inputs[0]], origin, at)
            for at, (v, *choices) in enumerate(zip(equation.outvars, *branches, strict=True))
        ]
    if op == "optimization_barrier":
        return inputs
    return [
        Node(op, v.aval, inputs, origin, index, is_manual=manual)
        for index, v in enumerate(equation.outvars)
    ]
