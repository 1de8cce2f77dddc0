"""Where each array of a training run lives."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec import nn
from jaxprec.errors import InputError
from jaxprec.nn.frozen import trainable
from jaxprec.nn.lora import NOT_AN_ADAPTER
from jaxprec.nn.stacking import largest_stack
from jaxprec.nn.staged import cannot_cut
from jaxprec.parallel.declarations import is_context_parallel, is_sequence_parallel
from jaxprec.parallel.mesh import (
    REPLICA,
    Role,
    axes_with,
    check_batch_size,
    check_mesh,
    count_devices,
    name_product,
    nearest_divisor,
)
from jaxprec.parallel.schedule import Pipeline
from jaxprec.sharding.parameters import ParamSharding, Path, shard_parameters, weights
from jaxprec.sharding.reach import has_own_code
from jaxprec.sharding.trees import Tree, split_model, tree_path

Model = TypeVar("Model", bound=nnx.Module)


class Layout:
    """The sharding of a model's arrays and of its batches.

    The methods take the parameters, or any tree that holds trees of their structure, as an
    optimizer's state does. Those may lack all that are frozen, or all adapters. Everything else is
    replicated.

    Args:
      task: Whatever computes the loss. If it or a layer is not `sequence_parallel`, the axes of
        sequences shard the rows and the weights as FSDP does. If one is not `context_parallel`,
        they all serve tensor parallelism.
      over_data: Whether replicas shard the stored parameters, and so the optimizer's state, too.
      pipeline: How to use that axis, if the mesh has it.
      whole_batches: Whether every process has all of a batch's rows, and not only its own.

    Attributes:
      undeclared: The class that keeps sequences from being sharded, if there is one.
      has_own_code: Whether the model or the task has a class of the user's.
      row_axes, sequence_axes: Those that shard a batch's first dimension, and its second.
      context_axes, tensor_axes: The `sequence_axes` that serve each of those kinds of parallelism.
      arrival_axes: Those that shard its rows as the processes bring them.
      replica_axes: Those along which the devices compute with the same weights.
      stage_axes, stack_path: Those of a pipeline, and the stack that it splits.
    """

    def __init__(
        self,
        model: nnx.Module,
        mesh: Mesh,
        task: Any = None,
        *,
        over_data: bool = False,
        pipeline: Pipeline | None = None,
        whole_batches: bool = False,
    ):
        check_mesh(mesh)
        self.mesh, self.undeclared = (
            mesh,
            next(_undeclared(model, task, is_sequence_parallel), None),
        )
        self.has_own_code = has_own_code(model, task)
        self.axes = axes_with(mesh)
        self.sequence_axes = () if self.undeclared else axes_with(mesh, Role.SEQUENCE)
        self._needs_whole = next(_undeclared(model, task, is_context_parallel), None)
        in_blocks = axes_with(mesh, Role.SEQUENCE if self._needs_whole else Role.FEATURES)
        self.tensor_axes = tuple(x for x in self.sequence_axes if x in in_blocks)
        self.context_axes = tuple(x for x in self.sequence_axes if x not in in_blocks)
        self.stage_axes, self.pipeline = axes_with(mesh, Role.LAYERS), pipeline or Pipeline()
        self.stage_devices = count_devices(mesh, self.stage_axes)
        self.stack_path = _stack_to_split(model, self.pipeline, self.stage_devices)
        same_rows = self.stage_axes + self.sequence_axes
        self.row_axes = tuple(axis for axis in self.axes if axis not in same_rows)
        # Each process brings rows of its own, even if it then works on a shard of another's.
        places = [*map(mesh.axis_names.index, same_rows)]
        groups = np.moveaxis(mesh.devices, places, range(-len(places), 0))
        groups = groups.reshape(-1, count_devices(mesh, same_rows))
        spans = any(len({device.process_index for device in peers}) > 1 for peers in groups)
        self.arrival_axes = self.axes if spans and not whole_batches else self.row_axes
        self.replica_axes = tuple(x for x in self.axes if x not in axes_with(mesh, REPLICA))
        per_step = (self.replica_axes if over_data else ()) + self.stage_axes
        is_once = self.stage_axes and self.pipeline.gather_once
        within = () if self.pipeline.gather_once == "all" else self.stack_path
        whole = tuple(map(str, within)) if is_once else None
        self.parameters = shard_parameters(model, mesh, self.tensor_axes, per_step, whole)
        self._variables, self._trained, *self._params = (
            jax.tree.map(lambda _: 0, nnx.to_pure_dict(nnx.state(model, kind)))
            for kind in (nnx.Not(nnx.Param), trainable, nnx.Param, NOT_AN_ADAPTER)
        )

    @property
    def padding(self) -> int:
        """The zeros that are stored after the parameters, so that their shards are equal."""
        return sum(math.prod(x.stored_shape) - math.prod(x.shape) for x in self.parameters.values())

    @property
    def expert_axes(self) -> tuple[str, ...]:
        return next((x.expert_axes for x in self.parameters.values() if x.expert_axes), ())

    def remarks(self) -> Iterator[str]:
        if self.padding:
            yield f"{self.padding:,} zeros pad the weights that the mesh does not divide"
        for axis in axes_with(self.mesh, Role.SEQUENCE) if self.undeclared else ():
            yield (
                f"mesh.{axis} acts as mesh.fsdp does, since {self.undeclared} is not declared "
                "`sequence_parallel = True`"
            )
        for axis in set(self.tensor_axes) - set(axes_with(self.mesh, Role.FEATURES)):
            yield (
                f"mesh.{axis} acts as mesh.tensor does, since {self._needs_whole} is not declared "
                "`context_parallel = True`"
            )

    def check_batch(self, rows: int, length: int, microbatches: int) -> None:
        shards = count_devices(self.mesh, self.row_axes)
        check_batch_size(rows, shards, microbatches)
        self.pipeline.check_microbatches(self.stage_devices, microbatches, rows // shards)
        check_batch_size(rows, count_devices(self.mesh, self.arrival_axes), 1)
        if length % (size := count_devices(self.mesh, self.sequence_axes)):
            keys = name_product(self.sequence_axes)
            raise InputError(
                f"{keys} is {size}, which does not divide rows of {length} tokens. Set "
                f"data.seq_len to a multiple, such as {-(-length // size) * size}, or make it "
                f"{nearest_divisor(length, size)}."
            )

    def trained(self, params: Tree) -> Tree:
        """Those that are not frozen."""
        return _within(params, self._trained)

    def specs(self, tree: Any) -> Any:
        """A parameter that still needs padding has no even shards, and is replicated."""
        return self._map(lambda at, x: at.spec if at and x.shape == at.stored_shape else P(), tree)

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree))

    def pad(self, tree: Any) -> Any:
        return self._map(lambda at, x: at.pad(x) if at and x.shape == at.shape else x, tree)

    def trim(self, tree: Any) -> Any:
        return self._map(lambda at, x: at.trim(x) if at and x.shape == at.stored_shape else x, tree)

    def zero_padding(self, params: Tree) -> Tree:
        return self._map(lambda at, x: at.zero_padding(x) if at else x, params)

    def map_with_parameter(self, fn: Callable[[Path | None, Any], Any], tree: Any) -> Any:
        """`fn(path, leaf)`, with the path of the parameter that a leaf belongs to, or None."""

        def is_params(node: Any) -> bool:
            return any(_mirrors(node, like) for like in (self._trained, *self._params))

        def visit(node: Any) -> Any:
            if is_params(node):
                return jax.tree.map_with_path(lambda at, x: fn(tree_path(at), x), node)
            return jax.tree.map(lambda x: fn(None, x), node)

        # The variables are a unit too, since they may hold a copy of the parameters.
        return jax.tree.map(
            visit, tree, is_leaf=lambda x: is_params(x) or _mirrors(x, self._variables)
        )

    def _map(self, fn: Callable[[ParamSharding | None, Any], Any], tree: Any) -> Any:
        return self.map_with_parameter(lambda at, x: fn(self.parameters.get(at or ()), x), tree)


def _mirrors(node: Any, like: Any) -> bool:
    """Whether `node` has the keys of nested dicts, with anything in place of their leaves."""
    if not isinstance(like, Mapping):
        return True
    same_keys = isinstance(node, Mapping) and set(node) == set(like)
    return same_keys and all(_mirrors(node[key], like[key]) for key in like)


def _within(tree: Any, like: Any) -> Any:
    if not isinstance(like, Mapping):
        return tree
    return {key: _within(tree[key], own) for key, own in like.items()}


def _stack_to_split(model: nnx.Module, pipeline: Pipeline, devices: int) -> tuple:
    if devices == 1:
        return ()
    if not (found := largest_stack(model)):
        raise cannot_cut(
            f"{type(model).__name__} has no nn.Stack", "Put its layers in a jaxprec.nn.Stack"
        )
    pipeline.check(devices, len(found[1]))
    return found[0]


def _undeclared(model: nnx.Module, task: Any, declares: Callable[[Any], bool]) -> Iterator[str]:
    untied = {id(layer) for _, layer, _ in weights(model)}
    for _, layer in nnx.iter_modules(model):
        # What cannot be called, and declares nothing, only holds other layers.
        computes = layer is model or callable(layer) or hasattr(layer, "sequence_parallel")
        if computes and not declares(layer):
            yield type(layer).__name__
        if isinstance(layer, nn.Linear) and layer.parallel and id(layer) not in untied:
            yield f"a {type(layer).__name__} with a tied kernel"
    if task is not None and not declares(task):
        yield type(task).__name__


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model that may be too large to exist in any form but a run's own.

    Attributes:
      model: Abstract.
      make: Its parameters and its other variables, padded and sharded as a layout stores them.
    """

    model: nnx.Module
    make: Callable[[Layout], tuple[Tree, Tree]]


def init_sharded(build: Callable[[], Model], mesh: Mesh) -> Model:
    """Call `build` so that each device makes only its own shards of the model's weights.

    A weight that the mesh does not divide is replicated here; `fit` pads and shards it.
    """
    model = nnx.eval_shape(build)
    shardings = Layout(model, mesh).shardings(split_model(model))
    nnx.update(model, *jax.jit(lambda: split_model(build()), out_shardings=shardings)())
    return model
