"""Which layers each stage gets."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AxisType

from jaxprec.nn.stacking import stack_at, stack_runs, stage_kinds
from jaxprec.nn.staged import Staged
from jaxprec.ops.flops import flops_so_far, training_flops
from jaxprec.parallel.mesh import count_devices
from jaxprec.parallel.schedule import Stages, balance
from jaxprec.programs.kernel_calls import noting_calls
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.parameters import weights


def choose_stages(
    model: nnx.Module,
    layout: Layout,
    forward: Callable[[nnx.Module, Any, Any], Any],
    batch: Any,
    counts: Any,
    microbatches: int,
) -> Stages:
    """For `forward(model, rows, counts)`. Only the shapes of the arguments are read."""
    devices, split, mesh = layout.stage_devices, layout.pipeline.split, layout.mesh.abstract_mesh
    own = len(jax.tree.leaves(batch)[0]) // count_devices(mesh, layout.row_axes)
    layout.pipeline.check_microbatches(devices, microbatches, own)
    kinds, _ = stage_kinds(model, layout.stack_path)
    if split is None:
        rows = jax.tree.map(lambda x: _shaped(x, (own // microbatches, *x.shape[1:])), batch)
        # As in the step, so that the layers choose the same kernels.
        manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
        with jax.sharding.use_abstract_mesh(manual):
            first, *layers, last = part_flops(
                model, layout.stack_path, kinds, lambda model, x: forward(model, *x), (rows, counts)
            )
        costs = [first, *(layers[kind] for kind in kinds), last]
        split = balance(costs, devices * layout.pipeline.stages_per_device)
    return Stages(devices, split, kinds)


class _Counted(Staged):
    note: Callable[[], None]

    def apply(self, call: Callable[[Any, Any], tuple[Any, Any]], x: Any) -> tuple[Any, list[Any]]:
        def counted(layer: Any, x: Any) -> tuple[Any, Any]:
            self.note()
            return call(layer, x)

        results = super().apply(counted, x)
        self.note()
        return results


def part_flops(
    model: nnx.Module, path: tuple, kinds: tuple[int, ...], forward: Callable, rows: Any
) -> list[float]:
    """In `forward(model, rows)`: before the stack, in a layer of each kind, and after it."""
    model, marks = nnx.clone(model), list[float]()
    stack = stack_at(model, path)
    members = [tuple(at for at, own in enumerate(kinds) if own == k) for k in range(max(kinds) + 1)]
    layers = [stack[own[0]] for own in members]
    tokens = _tokens(rows)
    unseen = [6 * tokens * _other_matrices(layer) for layer in layers]
    counted = _Counted(nnx.List(layers), tuple(members))
    counted.note = lambda: marks.append(flops_so_far())
    stack.refill([counted])
    graphdef, state = nnx.split(model)

    def run(state: nnx.State, rows: Any) -> None:
        stack_runs(copy := nnx.merge(graphdef, state, copy=True))
        forward(copy, rows)

    with noting_calls():  # No call of these sizes will run, so none needs checking.
        total = sum(training_flops(run, *jax.tree.map(_shaped, (state, rows))).values())
    if len(marks) <= len(layers):  # The stack was not called, which cutting the trace will report.
        return [0, *[1] * len(layers), 0]
    ends = [*marks[: len(layers) + 1], total]
    spans = [end - start for start, end in itertools.pairwise(ends)]
    return [ends[0], *(max(a + b, 1) for a, b in zip(spans, unseen, strict=False)), spans[-1]]


def _tokens(rows: Any) -> int:
    shapes = [(*jnp.shape(x), 1, 1) for x in jax.tree.leaves(rows)]
    return max(shape[0] * shape[1] for shape in shapes)


def _other_matrices(layer: nnx.Module) -> int:
    """The elements of the parameters whose products no layer of ours counts."""
    ours = {id(variable) for _, _, variable in weights(layer)}
    others = [x for _, x in nnx.iter_graph(layer) if isinstance(x, nnx.Param) and id(x) not in ours]
    return sum(x.size for x in jax.tree.leaves(others) if x.ndim > 1)


def _shaped(x: Any, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape or jnp.shape(x), jnp.result_type(x))
