"""Whether a user's code would notice how a working copy differs from the model that they wrote.

A working copy stacks repeating layers, and holds each kernel as a `Weight`. A penalty over
`jax.tree.leaves(nnx.state(model))` would take stacks for matrices, and scales for weights.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import Array

from jaxprec.matmul import Weight
from jaxprec.nn.stack import IN_RUN, Run, Stack
from jaxprec.nn.stacking import stack_runs
from jaxprec.ops.flops import repeated
from jaxprec.parallel.mesh import AXES
from jaxprec.programs.dataflow import Dataflow, Value, downstream
from jaxprec.programs.kernel_calls import noting_calls
from jaxprec.programs.marked import marked_p, marking
from jaxprec.programs.marks import marks_of
from jaxprec.sharding.parameters import weights
from jaxprec.sharding.trees import tree_path

_UNCHANGED = {"moved", "carry", "stop_gradient", "name", "copy"}


class Reach(NamedTuple):
    """What a loss does with the model.

    Attributes:
      into_stacks: It reads or counts a stack's layers or their variables, outside its call.
      into_weights: It takes a kernel for an array, or reads or counts the leaves of its `Weight`.
      needs_keys: It multiplies by a plain array, in a format that rounds gradients stochastically.
    """

    into_stacks: bool = False
    into_weights: bool = False
    needs_keys: bool = False

    def fit(self, model: nnx.Module) -> nnx.Module:
        """`model`, changed in place so that it is stacked only if that goes unnoticed."""
        for _, layer in nnx.iter_modules(model) if self.into_stacks else ():
            if isinstance(layer, Stack):
                layer.scan = False
        return model


def is_users_own(part: Any) -> bool:
    """Whether its class is neither ours nor Flax's."""
    return not type(part).__module__.startswith(("jaxprec.", "flax."))


def has_own_code(model: nnx.Module, task: Any) -> bool:
    parts = [task, *(layer for _, layer in nnx.iter_modules(model))]
    return any(is_users_own(part) for part in parts if part is not None)


def stackable(model: nnx.Module, task: Any, batch: Any) -> nnx.Module:
    """A model on which `task` can take its loss after `stack_runs`."""
    if not has_own_code(model, task):
        return model
    reach = find_reach(lambda model, rows: task.loss(model, rows, task.counts(rows)), model, batch)
    return reach.fit(nnx.clone(model))


def find_reach(fn: Callable[..., Any], model: nnx.Module, *inputs: Any) -> Reach:
    """That of `fn(model, *inputs)`. Only shapes are read."""
    for into_weights, into_stacks in itertools.product([False, True], repeat=2):
        reach = Reach(into_stacks, into_weights)
        baited = _trace(reach, fn, model, inputs, with_bait=True)
        if baited is None or baited.reads_a_stack() or baited.reads_bait():
            continue
        if baited.has_bait():
            # Code that only counts leaves or layers reads no array, but its numbers change.
            plain = _trace(reach, fn, model, inputs, with_bait=False)
            if plain is None or plain.outline() != baited.outline():
                continue
        return reach._replace(needs_keys=baited.needs_keys())
    return Reach()  # The error is the user's own, and the step will raise it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Baited(Weight):
    """It has one more leaf, which no layer reads."""

    bait: Array | None = None


class _Trace:
    """The values of a program whose first inputs are `model`'s arrays."""

    def __init__(self, model: nnx.Module, program: Any):
        given = [Value("input", aval, []) for aval in program.in_avals]
        self._values = Dataflow(program, given).values
        leaves = zip(jax.tree.leaves_with_path(nnx.state(model)), given, strict=False)
        self._paths = {value: tree_path(path) for (path, _), value in leaves}
        modules = nnx.iter_modules(model)
        self._runs = [tuple(map(str, path)) for path, x in modules if isinstance(x, Run)]

    def _baits(self) -> list[Value]:
        return [x for x, path in self._paths.items() if path[-1] == "bait"]

    def has_bait(self) -> bool:
        return bool(self._runs or self._baits())

    def reads_bait(self) -> bool:
        return any(_readers(self._baits()))

    def reads_a_stack(self) -> bool:
        paths = self._paths.items()
        stacks = [x for x, path in paths if any(path[: len(run)] == run for run in self._runs)]
        stacks += filter(_is_stacked_by_a_run, self._values)
        return not all(map(_is_in_a_run, _readers(stacks)))

    def needs_keys(self) -> bool:
        return any(x.op == marked_p.name and x.params["op"].takes_key for x in self._values)

    def outline(self) -> list[tuple]:
        """Its operations, their shapes and its numbers."""
        values = (x for x in self._values if x.op not in _UNCHANGED)
        return [(x.op, x.shape, x.size == 1 and str(x.constant)) for x in values]


def _trace(
    reach: Reach, fn: Callable[..., Any], model: nnx.Module, inputs: tuple, *, with_bait: bool
) -> _Trace | None:
    """Of `fn` on the model in the form that `reach` leaves, unless `fn` fails on that."""

    def as_in_a_step(model: nnx.Module) -> nnx.Module:
        model = reach.fit(nnx.clone(model))
        for _, _, kernel in () if reach.into_weights else weights(model):
            value = kernel.get_value()
            kernel.set_value(_Baited(value, bait=value if with_bait else None))
        stack_runs(model)
        for _, layer in [*nnx.iter_modules(model)]:
            if isinstance(layer, Stack):
                layer.offload_above = None  # It would hide the scan in a custom derivative.
            if isinstance(layer, Run) and with_bait:
                layer.bait = nnx.clone(layer.body)  # type: ignore[attr-defined]
        return model

    def run(state: nnx.State, inputs: tuple) -> Any:
        return fn(nnx.merge(graphdef, state, copy=True), *inputs)

    model = nnx.eval_shape(as_in_a_step, model)
    graphdef, state = nnx.split(model)
    try:
        # No call of this trace will run, so none is checked or counted.
        with noting_calls(), repeated(0), marking():
            program = jax.make_jaxpr(run, axis_env=[(x, 1) for x in AXES])(state, inputs)
    except Exception:
        return None
    return _Trace(model, program)


def _readers(values: Iterable[Value]) -> Iterable[Value]:
    def is_unchanged(value: Value) -> bool:
        return value.op in _UNCHANGED

    return (x for own in values for x in downstream(own, is_unchanged) if not is_unchanged(x))


def _is_in_a_run(value: Value) -> bool:
    return any(IN_RUN in marks_of(equation) for equation in value.origin)


def _is_stacked_by_a_run(value: Value) -> bool:
    """As the variables that its layers set or sow are."""
    is_stack = value.op == "moved" and len(value.shape) > len(value.inputs[0].shape)
    return is_stack and IN_RUN in marks_of(value.origin[0])
