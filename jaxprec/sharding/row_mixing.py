"""Whether a loss can be taken over a few rows of a batch at a time, and then added up.

Its program is traced for a batch and for one twice as large. A dimension that differs between the
two runs over rows, and a literal that differs counts them. This follows values through the program,
and `row_rules` judges each operation.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

import jaxprec
from jaxprec.programs.kernel_calls import noting_calls
from jaxprec.sharding.row_rules import Kind, Mixing, Value, joined, judge, result_of, row_dims

_PACKAGE = Path(jaxprec.__file__).parent
_CUSTOM_VJP = "custom_vjp_call"
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", _CUSTOM_VJP}
NAMES_AN_AXIS = Mixing("it names an axis of the mesh")


def find_mixing(
    fn: Callable, fixed: Any, batch: Any, gradient: Callable | None = None
) -> Mixing | None:
    """The surest reason, if there is any, why `fn` cannot be run on groups of the batch's rows.

    Args:
      fn: `(fixed, rows) -> (sums, state)`. The groups' sums must add up to the batch's, and
        every group must give the batch's state.
      gradient: Like `fn`. It is judged too if `fn` has a backward pass of its author's own.
    """

    def trace(times: int) -> tuple[Any, Any]:
        rows = jax.tree.map(lambda x: _shaped(x, (times * x.shape[0], *x.shape[1:])), batch)
        return jax.make_jaxpr(fn, return_shape=True)(jax.tree.map(_shaped, fixed), rows)

    try:
        with noting_calls():  # No call of these sizes will run, so none needs checking.
            (program, (sums, _)), (twin, _) = trace(1), trace(2)
    except Exception as error:  # One that is not about the size comes again in the step itself.
        if isinstance(error, NameError) and "unbound axis name" in str(error):
            return NAMES_AN_AXIS
        return Mixing("it cannot be traced for another number of rows")
    body, twin_body = _Body.of(program.jaxpr), _Body.of(twin.jaxpr)
    for op, other in itertools.zip_longest(body.judged(), twin_body.judged()):
        if not (op and other and _signature(op.equation) == _signature(other.equation)):
            return Mixing(
                "its operations change with the number of rows", (op or other).where or ""
            )
        op.twin = other.equation
    inputs = [Value(Kind.FIXED)] * len(jax.tree.leaves(fixed))
    inputs += [Value(Kind.DATA)] * len(jax.tree.leaves(batch))
    results = body.run(inputs, jax.tree.leaves(batch)[0].shape[0])

    found: list[Mixing] = []
    if any(map(row_dims, program.jaxpr.constvars, twin.jaxpr.constvars)):
        found.append(Mixing("it has a constant with a value for each row"))
    names = [
        jax.tree_util.keystr(at[-1:], simple=True) for at, _ in jax.tree.leaves_with_path(sums)
    ]
    outputs = zip(results, program.jaxpr.outvars, twin.jaxpr.outvars, strict=True)
    for name, (value, own, other) in itertools.zip_longest(names, outputs):
        kind = Kind.COUNT if _differ(own, other) else value.kind
        found += value.mixings
        if name is None and kind > Kind.FIXED:
            found.append(Mixing("it changes a variable by what is in the batch"))
        elif name is not None and row_dims(own, other):
            found.append(Mixing(f"its output {name!r} has a value for each row"))
        elif name is not None and kind == Kind.FIXED:
            found.append(Mixing(f"its output {name!r} is no sum over rows", "", True))
    custom = [op.where or "" for op in body.judged() if op.equation.primitive.name == _CUSTOM_VJP]
    if gradient and not all(Path(where).is_relative_to(_PACKAGE) for where in custom):
        found += filter(None, [find_mixing(gradient, fixed, batch)])
    return max(found, key=lambda mixing: mixing.is_certain, default=None)


@dataclasses.dataclass
class _Op:
    """Attributes:

    where: Its line of source. None for one of our own kernels or models, which keep rows apart.
    twin: The same equation, for twice the rows.
    """

    equation: Any
    where: str | None
    bodies: list["_Body"]
    twin: Any = None

    def run(self, inputs: list[Value], rows: int) -> list[Value]:
        equation, name = self.equation, self.equation.primitive.name
        if self.twin:
            pairs = zip(inputs, equation.invars, self.twin.invars, strict=True)
            inputs = [x._replace(kind=Kind.COUNT) if _differ(*pair) else x for x, *pair in pairs]
        if name in _CALLS:
            return self.bodies[0].run(inputs, rows)
        if name == "cond":
            choices = zip(*(body.run(inputs[1:], rows) for body in self.bodies), strict=True)
            return [self._chosen(joined(*choice), inputs[0]) for choice in choices]
        if name in ("scan", "while"):
            return self._loop(inputs, rows)
        result = result_of(name, inputs)
        if self.twin:
            result = judge(equation, self.twin, self.where or "", inputs, result, rows)
        elif name == "random_bits":
            result = joined(result, Value(Kind.FIXED, (Mixing("it draws random numbers"),)))
        return [result] * len(equation.outvars)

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
            test, stop = None, _unstacked(self.equation.invars, body.jaxpr.invars)
            start = stop - _unstacked(self.equation.outvars, body.jaxpr.outvars)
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
class _Body:
    jaxpr: Any
    ops: list[_Op]

    @classmethod
    def of(cls, jaxpr: Any, around: str | None = "") -> "_Body":
        ops = []
        for equation in jaxpr.eqns:
            where, name = _where(equation, around), equation.primitive.name
            inner = list(core.jaxprs_in_params(equation.params))
            if name == "while":
                inner = [equation.params[key].jaxpr for key in ("cond_jaxpr", "body_jaxpr")]
            is_open = name in _CALLS or name in ("scan", "while", "cond")
            ops.append(_Op(equation, where, [cls.of(x, where) for x in inner] if is_open else []))
        return cls(jaxpr, ops)

    def judged(self) -> Iterator[_Op]:
        for op in self.ops:
            if op.where is not None:
                yield op
            for body in op.bodies:
                yield from body.judged()

    def run(self, inputs: Sequence[Value], rows: int) -> list[Value]:
        known = dict(zip(self.jaxpr.invars, inputs, strict=True))

        def find(variable: Any) -> Value:
            if isinstance(variable, core.Literal):
                return Value(Kind.FIXED if np.any(variable.val) else Kind.ZERO)
            return known.get(variable, Value(Kind.FIXED))

        for op in self.ops:
            results = op.run([find(variable) for variable in op.equation.invars], rows)
            known.update(zip(op.equation.outvars, results, strict=True))
        return [find(variable) for variable in self.jaxpr.outvars]


def _differ(own: Any, other: Any) -> bool:
    literals = isinstance(own, core.Literal) and isinstance(other, core.Literal)
    return literals and np.asarray(own.val).tobytes() != np.asarray(other.val).tobytes()


def _signature(equation: Any) -> tuple:
    return equation.primitive, len(equation.invars), len(equation.outvars)


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's operands, or results, it does not scan over."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _shaped(x: Any, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)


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
