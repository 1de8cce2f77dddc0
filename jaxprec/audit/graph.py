"""The values that a traced program's outputs depend on, with what the rules ask of them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprec.audit.primitives import CALLS, called, is_opaque
from jaxprec.audit.sites import Site
from jaxprec.dtypes import is_narrow
from jaxprec.programs.bodies import body_of
from jaxprec.programs.dataflow import Dataflow, Origin, Value, upstream

_is_narrow = functools.cache(is_narrow)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """One value.

    Attributes:
      op: As a `Value` of a `Dataflow` has it.
      origin: Its equation, and then those of the calls around it.
      index: Which of the equation's results it is.
      value: A constant's, and an input's if it is a real array.
    """

    op: str
    aval: Any
    inputs: list["Node"]
    origin: tuple[Any, ...] = ()
    index: int = 0
    value: Any = None
    name: str = ""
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
    def trips(self) -> int | None:
        """A carry's, if its loop's length is known."""
        return self.params.get("length")

    @property
    def is_manual(self) -> bool:
        """Whether it is one device's own, out of the partitioner's reach."""
        maps = (equation for equation in self.origin if equation.primitive.name == "shard_map")
        return any(_is_fully_manual(equation.params) for equation in maps)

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
        self.outputs = _read(program, self.inputs)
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


class _Reader(Dataflow):
    """It also opens the calls that can be read but not rebuilt, such as a linear solve."""

    def _results(self, origin: Origin, inputs: list[Value]) -> list[Value]:
        if origin[0].primitive.name not in CALLS:
            return super()._results(origin, inputs)
        return self._read(*called(origin[0], inputs), origin)


def _read(program: Any, inputs: Sequence[Node]) -> list[Node]:
    """A program's outputs, with their history."""
    starts = [Value("input", node.aval, []) for node in inputs]
    flow, nodes = _Reader(program, starts), dict(zip(starts, inputs, strict=True))
    made: collections.Counter[tuple[int, str]] = collections.Counter()
    for value in flow.values:
        index = made[id(value.origin), value.op]
        made[id(value.origin), value.op] += 1
        nodes[value] = Node(value.op, value.aval, [], value.origin, index, value.constant)
    for value in flow.values:
        nodes[value].inputs = [nodes[x] for x in value.inputs]
    return [nodes[value] for value in flow.outputs]


def _is_fully_manual(params: dict[str, Any]) -> bool:
    axes = params.get("newly_manual_axes", params.get("manual_axes", ()))
    return all(size == 1 or axis in axes for axis, size in params["mesh"].shape.items())
