"""The copy of a model that one device computes with for one step. It is never saved."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxprec import nn
from jaxprec.matmul import Shard, Weight, prepare
from jaxprec.nn.stack import stack_runs, unstack_runs
from jaxprec.ops.linear import backend_for
from jaxprec.parallel.collectives import Axes, all_reduce
from jaxprec.policy import is_narrow
from jaxprec.train.layout import Layout, WeightLayer, weights
from jaxprec.train.state import Tree, split_model


class WorkingCopy:
    """Kernels narrowed and quantized, and runs of equal layers stacked. Made inside `shard_map`.

    The step differentiates `values`. A cotangent has its primal's dtype, so the narrowed kernels
    get BF16 gradients, while embeddings, norms and unknown leaves get FP32 ones.

    Attributes:
      values: One array for each parameter of the stacked model.
      variables: The stacked model's other state.
    """

    def __init__(self, model: nnx.Module, layout: Layout, grad_dtype: DTypeLike):
        """Takes over `model`, whose arrays are this device's shards."""
        for path, layer, variable in list(weights(model)):
            dim, axes, owners = layout.cuts[path]
            shard = None if dim is None else Shard(dim, axes, grad_dtype)
            weight = _working_weight(layer, variable.get_value(), shard, grad_dtype)
            variable.set_value(dataclasses.replace(weight, owners=owners))
        stack_runs(model)
        self._graphdef = nnx.graphdef(model)
        self._params, self.variables = nnx.state(model, nnx.Param, ...)
        self.values = self._map(lambda leaf: leaf.value if isinstance(leaf, Weight) else leaf)

    def model(self, values: nnx.State, variables: nnx.State) -> nnx.Module:
        def put(leaf: Weight | Array, value: Array) -> Weight | Array:
            return dataclasses.replace(leaf, value=value) if isinstance(leaf, Weight) else value

        return nnx.merge(self._graphdef, self._map(put, values), variables, copy=True)

    def finish_sums(self, gradients: nnx.State, batch_axes: Axes, dtype: DTypeLike) -> nnx.State:
        """Add each gradient over the axes that its matmul has not, and round it to `dtype`."""

        def finish(leaf: Weight | Array, gradient: Array) -> Array:
            done: Axes = ()
            if isinstance(leaf, Weight):
                done = (*leaf.owners, *(leaf.shard.axes if leaf.shard else ()))
            return all_reduce(gradient.astype(dtype), tuple(a for a in batch_axes if a not in done))

        return self._map(finish, gradients)

    def per_layer(self, values: nnx.State, variables: nnx.State) -> tuple[Tree, Tree]:
        """Trees like `values` and `variables`, in the layout of the stored model."""
        model = nnx.merge(self._graphdef, values, variables, copy=True)
        unstack_runs(model)
        return split_model(model)

    def _map(self, fn: Callable[..., Any], *trees: nnx.State) -> nnx.State:
        return jax.tree.map(fn, self._params, *trees, is_leaf=lambda leaf: isinstance(leaf, Weight))


def _working_weight(
    layer: WeightLayer, value: Array, shard: Shard | None, grad_dtype: DTypeLike
) -> Weight:
    if isinstance(layer, nn.Embed):
        return Weight(value, shard=shard)
    dtype = jnp.dtype(value.dtype if layer.dtype is None else layer.dtype)
    if is_narrow(dtype) and is_narrow(grad_dtype):
        value = value.astype(dtype)
    weight = Weight(value, shard=shard)
    # The grouped matmul quantizes each expert as it comes to it.
    if layer.matmul == "native" or isinstance(layer, nn.GroupedLinear):
        return weight
    return prepare(weight, backend_for(layer.matmul, dtype))
