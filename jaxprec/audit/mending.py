"""A function again, with the ops that the audit blames in FP32."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax

from jaxprec.audit.checker import Audit, call_model
from jaxprec.audit.graph import Node
from jaxprec.audit.measured import clipped_operand, twins_own
from jaxprec.audit.primitives import BY_HAND, CASTS, PICKS, SAME_VALUES, is_opaque
from jaxprec.audit.report import Finding
from jaxprec.audit.rules.common import number
from jaxprec.audit.sites import signature
from jaxprec.audit.tracing import Traced
from jaxprec.audit.twin.host import narrow
from jaxprec.programs.dataflow import downstream, upstream
from jaxprec.programs.interpreter import (
    Interpreter,
    Part,
    as_traced,
    cast,
    dtype_of,
    has_body,
    in_dtype,
)
from jaxprec.programs.replay import bind


def mend(
    fn: Callable, *args: Any, steps: int = 1, waive: Mapping[str, str] | None = None
) -> "Mended":
    """`fn`, with just the ops that `check(fn, *args)` blames widened to FP32.

    Results keep their dtypes. A fault in stored state cannot be mended from inside the function:
    it is left as it is, with a warning.

    Example:
      >>> def count(ones, bins):
      ...     return jnp.zeros(1, ones.dtype).at[bins].add(ones)
      >>> args = jnp.ones(1024, jnp.bfloat16), jnp.zeros(1024, int)
      >>> int(count(*args)[0]), int(mend(count, *args)(*args)[0])
      (256, 1024)
    """
    fixed = (fn,) if isinstance(fn, nnx.Module) else ()
    call = call_model if fixed else fn.apply if isinstance(fn, linen.Module) else fn
    audit = Audit(call, (*fixed, *args), steps, waive, measure=True)
    widened, left, ops = [], [], set()
    for finding, hits in audit.found.items():
        if finding.waiver:
            continue
        blamed = (node for hit in hits for node in hit.ops if node.origin)
        own = {node for node in blamed if all(map(has_body, node.origin[1:]))}
        if any(node.is_narrow or node.op in CASTS for node in own) and not any(
            hit.stored for hit in hits
        ):
            widened.append(finding)
            ops |= own
        else:
            left.append(finding)
            warnings.warn(_why_it_is_left(finding), stacklevel=2)
    return Mended(call, fixed, _Plan(ops, twins_own(audit.graph)), tuple(widened), tuple(left))


def _why_it_is_left(finding: Finding) -> str:
    reason = "No op can be widened for it"
    if finding.stored:
        reason = f"The fault is in stored state, {finding.stored}, which no wider op can mend"
    return (
        f"{finding.file}:{finding.line}: {finding.rule} is left as it is. {reason}. {finding.fix}"
    )


class Mended:
    """Call it as the function was called, with arrays of any shape, or transform it.

    Attributes:
      widened: The findings that it mends.
      left: Those that it does not.
    """

    def __init__(
        self,
        fn: Callable,
        fixed: Sequence[Any],
        plan: "_Plan",
        widened: tuple[Finding, ...],
        left: tuple[Finding, ...],
    ):
        self._fn, self._fixed, self._plan = fn, fixed, plan
        self.widened, self.left = widened, left
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, fn = (*self._fixed, *args), functools.partial(self._fn, **kwargs)
        if not self.widened:
            return fn(*args)
        traced = Traced(fn, args)
        program = traced.program
        outputs = _Widener(self._plan).run(program, *traced.inputs)
        pairs = zip(outputs, program.out_avals, strict=True)
        return traced.finish([cast(jnp.asarray(x), aval.dtype) for x, aval in pairs], args)

    def __str__(self) -> str:
        lines = [f"{f.file}:{f.line}: {f.rule} is widened." for f in self.widened]
        return "\n".join([*lines, *map(_why_it_is_left, self.left)]) or "There is nothing to mend."


class _Plan:
    """By signature, so that it holds for another trace of the function.

    Attributes:
      wide: The equations to run in FP32.
      settled: The carries and the results of branches that are FP32, each with its index.
      around: The calls, loops and branches that hold any of those.
      unclipped: The clips to leave out, each with the operand that it passes on.
      draws: The random bits of which FP32 needs more.
    """

    def __init__(self, ops: set[Node], special: Mapping[Node, str]):
        ops = ops | {*_reach(ops)}
        joints = {node for node in ops if node.op in ("carry", "branch")}
        self.settled = {(signature(node.origin), node.index) for node in joints}
        own = (n for n in ops - joints if n.op not in ("moved", "constant"))
        self.wide = {signature(node.origin) for node in own}
        whole = (*self.wide, *(signature for signature, _ in self.settled))
        self.around = {calls[at:] for calls in whole for at in range(len(calls))}
        self.unclipped = {
            signature(node.origin): clipped_operand(node)
            for node, kind in special.items()
            if kind == "saturation" and node in ops
        }
        draws = [node for node, kind in special.items() if kind == "random" and node in ops]
        self.draws = {
            signature(node.origin)
            for node in (*draws, *upstream(draws, lambda node: node.op != "random_bits"))
            if node in draws or node.op == "random_bits"
        }


def _reach(ops: set[Node]) -> Iterable[Node]:
    """A widened op reads its constants unrounded, and its result is not narrowed to be moved."""

    def moves(node: Node) -> bool:
        return node.is_inexact and node.op in SAME_VALUES | PICKS | {"carry"}

    for op in ops:
        for operand in op.inputs:
            if number(operand) is not None:
                yield from (n for n in upstream([operand], lambda n: True) if n.origin)
        if op.is_narrow:
            yield from filter(moves, downstream(op, lambda node: moves(node) and node.is_narrow))


class _Widener(Interpreter):
    def __init__(self, plan: _Plan):
        self._plan, self._is_in_a_rule = plan, False
        self._wide_results: set[Any] = set()
        self._finer_bits: Any = None

    def enter(self, equation: Any, program: Any, part: Part = "body") -> "_Widener":
        inner = super().enter(equation, program, part)
        # A custom rule's ops were not audited, but it must give what the widened body gives.
        inner._is_in_a_rule |= part != "body"
        return inner

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        if self._is_in_a_rule:
            self._wide_results.update(equation.outvars)
            return super().apply(equation, inputs)
        own = signature((equation, *self.around))
        if own in self._plan.unclipped:
            return [cast(inputs[self._plan.unclipped[own]], np.float32)]
        if own in self._plan.draws:
            return self._draw(equation, inputs)
        if own not in self._plan.around:
            return as_traced(equation, inputs)
        is_custom = equation.primitive.name.startswith("custom_")
        for at, variable in enumerate(equation.outvars):
            if is_custom or (own, at) in self._plan.settled:
                self._wide_results.add(variable)
        return super().apply(equation, inputs)

    def settle(self, variable: Any, value: Any) -> Any:
        if variable in self._wide_results and narrow(dtype_of(variable)):
            return cast(value, np.float32)
        return super().settle(variable, value)

    def primitive(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        op, variables = equation.primitive.name, (*equation.invars, *equation.outvars)
        if op == "reduce_precision" and equation.params["mantissa_bits"]:
            return inputs
        if (
            op in BY_HAND - CASTS
            or is_opaque(op)
            or not any(narrow(dtype_of(v)) for v in variables)
        ):
            return as_traced(equation, inputs)
        exact = (
            {"precision": (lax.Precision.HIGHEST,) * 2} if "precision" in equation.params else {}
        )
        return in_dtype(equation, inputs, np.float32, **exact)

    def _draw(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        """The same numbers, with their low bits filled from the same key."""
        (result,) = as_traced(equation, inputs)
        if equation.primitive.name == "random_bits":
            (self._finer_bits,) = bind(equation, inputs, bit_width=32)
            return [result]
        low = self._finer_bits >> (9 + jnp.finfo(result.dtype).nmant)
        return [result.astype(jnp.float32) + low.astype(jnp.float32) * 2.0**-23]
