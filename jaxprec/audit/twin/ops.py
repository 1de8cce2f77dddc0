"""An equation, made ready to run on a program's values and on its twin's."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxprec.audit import primitives
from jaxprec.audit.twin import host
from jaxprec.audit.twin.host import narrow, widen
from jaxprec.audit.twin.pairs import MASK, Pair
from jaxprec.programs.bodies import body_of, constants_of
from jaxprec.programs.interpreter import dtype_of

_SERIAL = primitives.SCATTER_SUMS | primitives.RUNNING | {"reduce_window_sum", "reduce_prod"}
_REFERENCES = {"new_ref", "empty_ref", "get", "swap", "addupdate", "freeze", "free_ref"}


class Op:
    """It gives each result three times: the program's, the twin's, and the program's unrounded.

    Attributes:
      origin: Its equation, and then those of the calls around it.
      rounds: Whether its result can differ from what FP32 would make of the same operands.
      is_serial: Whether it rounds many times within itself, so that only XLA can say how.
      is_closed: Whether it needs the narrow bits, so that the twin's operands are narrowed too.
    """

    def __init__(self, origin: tuple[Any, ...]):
        self.origin, self.equation = origin, origin[0]
        self.name, self.params = self.equation.primitive.name, self.equation.params
        self.key = tuple(map(id, origin))
        self.dtypes = [*map(dtype_of, self.equation.outvars)]
        self.operand_dtypes = [*map(dtype_of, self.equation.invars)]
        self.has_narrow = any(map(narrow, (*self.dtypes, *self.operand_dtypes)))
        self.blocks: dict[int, Block] = {}

        stacks = (equation.source_info.name_stack.stack for equation in origin)
        names = {entry.name for stack in stacks for entry in stack}
        self.in_gradient = "transpose" in names and "rematted_computation" not in names

        self.move = (lambda x: [x]) if self._changes_nothing() else host.moving(self.equation)
        self.is_closed = self._needs_the_bits()
        self.rounds = not (self.move or self.is_closed) and (
            any(map(narrow, self.dtypes)) or self.name == "reduce_precision"
        )
        self.is_serial = self.rounds and self.name in _SERIAL
        self.twin_kernel: host.Kernel | None = None
        """Set where the twin does something else than the op in FP32."""

    def _changes_nothing(self) -> bool:
        if self.name != "reduce_precision":
            return False
        own = jnp.finfo(self.dtypes[0])
        return (
            self.params["exponent_bits"] >= own.nexp and self.params["mantissa_bits"] >= own.nmant
        )

    def _needs_the_bits(self) -> bool:
        if self.name in primitives.CASTS:  # With no mantissa, it takes an exponent on purpose.
            return self.params.get("mantissa_bits") == 0 or "e8m0" in str(self.dtypes[0])
        if self.move or self.name in _REFERENCES or self.name.startswith("scatter"):
            return False
        is_unseen = primitives.is_opaque(self.name) or any(core.jaxprs_in_params(self.params))
        return self.name in ("bitcast_convert_type", "nextafter") or (is_unseen and self.has_narrow)

    @functools.cached_property
    def in_fp32(self) -> host.Kernel:
        if not self.is_closed:
            return self.move or host.in_fp32(self.equation)

        def narrowed(*operands: Any) -> list[Any]:
            return [*map(widen, self._as_written(*map(_as, operands, self.operand_dtypes)))]

        return narrowed

    @functools.cached_property
    def _as_written(self) -> host.Kernel:
        return host.as_written(self.equation)

    def run(self, inputs: Sequence[Pair]) -> list[tuple[Any, Any, Any]]:
        """A twin is None where it is known to be the same, and so is an unrounded result."""
        owns, twins, exacts = [x.own for x in inputs], _NONE, _NONE
        if self.twin_kernel or self.name in _REFERENCES or any(x.twin is not None for x in inputs):
            twins = (self.twin_kernel or self.in_fp32)(*[x.wide for x in inputs])
        if self.move:
            results = self.move(*owns)
        elif self.is_closed or self.name in _REFERENCES:
            results = self._as_written(*owns)
        elif not self.rounds:
            results = self.in_fp32(*map(widen, owns))
        else:
            exacts = self.in_fp32(*map(widen, owns))
            twins = exacts if twins is _NONE else twins
            if self.is_serial or self.name == "reduce_precision":
                results = self._as_written(*owns)
            else:
                results = [*map(_as, exacts, self.dtypes)]
            if self.name == "convert_element_type" and is_mask(exacts[0]):
                # Beside its rounding, that of whatever it is added to would count for nothing.
                twins = [np.where(np.isfinite(own := widen(results[0])), own, twins[0])]
        return list(zip(results, twins, exacts, strict=False))

    def block(self, program: Any) -> "Block":
        if id(program) not in self.blocks:
            self.blocks[id(program)] = Block(program, self.origin)
        return self.blocks[id(program)]


_NONE: Any = itertools.repeat(None)


def is_mask(x: np.ndarray) -> bool:
    return not x.ndim and bool(x < MASK) and _is_round(-float(x))


def _is_round(size: float) -> bool:
    """As -1e9 and FP32's lowest are, and a sum of log-probabilities is not."""
    return size > 1e30 or abs(float(f"{size:.0e}") / size - 1) < 1e-6


def _as(x: Any, dtype: Any) -> Any:
    return x.astype(dtype, copy=False) if narrow(dtype) and isinstance(x, np.ndarray) else x


def given(value: Any, variable: Any) -> Pair:
    """An argument or a constant, in the dtype that JAX took it for."""
    value = np.asarray(value) if isinstance(value, int | float | complex) else host.to_host(value)
    is_numpy = isinstance(value, np.ndarray)
    return Pair(value.astype(dtype_of(variable), copy=False) if is_numpy else value)


class Block:
    """A jaxpr's ops in the order in which they run, each with the variables that it reads last."""

    def __init__(self, program: Any, around: tuple[Any, ...] = ()):
        self.jaxpr = body_of(program)
        constants = zip(self.jaxpr.constvars, constants_of(program), strict=True)
        self.constants = {id(variable): given(value, variable) for variable, value in constants}
        order = list(_in_order(self.jaxpr))
        last: dict[int, Any] = {}
        for reader, variables in (*((e, e.invars) for e in order), (None, self.jaxpr.outvars)):
            for variable in variables:
                last[id(variable)] = reader
                if isinstance(variable, core.Literal):
                    self.constants[id(variable)] = given(variable.val, variable)
        self.steps = [
            (
                Op((equation, *around)),
                [*map(id, equation.invars)],
                [id(v) if id(v) in last else None for v in equation.outvars],
                {id(v) for v in equation.invars if last[id(v)] is equation},
            )
            for equation in order
        ]


def _in_order(jaxpr: Any) -> Iterator[Any]:
    """What nothing uses is left out, and an elementwise op waits until it is needed.

    An optimizer takes all its leaves through each stage in turn. In that order, every stage's
    results would be in memory at once, and twice over.
    """
    makers = {id(v): equation for equation in jaxpr.eqns for v in equation.outvars}

    def history(equations: Sequence[Any], done: set[int]) -> Iterator[Any]:
        stack = [(equation, False) for equation in reversed(equations)]
        while stack:
            equation, is_ready = stack.pop()
            if is_ready:
                yield equation
            elif id(equation) not in done:
                done.add(id(equation))
                stack.append((equation, True))
                stack += [(makers[id(v)], False) for v in equation.invars if id(v) in makers]

    results = [makers[id(v)] for v in jaxpr.outvars if id(v) in makers]
    used = {*map(id, history([*(e for e in jaxpr.eqns if e.effects), *results], set()))}
    eager = [e for e in jaxpr.eqns if id(e) in used and (e.effects or not _is_elementwise(e))]
    return history([*eager, *results], set())


def _is_elementwise(equation: Any) -> bool:
    if equation.primitive.name == "jit":
        return all(map(_is_elementwise, body_of(equation.params["jaxpr"]).eqns))
    return equation.primitive.name in primitives.ELEMENTWISE
