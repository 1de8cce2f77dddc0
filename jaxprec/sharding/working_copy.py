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
from jaxprec.parallel.mesh import AXES, split_axes
from jaxprec.sharding.cuts import Cut, WeightLayer, weights
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree, split_model


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    """A device's shard of a parameter. Layers stack only if all but `value` are equal."""

    value: Array
    cut: Cut = dataclasses.field(metadata={"static": True})
    is_weight: bool = dataclasses.field(default=False, metadata={"static": True})
    backend: Backend | None = dataclasses.field(default=None, metadata={"static": True})

    def to_working(self, grad_dtype: DTypeLike) -> Weight | Array:
        value, cut = self.value, self.cut
        if cut.once:
            value = all_gather(value, cut.once, cut.dim)
        if cut.split:
            value = cut.split.regroup(value, cut.regrouped)
        if cut.each_use:
            spare = cut.padded - cut.shape[cut.dim]
            shard = Shard(cut.dim, cut.each_use, grad_dtype, spare)
        else:
            value, shard = cut.trim(value), None
        if not self.is_weight:
            return value
        weight = Weight(value, shard=shard, owners=cut.owners)
        return prepare(weight, self.backend) if self.backend else weight

    def to_stored(self, gradient: Array) -> Array:
        """The transpose of `to_working`."""
        cut = self.cut
        if not cut.each_use:
            gradient = cut.pad(gradient)
        if cut.split:
            gradient = cut.split.undo_regroup(gradient, cut.regrouped)
        if cut.once:
            gradient = reduce_scatter(gradient, cut.once, cut.dim).astype(gradient.dtype)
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
        self.axes = split_axes(layout.mesh, AXES) if layout else ()
        self._grad_dtype, cuts = grad_dtype, layout.cuts if layout else {}
        layers = {path: layer for path, layer, _ in weights(model)}
        for names, variable in list(nnx.iter_graph(model)):
            if cut := cuts.get(path := tuple(map(str, names))):
                variable.set_value(_stored(layers.get(path), variable.get_value(), cut, grad_dtype))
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
        """Round each gradient, cut it as its parameter is, and add it over the remaining axes."""

        def finish(leaf: _Stored | Array, gradient: Array) -> Array:
            gradient = gradient.astype(self._grad_dtype)
            if isinstance(leaf, _Stored):
                gradient = leaf.to_stored(gradient)
            return all_reduce(gradient, self._replicated_over(leaf))

        return _map(finish, self._stored, gradients)

    def norm(self, finished: nnx.State) -> Array:
        """Of the whole model's gradient, in FP32."""

        def share(leaf: _Stored | Array, gradient: Array) -> Array:
            squares = jnp.square(gradient.astype(wide_dtype(gradient.dtype)))
            return squares.sum() / lax.axis_size(self._replicated_over(leaf))

        shares = jax.tree.leaves(_map(share, self._stored, finished))
        return jnp.sqrt(lax.psum(sum(shares), self.axes))

    def _replicated_over(self, leaf: _Stored | Array) -> Axes:
        cut = leaf.cut.axes + leaf.cut.owners if isinstance(leaf, _Stored) else ()
        return tuple(axis for axis in self.axes if axis not in cut)

    def per_layer(self, values: nnx.State, variables: nnx.State) -> tuple[Tree, Tree]:
        """Trees like `values` and `variables`, in the layout of the stored model."""
        model = nnx.merge(self._graphdef, values, variables, copy=True)
        unstack_runs(model)
        return split_model(model)


def _map(fn: Callable[..., Any], *trees: nnx.State) -> nnx.State:
    return jax.tree.map(fn, *trees, is_leaf=lambda leaf: isinstance(leaf, _Stored | Weight))


def _stored(layer: WeightLayer | None, value: Array, cut: Cut, grad_dtype: DTypeLike) -> _Stored:
    if layer is None or isinstance(layer, nn.Embed):
        return _Stored(value, cut, is_weight=layer is not None)
    dtype = jnp.dtype(value.dtype if layer.dtype is None else layer.dtype)
    if is_narrow(dtype) and is_narrow(grad_dtype):
        value = value.astype(dtype)
    backend = backend_for(layer.matmul, dtype)
    return _Stored(value, cut, True, backend if is_quantized_ahead(layer, backend) else None)


def is_quantized_ahead(layer: nn.Linear | nn.GroupedLinear, backend: Backend) -> bool:
    # Two layouts of all the experts would take too much memory, so each is quantized when used.
    return layer.matmul != "native" and (isinstance(layer, nn.Linear) or backend.one_weight_layout)
