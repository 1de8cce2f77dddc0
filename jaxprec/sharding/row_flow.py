"""Following values through a program that was traced for two sizes of batch.

A dimension that differs between the two runs over rows, and a literal that differs counts them.
`row_rules` judges each operation.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

import jaxprec
from jaxprec.programs.bodies import CALLS, body_of, scan_counts
from jaxprec.sharding.row_rules import Kind, Mixing, Value, joined, judge, result_of, row_dims

_PACKAGE = Path(jaxprec.__file__).parent
_CLOSED = {"custom_jvp_call", "custom_vjp_call", "shard_map"}
"""Calls whose bodies cannot be changed."""


@dataclasses.dataclass
class Op:
    """Attributes:

    where: Its line of source. None for one of our own kernels or models, which keep rows apart.
    is_averaged: Whether its counts will be the whole batch's, and its sums estimates of those.
    twin: The same equation, for more rows.
    totals: Which of its results it sums over the rows, once it has been run.
    """

    equation: Any
    where: str | None
    bodies: list["Body"]
    is_averaged: bool = False
    twin: Any = None
    totals: Sequence[bool] = ()

    @property
    def has_authors_gradient(self) -> bool:
        is_custom = self.equation.primitive.name == "custom_vjp_call"
        return is_custom and bool(self.where) and not Path(str(self.where)).is_relative_to(_PACKAGE)

    def run(self, inputs: list[Value], rows: int) -> list[Value]:
        """`rows` are the twin's."""
        equation, name = self.equation, self.equation.primitive.name
        if self.twin:
            pairs = zip(inputs, equation.invars, self.twin.invars, strict=True)
            inputs = [self._counted(x, *pair) for x, *pair in pairs]
        if name in _CLOSED and self.is_averaged:
            return self._closed(inputs, rows)
        if name in CALLS:
            return self.bodies[0].run(inputs, rows)
        if name == "cond":
            choices = zip(*(body.run(inputs[1:], rows) for body in self.bodies), strict=True)
            return [self._chosen(joined(*choice), inputs[0]) for choice in choices]
        if name in ("scan", "while"):
            return self._loop(inputs, rows)
        result = result_of(name, inputs)
        if self.twin:
            # The larger comes first, since a part of a single row would look like all of it.
            where = self.where or ""
            result = judge(self.twin, equation, where, inputs, result, rows, self.is_averaged)
        elif name == "random_bits":
            result = joined(result, Value(Kind.FIXED, (Mixing("it draws random numbers"),)))
        return self._summed([result] * len(equation.outvars))

    def _counted(self, value: Value, own: Any, other: Any) -> Value:
        value = value._replace(kind=Kind.COUNT) if differ(own, other) else value
        # As a float it is the whole batch's. An integer may still index the rows.
        uses = [own] if self.bodies else self.equation.outvars
        is_exact = self.is_averaged and any(_is_a(x, jnp.inexact) for x in uses)
        return value._replace(kind=Kind.FIXED) if is_exact and value.kind == Kind.COUNT else value

    def _summed(self, results: list[Value]) -> list[Value]:
        if not (self.is_averaged and any(map(row_dims, self.equation.invars, self.twin.invars))):
            return results
        pairs = zip(results, self.equation.outvars, self.twin.outvars, strict=True)
        self.totals = [
            x.kind > Kind.FIXED and not row_dims(own, other) and _is_a(own, jnp.number)
            for x, own, other in pairs
        ]
        flagged = zip(results, self.totals, strict=True)
        return [x._replace(kind=Kind.DATA) if is_total else x for x, is_total in flagged]

    def _closed(self, inputs: list[Value], rows: int) -> list[Value]:
        """Inside, results must add up over groups of rows as they are."""
        results = self.bodies[0].run(inputs, rows)
        pairs = zip(inputs, self.equation.invars, self.twin.invars, strict=True)
        if any(x.kind == Kind.DATA and not row_dims(*pair) for x, *pair in pairs):
            what = "it gives a total over the rows to a function with a gradient of its own"
            mixed = Value(Kind.DATA, (Mixing(what, self.where or ""),))
            return [joined(x, mixed) for x in results]
        return self._summed(results)

    def _chosen(self, value: Value, choice: Value) -> Value:
        if choice.kind > Kind.FIXED and self.where:
            mixing = Mixing("it branches on the whole batch", self.where)
            return joined(value, choice, Value(Kind.DATA, (mixing,)))
        return joined(value, choice._replace(kind=Kind.ZERO))

    def _loop(self, inputs: list[Value], rows: int) -> list[Value]:
        params, body = self.equation.params, self.bodies[-1]
        if self.equation.primitive.name == "while":
            test, inputs = inputs[: params["cond_nconsts"]], inputs[params["cond_nconsts"] :]
            start, stop = params["body_nconsts"], len(inputs)
        else:
            test, (start, carried_count) = None, scan_counts(self.equation)
            stop = start + carried_count
            if self.twin and params["length"] != self.twin.params["length"]:
                is_shared = stop > start or joined(*inputs[:start]).kind > Kind.FIXED
                mixings = (Mixing("it loops over rows that share a value", self.where or ""),)
                result = joined(*inputs, Value(Kind.DATA, mixings if is_shared else ()))
                return [result] * len(self.equation.outvars)
        while True:
            results = body.run(inputs, rows)
            carried = list(map(joined, inputs[start:stop], results))
            if carried == inputs[start:stop]:
                break
            inputs = inputs[:start] + carried + inputs[stop:]
        if test is None:
            return carried + results[stop - start :]
        (goes_on,) = self.bodies[0].run(test + carried, rows)
        return [self._chosen(value, goes_on) for value in carried]


@dataclasses.dataclass
class Body:
    jaxpr: Any
    ops: list[Op]

    @classmethod
    def of(
        cls,
        jaxpr: Any,
        around: str | None = "",
        *,
        is_averaged: bool = False,
        is_ours: bool = False,
    ) -> "Body":
        ops = []
        for equation in jaxpr.eqns:
            name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
            # Autocast gives our matmul, and all that is in it, the line of the one it replaced.
            is_matmul = is_ours or (name == "custom_vjp_call" and _is_our_matmul(inner[0]))
            where = None if is_matmul else _where(equation, around)
            if name == "while":
                inner = [body_of(equation.params[key]) for key in ("cond_jaxpr", "body_jaxpr")]
            is_closed = is_averaged and name in _CLOSED
            if not (name in CALLS or name in ("scan", "while", "cond") or is_closed):
                inner = []
            options = {"is_averaged": is_averaged and not is_closed, "is_ours": is_matmul}
            bodies = [cls.of(x, where, **options) for x in inner]
            # Our own sums need estimating too.
            ops.append(Op(equation, (where or "") if is_averaged else where, bodies, is_averaged))
        return cls(jaxpr, ops)

    def pair_with(self, twin: "Body") -> Mixing | None:
        """Gives each op its twin, or says that the programs differ."""
        for op, other in itertools.zip_longest(self.judged(), twin.judged()):
            if not (op and other and _signature(op.equation) == _signature(other.equation)):
                what = "its operations change with the number of rows"
                return Mixing(what, (op or other).where or "")
            op.twin = other.equation
            for own, theirs in zip(op.bodies, other.bodies, strict=False):
                if op.is_averaged and any(map(differ, own.jaxpr.outvars, theirs.jaxpr.outvars)):
                    return Mixing("a loop or a call returns the number of rows", op.where or "")
        return None

    def judged(self) -> Iterator[Op]:
        for op in self.ops:
            if op.where is not None:
                yield op
            for body in op.bodies:
                yield from body.judged()

    def run(self, inputs: Sequence[Value], rows: int) -> list[Value]:
        known = dict(zip(self.jaxpr.invars, inputs, strict=True))
        for op in self.ops:
            results = op.run([find(known, variable) for variable in op.equation.invars], rows)
            known.update(zip(op.equation.outvars, results, strict=True))
        return [find(known, variable) for variable in self.jaxpr.outvars]


def find(known: dict[Any, Value], variable: Any) -> Value:
    if isinstance(variable, core.Literal):
        return Value(Kind.FIXED if np.any(variable.val) else Kind.ZERO)
    return known.get(variable, Value(Kind.FIXED))


def differ(own: Any, other: Any) -> bool:
    literals = isinstance(own, core.Literal) and isinstance(other, core.Literal)
    return literals and np.asarray(own.val).tobytes() != np.asarray(other.val).tobytes()


def _signature(equation: Any) -> tuple:
    return equation.primitive, len(equation.invars), len(equation.outvars)


def _is_a(atom: Any, kind: Any) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, kind))


def _where(equation: Any, around: str | None) -> str | None:
    """The author's line, or `around` for an equation inside one of JAX's own functions."""
    traceback = equation.source_info.traceback
    frames = itertools.takewhile(
        lambda frame: "trace_to_jaxpr" not in frame.function_name,
        traceback.frames if traceback else (),
    )
    frame = next((frame for frame in frames if not _is_jax(frame.file_name)), None)
    if frame is None:
        return around
    return None if _keeps_rows_apart(frame.file_name) else f"{frame.file_name}:{frame.line_num}"


def _is_our_matmul(body: Any) -> bool:
    return f" at {_PACKAGE / 'matmul'}/" in (body.debug_info.func_src_info or "")


@functools.cache
def _is_jax(file: str) -> bool:
    return Path(file).is_relative_to(Path(jax.__file__).parent)


@functools.cache
def _keeps_rows_apart(file: str) -> bool:
    """These sort tokens by expert, or share a scale, and are tested to give each row its own."""
    path = Path(file)
    ours = [_PACKAGE / name for name in ("ops", "matmul", "formats", "parallel", "models")]
    # In a clone, `models` lies beside the package.
    ours += [_PACKAGE.parent / "models", _PACKAGE / "train" / "tasks" / "language.py"]
    is_ours = any(map(path.is_relative_to, ours)) and "norm" not in path.stem
    return is_ours or "transformer_engine" in path.parts
