"""What a recipe's step computes, keeps and could send, whatever its layout. Nothing is compiled."""

import dataclasses
import enum
import math
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx

from jaxprec import nn
from jaxprec.nn.frozen import is_frozen, trainable
from jaxprec.nn.stack import Remat
from jaxprec.nn.stacking import largest_stack, stack_runs, stage_kinds
from jaxprec.ops.assumptions import noting_assumptions
from jaxprec.parallel.declarations import is_context_parallel, is_sequence_parallel
from jaxprec.parallel.mesh import make_mesh
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.estimate import compilable
from jaxprec.plan.memory import copy_bytes, device_bytes
from jaxprec.plan.targets import Target
from jaxprec.recipe.build import Experiment, abstract_batch
from jaxprec.recipe.registry import resolve
from jaxprec.recipe.schema import Component, Recipe
from jaxprec.sharding.parameters import weights
from jaxprec.sharding.pipeline.costs import part_flops
from jaxprec.sharding.reach import stackable
from jaxprec.sharding.trees import tree_path


class Use(enum.IntEnum):
    """How a device has a parameter while it computes."""

    EXPERTS = 0
    """Only its own experts."""
    BLOCK = 1
    """Its shard under tensor parallelism, all-gathered over the other axes for each matmul."""
    DENSE = 2
    """All of it, all-gathered for each matmul."""
    WHOLE = 3
    """All of it, for the whole step."""


class Routed(NamedTuple):
    """The sizes of an `nn.RoutedExperts`."""

    num_experts: int
    top_k: int
    features: int
    capacity: float | None


@dataclasses.dataclass(frozen=True)
class Workload:
    """Of the whole model. A "part" is each kind of layer in the largest stack, and then the rest.

    Attributes:
      tokens, length: In a batch, and in one of its rows.
      flops: A batch's, by kind of matmul.
      kinds: Each layer's. Empty if no pipeline can split the model.
      costs: The FLOPs of what precedes those layers, of each of them, and of what follows.
      elements, copies: `[part, Use]`: a part's parameters, and the bytes of their working copies.
      trained: Those of `elements` that are not frozen.
      largest: The elements of the largest dense weight.
      state: The bytes of the parameters and of the optimizer's state.
      kept: By `model.remat`, a token's bytes that wait for the backward pass.
      remat, remats: The model's own, and those that a recipe can give it.
      offloads: Whether large activations wait on the host.
      tensor_bytes, context_bytes, expert_bytes: A token's, in all that one pass exchanges.
      tensor_units: What tensor parallelism must divide. 0 if sequences cannot be sharded.
      takes_context: Whether every layer works on a context shard.
      heads: The most query heads that an attention layer has, or 0.
      routed: The first layer of routed experts, if there is one.
    """

    tokens: int
    length: int
    flops: dict[str, float]
    kinds: tuple[int, ...]
    costs: tuple[float, ...]
    elements: np.ndarray
    copies: np.ndarray
    trained: np.ndarray
    largest: int
    state: int
    gradient_bytes: int
    kept: dict[str, float]
    remat: str
    remats: tuple[str, ...]
    offloads: bool
    tensor_bytes: int
    context_bytes: int
    expert_bytes: int
    tensor_units: int
    takes_context: bool
    heads: int
    routed: Routed | None

    @classmethod
    def of(cls, recipe: Recipe, target: Target, *, for_gpu: bool) -> Self:
        """From traces for one device, with the kernels that `make_plan` would choose."""
        mesh = make_mesh(data=1, devices=target.devices(1) if for_gpu else None)
        experiment, data = Experiment(compilable(recipe, mesh)[0]).for_tracing(mesh)
        model, steps, batch = (
            experiment.abstract_model,
            experiment.steps(mesh),
            abstract_batch(data),
        )
        rows, length = (*jax.tree.leaves(batch)[0].shape, 1)[:2]
        path, stack = largest_stack(model) or ((), None)
        kinds = stage_kinds(model, path)[0] if stack else ()
        options = resolve("model", recipe.model or Component(), data.model_options).options
        own = stack.remat if stack else "none"

        def loss(model: nnx.Module, rows: Any) -> Any:
            with noting_assumptions(True):
                return experiment.task.loss(model, rows, experiment.task.counts(rows))[0]

        with (
            without_a_driver(mesh),
            experiment.kernels(mesh.devices.flat[0]),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            flops = experiment.flops_per_batch(data)
            model = stackable(model, experiment.task, _first(batch, 1))
            elements, copies, trained = _parameters(model, tuple(map(str, path)), kinds)
            costs = part_flops(model, path, kinds, loss, _first(batch, 1)) if kinds else []
            kept = {x: n / length for x, n in _kept_for_a_row(model, loss, batch).items()}

        modules = [module for _, module in nnx.iter_modules(model)]
        routed = [
            Routed(x.num_experts, x.top_k, x.features, x.capacity)
            for x in modules
            if isinstance(x, nn.RoutedExperts)
        ]
        columns, ends = _declared(modules, nn.ColumnParallel), _declared(modules, nn.RowParallel)
        units = math.gcd(*(x.parallel.units for x in columns)) or 1
        dense = (
            x.size for _, layer, x in weights(model) if not isinstance(layer, nn.GroupedLinear)
        )
        return cls(
            tokens=rows * length,
            length=length,
            flops=flops,
            kinds=kinds,
            costs=(costs[0], *(costs[1 + kind] for kind in kinds), costs[-1]) if kinds else (),
            elements=elements,
            copies=copies,
            trained=trained,
            largest=max(dense, default=0),
            state=device_bytes((steps.abstract_state.params, steps.abstract_state.optimizer)),
            gradient_bytes=np.dtype(experiment.policy.grad_dtype).itemsize,
            kept=kept,
            remat=own,
            remats=typing.get_args(Remat) if stack and "remat" in options else (own,),
            offloads=bool(stack and stack.offload_above is not None),
            tensor_bytes=2
            * sum([*(x.in_features for x in columns), *(x.out_features for x in ends)]),
            context_bytes=2 * sum(map(_attention_width, modules)),
            expert_bytes=2 * sum(2 * x.top_k * x.features for x in routed),
            tensor_units=0 if steps.layout.undeclared else units,
            takes_context=all(
                is_context_parallel(x)
                for x in (*modules, experiment.task)
                if is_sequence_parallel(x)
            ),
            heads=max(map(_query_heads, modules)),
            routed=routed[0] if routed else None,
        )


def _first(batch: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), batch)


def _kept_for_a_row(model: nnx.Module, loss: Callable, batch: Any) -> dict[str, int]:
    """The residuals of two rows, less those of one, which leaves out the weights."""

    def stacked(model: nnx.Module) -> nnx.Module:
        stack_runs(model := nnx.clone(model))
        return model

    graphdef, *state = nnx.split(nnx.eval_shape(stacked, model), trainable, ...)

    def kept(remat: Remat, rows: int) -> int:
        def residuals(params: nnx.State, variables: nnx.State, batch: Any) -> Any:
            def forward(params: nnx.State) -> Any:
                copy = nnx.merge(graphdef, params, variables, copy=True)
                for _, module in nnx.iter_modules(copy):
                    if isinstance(module, nn.Stack):
                        module.remat, module.offload_above = remat, None
                return loss(copy, batch)

            return jax.tree.leaves(jax.vjp(forward, params)[1])

        shapes = jax.eval_shape(residuals, *state, _first(batch, rows))
        return sum(x.size * x.dtype.itemsize for x in shapes)

    return {remat: kept(remat, 2) - kept(remat, 1) for remat in typing.get_args(Remat)}


def _parameters(
    model: nnx.Module, stack: tuple[str, ...], kinds: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    layers = {path: layer for path, layer, _ in weights(model)}
    frozen = {tuple(map(str, path)) for path, x in nnx.iter_graph(model) if is_frozen(x)}
    elements, copies, trained = np.zeros((3, len(set(kinds)) + 1, len(Use)))
    for names, x in jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(model, nnx.Param))):
        path, part, size = tree_path(names), -1, x.size
        if kinds and path[: len(stack)] == stack:
            part = kinds[int(path[len(stack)])]
            size /= kinds.count(part)
        use = _use(layer := layers.get(path))
        elements[part, use] += size
        copies[part, use] += size * (copy_bytes(layer) if layer else 0)
        trained[part, use] += size * (path not in frozen)
    return elements, copies, trained


def _use(layer: Any) -> Use:
    match getattr(layer, "parallel", None):
        case nn.ExpertParallel():
            return Use.EXPERTS
        case nn.ColumnParallel() | nn.RowParallel():
            return Use.BLOCK
        case nn.GatheredOnce():
            return Use.WHOLE
    return Use.DENSE if layer else Use.WHOLE


def _declared(modules: list[Any], kind: type) -> list[Any]:
    return [x for x in modules if isinstance(x, nn.Linear) and isinstance(x.parallel, kind)]


def _attention_parts(module: nnx.Module) -> list[Any]:
    """Its layers, if it is an attention layer."""
    parts = [child for _, child in nnx.iter_children(module)]
    return parts if any(isinstance(child, nn.AttentionCore) for child in parts) else []


def _attention_width(module: nnx.Module) -> int:
    """Of the queries, keys, values and result."""
    parts = _attention_parts(module)
    columns, ends = _declared(parts, nn.ColumnParallel), _declared(parts, nn.RowParallel)
    return sum(x.out_features for x in columns) + sum(x.in_features for x in ends)


def _query_heads(module: nnx.Module) -> int:
    """In a fused projection the queries come first, and the units are the values' heads."""
    columns = (x.parallel for x in _declared(_attention_parts(module), nn.ColumnParallel))
    return max((x.units * x.widths[0] // x.widths[-1] for x in columns), default=0)
