"""The dtype of every equation, decided before any is run again.

A matmul's narrow result makes the arithmetic after it narrow, until that meets a value which must
be wide, or one which the author supplied wide. Whoever reads a value casts it. So a chain of wide
operations rounds once, at its end.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxprec.convert.autocast import primitives as ops
from jaxprec.convert.autocast.fp32 import SAMPLING, Wide
from jaxprec.convert.autocast.products import Product
from jaxprec.convert.autocast.provenance import (
    DATA,
    EXEMPT,
    TANGENT,
    VARIES,
    Phase,
    Provenance,
    is_product,
    source,
)
from jaxprec.convert.autocast.roles import Roles, Site, is_lookup, site_of
from jaxprec.policy import LayerPrecision
from jaxprec.programs.bodies import body_of
from jaxprec.programs.dataflow import Dataflow, Origin, Value
from jaxprec.programs.interpreter import Part, is_float

Step = np.dtype | Product | Literal["noise"]
Choose = Callable[[Site], LayerPrecision | None]
"""A site's precision, or None to leave it as it was written."""

_BF16: np.dtype = np.dtype(jnp.bfloat16)
_FP16, _FP32, _FP64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
_NARROW, _FLOATS = (_BF16, _FP16), (_BF16, _FP16, _FP32, _FP64)
_LARGEST = float(jnp.finfo(_BF16).max)
_BUILT = {"constant", "carry", "branch"}


class State(enum.Enum):
    """That of a value which follows no matmul. One that does has that matmul's dtype instead."""

    PLAIN = enum.auto()  # Wide as its author had it, and keeps what it meets so.
    PASSIVE = enum.auto()  # A weight, a scalar or a mask, which takes any dtype.
    EXACT = enum.auto()  # Must be wide, as must all that is made of it.
    STATISTIC = enum.auto()  # Must be wide, but an activation that it scales need not.


class Plan:
    """Of one traced program, and of such custom rules as it later turns out to need.

    Attributes:
      steps: For each equation that changes, its dtype or its `Product`, or else "noise" for a
        draw of uniform numbers that is to be FP32.
      entered: The calls, loops and branches with a change inside, and those changes.
      sites: Those of the forward pass, each with its precision, or with why it has none.
      widened: The values that the author had narrow, and why they are not.
    """

    def __init__(
        self,
        program: Any,
        weights: Mapping[int, str],
        chooser: Callable[[Sequence[Site]], Choose],
        is_exempt: Callable[[str], bool],
    ):
        self.steps: dict[Origin, Step] = {}
        self.entered: dict[Origin, list[Origin]] = {}
        self.sites: dict[Site, LayerPrecision | str] = {}
        self.widened: dict[Value, str] = {}
        self.known = known = Provenance(is_exempt)
        self._wide = Wide(known)
        self._states: dict[Value, Any] = {}
        self._calls: dict[Origin, tuple[list[Value], list[Value]]] = {}
        self._twins: dict[Value, Site] = {}

        inputs = [Value("input", variable.aval, []) for variable in body_of(program).invars]
        known.add_inputs(inputs, {inputs[at]: name for at, name in weights.items()}, DATA)
        flow = self._read(program, inputs, ())
        self.values = flow.values
        roles = Roles(flow.values, known)
        self._before_a_matmul = roles.before_a_matmul
        forward = [x for x in self._sites_among(flow.values) if known.phase(x) is Phase.FORWARD]
        sites = roles.assign([site_of(value, known) for value in forward])
        self._choose = chooser(sites)
        self.sites = {site: self._precision(site) for site in sites}
        self._twins = {site.value: site for site in sites}
        self._wide.add_losses(flow.outputs, roles.before_a_matmul)
        self._decide(flow.values)

    def add_rule(
        self, call: Origin, program: Any, part: Part, residuals: Sequence[Value]
    ) -> tuple[Origin, list[Value]]:
        """Plans a custom rule. Gives what stands around its equations, and its outputs."""
        given = [*(residuals if part == "backward" else self._calls[call][0])]
        tangents = [Value("input", x.aval, []) for x in body_of(program).invars[len(given) :]]
        self.known.add_inputs(tangents, {}, DATA | TANGENT)
        around = self.known.enter_rule(call)
        flow = self._read(program, given + tangents, around)
        self._decide(flow.values, is_linear=part == "jvp")
        return around, flow.outputs

    def result_dtypes(self, call: Origin) -> list[Any]:
        """Those of a function with a custom gradient, such as a softmax, may have to be wide."""
        wide = (State.EXACT, State.STATISTIC)
        return [
            _widest(x) if x.dtype in _NARROW and any(self._state(x) is s for s in wide) else x.dtype
            for x in self._calls[call][1]
        ]

    def _read(self, program: Any, inputs: Sequence[Value], around: Origin) -> Dataflow:
        flow = Dataflow(program, inputs, around)
        self._calls |= flow.calls
        self.known.add(flow.values)
        self._wide.add(flow.values)
        return flow

    def _sites_among(self, values: Iterable[Value]) -> list[Value]:
        return [x for x in values if is_product(x) or is_lookup(x, self.known)]

    def _precision(self, site: Site) -> LayerPrecision | str:
        value, library = site.value, site.place.library or ""
        if site.place.left:
            return site.place.left
        if not _has_plain_floats(value):
            return "its operands are integers, complex or already quantized"
        if ("linalg.py" in library or "/image/" in library) and "multi_dot" not in library:
            return f"part of JAX's {library.partition(' ')[0].strip('_')}"
        if (precision := self._choose(site)) is None:
            return EXEMPT
        if site.kind == "router" or value in self._wide.matmuls:
            precision = LayerPrecision(_widest(value), "native")
        elif site.side is None or not Product.can_quantize(value, site.side):
            precision = precision._replace(matmul="native")
        precision = precision._replace(dtype=np.dtype(precision.dtype))
        if precision.dtype not in _NARROW:
            self._wide.add_casts(value.inputs, "an FP32 matmul's weight")
        return precision

    def _precision_of(self, site: Site) -> LayerPrecision | str:
        return self.sites[site] if site in self.sites else self._precision(site)

    def _decide(self, values: Sequence[Value], is_linear: bool = False) -> None:
        sites = self._sites_among(values)
        for value in sites:
            if self.known.phase(value) is Phase.REPEAT:
                self._twins[value] = self._twin(site_of(value, self.known))
        for value in values:
            if is_product(value):
                self._states[value] = self._multiply(value, is_linear)
            else:
                self._states[value] = self._follow(value)
        for value in sites:
            # A result that gets a bias, or joins a stream, is rounded once, after that.
            step = self.steps.get(value.origin)
            if not isinstance(step, Product) or step.precision.matmul != "native":
                continue
            is_added = all(x.op == "add" and x.origin not in self.steps for x in value.users)
            if is_added and value.dtype == _FP32:
                self.steps[value.origin] = step._replace(dtype=_FP32)

    def _twin(self, site: Site) -> Site:
        """The site of the forward pass that `site` computes again, or else itself."""
        if site.side is None:
            return site
        size = site.value.inputs[site.side].size
        twins = [
            other
            for other in self.sites
            if other.weights == site.weights
            and other.side is not None
            and other.value.op == site.value.op
            and other.value.inputs[other.side].size == size
        ]
        return max(twins, key=lambda other: other.scope == site.scope, default=site)

    def _multiply(self, value: Value, is_linear: bool) -> Any:
        known, dtype = self.known, value.dtype
        phase, side, gradient = known.phase(value), None, None
        if phase is Phase.GRADIENT:
            site, side, gradient = self._differentiated(value)
        else:
            site = self._twins[value]
            side = site_of(value, known).side if phase is Phase.REPEAT else site.side
        precision = self._precision_of(site)
        if isinstance(precision, str) or known.place(value.origin).left:
            return self._as_traced(value)
        if side is None or (gradient and is_linear) or not Product.can_quantize(value, side):
            precision = precision._replace(matmul="native")
        if phase is Phase.GRADIENT or known.is_weight(value):
            state = self._as_traced(value)
        elif site.kind == "router" or site.value in self._wide.marked or value in self._wide.marked:
            state, dtype = State.EXACT, _widest(value)
        elif site in self.sites and site.value not in self._before_a_matmul:
            state = self._as_traced(value)
        else:
            state = dtype = precision.dtype
        is_tangent = is_linear and phase is Phase.GRADIENT
        product = Product(precision, dtype, side, gradient, is_tangent, known.is_weight(value))
        self._change(value, product, enters_rules=True)
        return state

    def _differentiated(self, value: Value) -> tuple[Site, int | None, Any]:
        """For a gradient's matmul: the forward one, the operand from there, and whose gradient."""
        known, own = self.known, site_of(value, self.known)
        phases = [known.phase(source(x)) for x in value.inputs[:2]]
        sides = [at for at, phase in enumerate(phases) if phase is not Phase.GRADIENT]
        # Autodiff puts the cotangent first.
        side = sides[-1] if sides else 1
        if own.side is not None:
            return self._twin(own), own.side, "x"
        kept = value.inputs[side]
        # A remat may not compute a matmul again, but only its operand. The cotangent then tells
        # which it was, if the gradient of that operand is taken too, and otherwise the line does.
        siblings = [site_of(x, known) for x in value.inputs[1 - side].users if is_product(x)]
        names = [sibling.weights for sibling in siblings if sibling.side is not None]
        found: dict[Site, tuple[bool, ...]] = {}
        for site in self.sites:
            if site.side is None or site.kind == "lookup" or site.value.op != value.op:
                continue
            x, w = site.value.inputs[1 - site.side], site.value.inputs[site.side]
            if (x.size, w.size) == (kept.size, value.size):
                found[site] = site.weights in names, source(x) is source(kept)
        if not any(map(any, found.values())):
            found = {site: () for site in found if site.line == own.line}
        if found:
            return max(found, key=lambda site: (*found[site], site.scope == own.scope)), side, "w"
        return own, None, None

    def _as_traced(self, value: Value) -> Any:
        sources = self.known.sources[value]
        if not sources & VARIES or self.known.is_weight(value):
            return State.PASSIVE
        return value.dtype if value.dtype in _NARROW else State.PLAIN

    def _state(self, value: Value) -> Any:
        return self._states[value] if value in self._states else self._as_traced(value)

    def _follow(self, value: Value) -> Any:
        op, known = value.op, self.known
        if op == "moved":
            return self._state(value.inputs[0])
        if op == "constant" and _overflows(value):
            return State.EXACT
        if op in _BUILT or not _has_plain_floats(value) or known.place(value.origin).left:
            return self._as_traced(value)
        if op in ops.SUMS or op == "dot_general":
            self._widen(value, "sum")
            return State.EXACT if op.startswith("cum") else State.STATISTIC
        if op == "gather":
            return self._gather(value)
        if op not in ops.ELEMENTWISE and op not in ops.COMPARISONS and op not in ops.SELECTIONS:
            return self._as_traced(value)

        states = {x: self._state(x) for x in value.inputs if is_float(x.dtype)}
        kinds = {state for state in states.values() if isinstance(state, State)}
        dtypes = [state for state in states.values() if not isinstance(state, State)]
        is_gradient = known.phase(value) is Phase.GRADIENT
        narrows = op == ops.CAST and value.dtype in _NARROW and not is_gradient
        if value in self._wide.marked or (State.EXACT in kinds and not narrows):
            self._widen(value, self._wide.marked.get(value))
            return State.EXACT
        if State.STATISTIC in kinds and is_gradient:
            self._widen(value, None)
            return State.EXACT
        if State.STATISTIC in kinds and not dtypes and State.PLAIN not in kinds:
            self._widen(value, None)
            return State.STATISTIC
        if op == "broadcast_in_dim" and known.is_weight(value):
            self._widen(value, None)  # Its gradient is a sum.
        if is_gradient or not dtypes:
            return self._as_traced(value)
        dtype = _common(dtypes)
        if value.dtype not in _NARROW and known.is_residual(value):
            return State.PLAIN  # Or the stream would gather a rounding from every layer.
        if op == ops.CAST and value.dtype not in _NARROW and value.inputs[0].dtype in _NARROW:
            return self._as_traced(value)  # The author wants what follows wide.
        if any(
            state is State.PLAIN and (op != "mul" or x.size == value.size)
            for x, state in states.items()
        ):
            return self._as_traced(value)
        if op in ops.COMPARISONS or (op in ops.NARROW and not self._broadcasts(value, states)):
            self._compute_in(value, dtype)
        elif op in ops.NARROW or dtype not in _NARROW:
            self._widen(value, None)
        return dtype

    def _broadcasts(self, value: Value, states: Mapping[Value, Any]) -> bool:
        """Whether an operand scales many elements alike, or has a gradient that is a sum."""
        if value.op not in ops.ARITHMETIC and value.op != "broadcast_in_dim":
            return False
        return any(
            state is State.STATISTIC or (self.known.sources[x] & VARIES and x.size < value.size)
            for x, state in states.items()
        )

    def _gather(self, value: Value) -> Any:
        """Autodiff turns it into a scatter in the dtype that it has."""
        self._widen(value, "lookup's gradient")
        if value in self._wide.marked:
            return State.EXACT
        if (site := self._twins.get(value)) is not None:
            precision = self._precision_of(site)
            return self._as_traced(value) if isinstance(precision, str) else precision.dtype
        state = self._state(value.inputs[0])
        return self._as_traced(value) if state is State.PASSIVE else state

    def _widen(self, value: Value, reason: str | None) -> None:
        if self._compute_in(value, _widest(value), enters_rules=True) and reason:
            self.widened[value] = reason
            call = value.origin[1:]
            # BF16 has 128 uniform numbers, too few to sample with, and no cast would add any.
            if reason == SAMPLING and call and _is_uniform(call[0]):
                self.steps[call] = "noise"
                for at in range(1, len(call)):
                    self.entered[call[at:]].append(call)

    def _compute_in(self, value: Value, dtype: np.dtype, enters_rules: bool = False) -> bool:
        """Whether that is a change."""
        is_change = any(x.dtype != dtype for x in (value, *value.inputs) if is_float(x.dtype))
        if is_change:
            self._change(value, dtype, enters_rules)
        return is_change

    def _change(self, value: Value, step: Any, enters_rules: bool) -> None:
        self.steps[value.origin] = step
        around = [value.origin[at:] for at in range(len(value.origin) - 1, 0, -1)]
        for origin in around:
            # Building a custom gradient again is slow, and for a ReLU it would change nothing.
            if not enters_rules and has_custom_gradient(origin[0]):
                break
            self.entered.setdefault(origin, []).append(value.origin)


def has_custom_gradient(equation: Any) -> bool:
    return hasattr(equation, "primitive") and equation.primitive.name.startswith("custom_")


def _is_uniform(equation: Any) -> bool:
    is_named = getattr(equation, "params", {}).get("name") == "_uniform"
    return is_named and len(equation.invars) == 3 and equation.outvars[0].aval.dtype in _NARROW


def _has_plain_floats(value: Value) -> bool:
    floats = [x.dtype for x in (value, *value.inputs) if is_float(x.dtype)]
    if value.op in ops.CONTRACTIONS:
        floats = [x.dtype for x in (value, *value.inputs[:2])]
    return bool(floats) and all(dtype in _FLOATS for dtype in floats)


def _widest(value: Value) -> np.dtype:
    return (
        _FP64
        if any(is_float(x.dtype) and x.dtype == _FP64 for x in (value, *value.inputs))
        else _FP32
    )


def _common(dtypes: Sequence[np.dtype]) -> np.dtype:
    return functools.reduce(
        lambda a, b: a if a == b else _FP32 if _FP32 in (a, b) else _BF16, dtypes
    )


def _overflows(constant: Value) -> bool:
    """FP32's lowest number, which masks use, is an infinity in BF16."""
    if constant.size != 1 or not is_float(constant.dtype):
        return False
    if isinstance(constant.constant, jax.core.Tracer):
        return False
    return _LARGEST < abs(float(np.asarray(constant.constant).item())) < np.inf
