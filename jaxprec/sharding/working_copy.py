"""The copy of a model that one device computes with for one step. It is never saved."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec import nn
from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.matmul import Backend, Shard, Weight, prepare
from jaxprec.nn.stacking import stack_runs, unstack_runs
from jaxprec.ops.linear import backend_for
from jaxprec.parallel.collectives import Axes, all_gather, all_reduce, reduce_scatter
from jaxprec.parallel.tensor import TensorGroup
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.parameters import ParamSharding, WeightLayer, weights
from jaxprec.sharding.trees import Tree, split_model


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    """A device's shard of a parameter. Layers stack only if all but `value` are equal."""

    value: Array
    sharding: ParamSharding = dataclasses.field(metadata={"static": True})
    is_weight: bool = dataclasses.field(default=False, metadata={"static": True})
    backend: Backend | None = dataclasses.field(default=None, metadata={"static": True})

    def to_working(self, grad_dtype: DTypeLike) -> Weight | Array:
        value, at = self.value, self.sharding
        if at.per_step:
            value = all_gather(value, at.per_step, at.dim)
        if at.tensor_axes:
            value = TensorGroup(at.tensor_axes).reshard(value, at.tensor_widths, -3 - at.dim)
        if at.per_matmul:
            shard = Shard(at.dim, at.per_matmul, grad_dtype, at.padding)
        else:
            value, shard = at.trim(value), None
        if not self.is_weight:
            return value
        weight = Weight(value, shard=shard, expert_axes=at.expert_axes)
        return prepare(weight, self.backend) if self.backend else weight

    def to_stored(self, gradient: Array) -> Array:
        """The transpose of `to_working`."""
        at = self.sharding
        if not at.per_matmul:
            gradient = at.pad(gradient)
        if at.tensor_axes:
            group = TensorGroup(at.tensor_axes)
            gradient = group.undo_reshard(gradient, at.tensor_widths, -3 - at.dim)
        if at.per_step:
            gradient = reduce_scatter(gradient, at.per_step, at.dim).astype(gradient.dtype)
        return gradient


class WorkingCopy:
    """Kernels narrowed and quantized, and runs of equal layers stacked. Made inside `shard_map`.

    The step differentiates `values`. A cotangent has its primal's dtype, so the narrowed kernels
    get BF16 gradients, while embeddings, norms and unknown leaves get FP32 ones.

    Attributes:
      values: One array for each parameter of the stacked model.
      variables: The stacked model's other state.
    """

    def __init__(self, model: nnx.Module, layout: Layout | None, grad_dtype: DTypeLike):
        """Takes over `model`, whose arrays are this device's shards, or with no layout, whole."""
        self.axes, self._grad_dtype = layout.axes if layout else (), grad_dtype
        if layout:
            _bind(model, layout, grad_dtype)
        # Stacked first, so that what follows is compiled once for each run of layers.
        stack_runs(model)
        self._graphdef = nnx.graphdef(model)
        self._stored, self.variables = nnx.state(model, nnx.Param, ...)
        self._params = _map(
            lambda x: x.to_working(grad_dtype) if isinstance(x, _Stored) else x, self._stored
        )
        self.values = _map(lambda x: x.value if isinstance(x, Weight) else x, self._params)

    def model(self, values: nnx.State, variables: nnx.State) -> nnx.Module:
        def put(leaf: Weight | Array, value: Array) -> Weight | Array:
            return dataclasses.replace(leaf, value=value) if isinstance(leaf, Weight) else value

        return nnx.merge(self._graphdef, _map(put, self._params, values), variables, copy=True)

    def finish_sums(self, gradients: nnx.State) -> nnx.State:
        """Round each gradient, shard it as its parameter is, and add it over the remaining axes."""

        def finish(leaf: _Stored | Array, gradient: Array) -> Array:
            gradient = gradient.astype(self._grad_dtype)
            if isinstance(leaf, _Stored):
                gradient = leaf.to_stored(gradient)
            return all_reduce(gradient, self._replicated_over(leaf))

        return _map(finish, self._stored, gradients)

    def norm(self, finished: nnx.State) -> Array:
        """Of the whole model's gradient, in FP32."""

        def partial_sum(leaf: _Stored | Array, gradient: Array) -> Array:
            squares = jnp.square(gradient.astype(wide_dtype(gradient.dtype)))
            return squares.sum() / lax.axis_size(self._replicated_over(leaf))

        sums = jax.tree.leaves(_map(partial_sum, self._stored, finished))
        return jnp.sqrt(lax.psum(sum(sums), self.axes))

    def _replicated_over(self, leaf: _Stored | Array) -> Axes:
        sharded = (
            leaf.sharding.axes + leaf.sharding.expert_axes if isinstance(leaf, _Stored) else ()
        )
        return tuple(axis for axis in self.axes if axis not in sharded)

    def per_layer(self, values: nnx.State, variables: nnx.State) -> tuple[Tree, Tree]:
        """Trees like `values` and `variables`, in the layout of the stored model."""
        model = nnx.merge(self._graphdef, values, variables, copy=True)
        unstack_runs(model)
        return split_model(model)


def _map(fn: Callable[..., Any], *trees: nnx.State) -> nnx.State:
    return jax.tree.map(fn, *trees, is_leaf=lambda leaf: isinstance(leaf, _Stored | Weight))


def _bind(model: nnx.Module, layout: Layout, grad_dtype: DTypeLike) -> None:
    """Give each parameter its sharding, and each layer that asks for it the tensor group."""
    layers = {path: layer for path, layer, _ in weights(model)}
    for names, node in list(nnx.iter_graph(model)):
        if at := layout.parameters.get(path := tuple(map(str, names))):
            node.set_value(_stored(layers.get(path), node.get_value(), at, grad_dtype))
        elif isinstance(getattr(type(node), "tp_group", None), TensorGroup):
            node.tp_group = TensorGroup(layout.sequence_axes)


def _stored(
    layer: WeightLayer | None, value: Array, at: ParamSharding, grad_dtype: DTypeLike
) -> _Stored:
    if layer is None or isinstance(layer, nn.Embed):
        return _Stored(value, at, is_weight=layer is not None)
    dtype = jnp.dtype(value.dtype if layer.dtype is None else layer.dtype)
    if is_narrow(dtype) and is_narrow(grad_dtype):
        value = value.astype(dtype)
    backend = backend_for(layer.matmul, dtype)
    return _Stored(value, at, True, backend if is_quantized_ahead(layer, backend) else None)


def is_quantized_ahead(layer: nn.Linear | nn.GroupedLinear, backend: Backend) -> bool:
    # Two layouts of all the experts would take too much memory, so each is quantized when used.
    return layer.matmul != "native" and (isinstance(layer, nn.Linear) or backend.one_weight_layout)
