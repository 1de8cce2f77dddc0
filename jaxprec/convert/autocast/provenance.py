"""Where each value of a program comes from: which arguments, which matmuls, and whose code."""

import enum
import functools
import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxprec.convert.autocast.primitives import CONTRACTIONS, SAME_VALUES
from jaxprec.programs.bodies import CALLS, body_of
from jaxprec.programs.dataflow import Origin, Value
from jaxprec.programs.interpreter import is_float
from jaxprec.programs.marked import marked_p
from jaxprec.programs.marks import is_settled

_JAX = f"{Path(jax.__file__).parent}/"
_JAX_SCOPES = ("checkpoint", "rematted_computation", "shard_map")
_BOOL = jnp.dtype(bool)
_OWN_PARTS = ("matmul", "formats", "ops", "optim", "nn", "linen", "parallel", "models")

# What a value derives from, as bits. CLOSED is an array that the function closes over, or a key.
# VARIES is any quantity at all, which a scalar constant and a mask are not.
WEIGHTS, DATA, CLOSED, VARIES, TANGENT = 1, 2, 4, 8, 16


class Phase(enum.Enum):
    FORWARD = enum.auto()
    REPEAT = enum.auto()  # The forward pass again, in a remat or a custom rule.
    GRADIENT = enum.auto()


class Place(NamedTuple):
    """Where an equation stands.

    Attributes:
      left: Why it is left as it was written, if it is.
      written: The equation that has its source line.
      library: If it is inside a function of JAX or jaxprec, where that is defined. Those are traced
        once, so their own equations have the line of another call.
    """

    scopes: tuple[str, ...] = ()
    phase: Phase = Phase.FORWARD
    left: str | None = None
    written: Any = None
    library: str | None = None

    @property
    def scope(self) -> str:
        return "/".join(self.scopes)


OWN, EXEMPT = "jaxprec's own layer", "exempt"


class Provenance:
    """Of the values that have been added to it.

    Attributes:
      past: A bit for each matmul that a value comes after, or is.
      future: A bit for each matmul of the forward pass that comes after it, within one trip of
        any loop.
    """

    def __init__(self, is_exempt: Callable[[str], bool]):
        self._is_exempt = functools.cache(is_exempt)
        self._places: dict[Origin, Place] = {(): Place()}
        self._weights: dict[Value, str] = {}
        self._names: dict[Value, int] = {}
        self._phases: dict[Value, Phase] = {}
        self._bits: dict[Value, int] = {}
        self.sources: dict[Value, int] = {}
        self.past: dict[Value, int] = {}
        self.future: dict[Value, int] = {}

    def add_inputs(
        self, inputs: Iterable[Value], weights: Mapping[Value, str], others: int
    ) -> None:
        for value in inputs:
            self.sources[value], self._names[value], self.past[value] = others | VARIES, 0, 0
            if others & TANGENT:
                self._phases[value] = Phase.GRADIENT
            if value not in weights:
                continue
            if is_float(value.dtype):
                self.sources[value], self._names[value] = WEIGHTS | VARIES, 1 << len(self._weights)
                self._weights[value] = weights[value]
            else:
                is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
                self.sources[value] = VARIES | (CLOSED if is_key else 0)

    def add(self, values: Sequence[Value]) -> None:
        carries = [value for value in values if value.op == "carry"]
        self._spread(values)
        while any(self.sources[x.inputs[1]] & ~self.sources[x] for x in carries):
            self._spread(values)
        for value in reversed(values):
            is_tangent = self.sources[value] & TANGENT
            phase = Phase.GRADIENT if is_tangent else self.place(value.origin).phase
            if phase is not Phase.FORWARD:
                self._phases[value] = phase
                continue
            after = self.future.get(value, 0) | self._bits.get(value, 0)
            for source in value.inputs[:1] if value.op == "carry" else value.inputs:
                self.future[source] = self.future.get(source, 0) | after

    def _spread(self, values: Sequence[Value]) -> None:
        for value in values:
            sources = names = past = 0
            for x in value.inputs:
                sources |= self.sources.get(x, 0)
                names |= self._names.get(x, 0)
                past |= self.past.get(x, 0)
            if value.op == "constant" and value.size > 1:
                sources = CLOSED | VARIES
            elif value.op == "iota":
                sources = VARIES
            elif value.op == "carry":
                past = self.past[value.inputs[0]]
            elif value.dtype is _BOOL:
                sources &= ~VARIES
            elif is_product(value):
                past |= self._bits.setdefault(value, 1 << len(self._bits))
            elif sources & CLOSED and self._rearranges(value):
                sources &= ~CLOSED
            self.sources[value], self._names[value], self.past[value] = sources, names, past

    def _rearranges(self, value: Value) -> bool:
        """Whether it prunes or permutes a weight, and is no use of a batch that was closed over."""
        if value.op not in ("mul", "select_n", "gather"):
            return False
        return any(self.is_weight(x) and x.shape == value.shape for x in value.inputs)

    def is_weight(self, value: Value) -> bool:
        return self.sources[value] & ~VARIES == WEIGHTS

    def weights_of(self, value: Value) -> tuple[str, ...]:
        """The paths of those that it derives from, the largest first."""
        found, names, leaves = [], self._names[value], [*self._weights]
        while names:
            found.append(leaves[(names & -names).bit_length() - 1])
            names &= names - 1
        return tuple(self._weights[x] for x in sorted(found, key=lambda x: -x.size))

    def is_residual(self, value: Value) -> bool:
        """Whether it adds a branch with a matmul to what that branch was computed from."""
        if value.op != "add" or any(x.size != value.size for x in value.inputs):
            return False
        return any(
            self.sources[stream] & VARIES and self.future.get(source(stream), 0) & self.past[branch]
            for stream, branch in (value.inputs, value.inputs[::-1])
        )

    def phase(self, value: Value) -> Phase:
        return self._phases.get(value, Phase.FORWARD)

    def enter_rule(self, call: Origin) -> Origin:
        """A stand-in for `call`, around the equations of one of its custom rules."""
        rule = (object(), *call[1:])
        self._places[rule] = self.place(call)._replace(phase=Phase.REPEAT)
        return rule

    def place(self, origin: Origin) -> Place:
        if (place := self._places.get(origin)) is None:
            place = self._places[origin] = self._locate(origin[0], self.place(origin[1:]))
        return place

    def _locate(self, equation: Any, outer: Place) -> Place:
        scopes, phase, left, written, library = outer
        for entry in equation.source_info.name_stack.stack:
            kind = type(entry).__name__
            if kind == "Transform" and entry.name == "transpose":
                phase = Phase.GRADIENT
            elif kind == "Scope" and entry.name == "rematted_computation":
                phase = Phase.REPEAT
            elif kind == "Scope" and "->" not in entry.name and entry.name not in _JAX_SCOPES:
                scopes = (*scopes, entry.name)
        if scopes is not outer.scopes and self._is_exempt("/".join(scopes)):
            left = EXEMPT
        if library is None:
            written, op = equation, equation.primitive.name
            is_own = op == marked_p.name
            if op in CALLS and op != "remat2":
                defined = body_of(equation.params[CALLS[op]]).debug_info.func_src_info or ""
                file = defined.partition(" at ")[2]
                is_own = file.startswith(_own_folders())
                library = defined if is_own or file.startswith(_JAX) else None
            # One of our loops may have a user's layer inside.
            is_leaf = library or not (op in CALLS or op in ("scan", "while", "cond", "shard_map"))
            if is_own or is_settled(equation) or (is_leaf and _is_written_here(equation)):
                left = left or OWN
        return Place(scopes, phase, left, written, library)


def source(value: Value) -> Value:
    """What it is a copy of."""
    while value.op in SAME_VALUES:
        value = value.inputs[0]
    return value


def is_product(value: Value) -> bool:
    """A contraction that tensor cores can run: neither an outer product nor a sum along rows."""
    if value.op == marked_p.name:
        return hasattr(value.params["op"], "backend")
    if value.op != "dot_general":
        return value.op in CONTRACTIONS
    (summed, _), (batch, _) = value.params["dimension_numbers"]
    return bool(summed) and len(value.shape) > len(batch)


@functools.cache
def _own_folders() -> tuple[str, ...]:
    specs: list[Any] = [importlib.util.find_spec(f"jaxprec.{part}") for part in _OWN_PARTS]
    return tuple(f"{folder}/" for spec in specs for folder in spec.submodule_search_locations)


def _is_written_here(equation: Any) -> bool:
    if (traceback := equation.source_info.traceback) is None:
        return False
    for code in traceback.raw_frames()[0]:
        if not code.co_filename.startswith(_JAX):
            return code.co_filename.startswith(_own_folders())
    return False
