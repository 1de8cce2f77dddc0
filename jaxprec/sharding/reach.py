"""Whether a user's code would notice how a working copy differs from the model that they wrote.

A working copy stacks repeating layers, and holds each kernel as a `Weight`. A penalty over
`jax.tree.leaves(nnx.state(model))` would take stacks for matrices, and scales for weights.
"""

import dataclasses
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
    """Attributes:

    into_stacks: It reads a stack's layers, or their variables, from outside the stack's call.
    into_weights: It takes a kernel for an array, or reads or changes the leaves of its `Weight`.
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


def has_own_code(model: nnx.Module, task: Any) -> bool:
    """Whether any of their classes is a user's."""
    parts = [task, *(layer for _, layer in nnx.iter_modules(model))]
    modules = (type(part).__module__ for part in parts if part is not None)
    return not all(name.startswith(("jaxprec.", "flax.")) for name in modules)


def stackable(model: nnx.Module, task: Any, batch: Any) -> nnx.Module:
    """A model on which `task` can take its loss after `stack_runs`."""
    if not has_own_code(model, task):
        return model
    reach = find_reach(lambda model, rows: task.loss(model, rows, task.counts(rows)), model, batch)
    return reach.fit(nnx.clone(model))


def find_reach(fn: Callable[..., Any], model: nnx.Module, *inputs: Any) -> Reach:
    """That of `fn(model, *inputs)`. Only shapes are read."""
    for allowed in (Reach(), Reach(into_stacks=True), Reach(into_stacks=True, into_weights=True)):
        if traced := _trace(allowed, fn, model, inputs):
            return _reach_in(allowed, *traced)
    return Reach()  # The error is the user's own, and the step will raise it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Baited(Weight):
    """It has one more leaf, which no layer reads."""

    bait: Array | None = None


def _trace(
    allowed: Reach, fn: Callable[..., Any], model: nnx.Module, inputs: tuple
) -> tuple[nnx.Module, Any] | None:
    """The model in the form that `allowed` leaves, and `fn`'s program, unless `fn` fails on it."""

    def as_in_a_step(model: nnx.Module) -> nnx.Module:
        model = allowed.fit(nnx.clone(model))
        for _, _, kernel in () if allowed.into_weights else weights(model):
            kernel.set_value(_Baited(kernel.get_value(), bait=kernel.get_value()))
        stack_runs(model)
        return model

    def run(state: nnx.State, inputs: tuple) -> Any:
        copy = nnx.merge(graphdef, state, copy=True)
        for _, layer in nnx.iter_modules(copy):
            if isinstance(layer, Stack):
                layer.offload_above = None  # It would hide the scan in a custom derivative.
        return fn(copy, *inputs)

    model = nnx.eval_shape(as_in_a_step, model)
    graphdef, state = nnx.split(model)
    try:
        # No call of this trace will run, so none is checked or counted.
        with noting_calls(), repeated(0), marking():
            return model, jax.make_jaxpr(run, axis_env=[(x, 1) for x in AXES])(state, inputs)
    except Exception:
        return None


def _reach_in(allowed: Reach, model: nnx.Module, program: Any) -> Reach:
    given = [Value("input", aval, []) for aval in program.in_avals]
    values = Dataflow(program, given).values
    leaves = zip(jax.tree.leaves_with_path(nnx.state(model)), given, strict=False)
    paths = {value: tree_path(path) for (path, _), value in leaves}
    runs = [tuple(map(str, path)) for path, x in nnx.iter_modules(model) if isinstance(x, Run)]
    stacks = [x for x, path in paths.items() if any(path[: len(run)] == run for run in runs)]
    stacks += filter(_is_stacked_by_a_run, values)
    baits = (x for x, path in paths.items() if path[-1] == "bait")
    return Reach(
        allowed.into_stacks or not all(map(_is_in_a_run, _readers(stacks))),
        allowed.into_weights or any(_readers(baits)),
        any(x.op == marked_p.name and x.params["op"].takes_key for x in values),
    )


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
