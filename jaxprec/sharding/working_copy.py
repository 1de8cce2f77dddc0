"""The copy of a model that one device computes with for one step. It is never saved."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec import nn
from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.matmul import Backend, Shard, Weight, prepare
from jaxprec.matmul.dither import Draws, Rows
from jaxprec.matmul.grouped import prepare_experts
from jaxprec.matmul.weight import Operand
from jaxprec.nn.frozen import trainable
from jaxprec.nn.stack import Deferred, Run
from jaxprec.nn.stacked_paths import NO_LAYER, StackedPaths
from jaxprec.nn.stacking import stack_runs, stage_layers, unstack_runs
from jaxprec.ops.linear import backend_for
from jaxprec.parallel.collectives import Axes, all_gather
from jaxprec.parallel.context import ContextGroup
from jaxprec.parallel.schedule import Stages
from jaxprec.parallel.tensor import TensorGroup
from jaxprec.programs.scan_outputs import Fold
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.parameters import ParamSharding, Path, WeightLayer, weights
from jaxprec.sharding.replica_sums import GatheredInScan, Sum
from jaxprec.sharding.routes import Route
from jaxprec.sharding.traced_loss import call_traced
from jaxprec.sharding.trees import Tree, split_model, tree_path

_SMALLEST_IN_SCAN = 0.1
"""Of the largest shard in the same scan."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    """A device's shard of a parameter. Layers stack only if all but their arrays are equal."""

    value: Array
    sharding: ParamSharding = dataclasses.field(metadata={"static": True})
    is_weight: bool = dataclasses.field(default=False, metadata={"static": True})
    backend: Backend | None = dataclasses.field(default=None, metadata={"static": True})
    is_experts: bool = dataclasses.field(default=False, metadata={"static": True})
    is_scanned: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether it is a large weight in a scan."""
    route: Route | None = dataclasses.field(default=None, metadata={"static": True})
    """Under a pipeline. Then `sharding` is the one that it has on its stage."""
    draws: Draws | None = None

    def to_working(self, grad_dtype: DTypeLike) -> Weight | Array:
        value, at, draws = self.value, self.sharding, self.draws
        if self.route:
            value = self.route.to_stage(value)
            draws = jax.tree.map(Route(self.route.axes, None).to_stage, draws)
        stored = value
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
        weight = Weight(value, shard=shard, expert_axes=at.expert_axes, draws=draws)
        if self.backend is None:
            return weight
        if at.per_step and not at.tensor_axes and self.backend.quantizes_before_any_gather:
            # Then `value` only takes the gradient, and its gather is dropped as unused.
            prepared = _gathered_as_bytes(stored, at, self.backend)
            return dataclasses.replace(weight, prepared=(prepared,))
        return (prepare_experts if self.is_experts else prepare)(weight, self.backend)


def _gathered_as_bytes(stored: Array, at: ParamSharding, backend: Backend) -> Operand:
    """A stored shard, quantized where it lies and gathered over the axes of `per_step`."""
    every = Shard(at.dim, at.axes, stored.dtype, at.padding)
    (operand,) = backend.quantize_weight(stored, every) or ()
    if not at.per_matmul:
        return backend.gather_weight(operand, every)
    return Shard(at.dim, at.per_step, stored.dtype).gather_elements(operand, 1)


class WorkingCopy:
    """Kernels narrowed and quantized, and runs of equal layers stacked. Made inside `shard_map`.

    The step differentiates `values`. A cotangent has its primal's dtype, so the narrowed kernels
    get BF16 gradients, while embeddings, norms and unknown leaves get FP32 ones.

    Attributes:
      values: One array for each parameter of the stacked model that is not frozen.
      variables: The stacked model's other state.
      params: What each layer gets for each of its parameters, such as a `Weight`.
      keys: Those of the layers whose matrices are plain arrays, if they were asked for.
      is_stochastic: Whether any layer's format may take random bits, for which `call` needs `rows`.
    """

    def __init__(
        self,
        model: nnx.Module,
        layout: Layout | None,
        grad_dtype: DTypeLike,
        *,
        once: bool = False,
        stages: Stages | None = None,
        with_keys: bool = False,
    ):
        """Takes over `model`, whose arrays are this device's shards, or with no layout, whole.

        Args:
          once: It serves one pass, so that scans may gather their own weights.
          stages: With these it has only the layers of this device's stages, stacked by kind.
          with_keys: Whether a stochastic format may multiply by a plain array.
        """
        self._layout = layout
        self.axes, self._grad_dtype = layout.axes if layout else (), grad_dtype
        self.is_stochastic = (layout is not None and _bind(model, layout, grad_dtype)) or with_keys
        self._kinds = _stage(model, layout, stages) if layout and stages else {}
        # Stacked first, so that what follows is compiled once for each run of layers.
        stack_runs(model)
        _mark_scanned(model)
        self._graphdef, self._paths = nnx.graphdef(model), StackedPaths(model)
        self._stored, frozen, self.variables = nnx.state(model, trainable, nnx.Param, ...)
        self._frozen, self.has_frozen = _map(lambda _: None, frozen), bool(frozen)

        def working(leaf: _Stored | Array) -> Any:
            if not isinstance(leaf, _Stored):
                return leaf
            if once and leaf.is_scanned and leaf.sharding.per_step:
                return GatheredInScan(leaf, self._sum(leaf))
            return leaf.to_working(grad_dtype)

        def value(leaf: Any) -> Array:
            leaf = leaf.stored if isinstance(leaf, GatheredInScan) else leaf
            return leaf.value if isinstance(leaf, _Stored | Weight) else leaf

        self._trained = _map(working, self._stored)
        self.params = nnx.merge_state(self._trained, _map(working, frozen))
        self.values = _map(value, self._trained)
        self.keys = self._layer_keys() if with_keys else nnx.State({})

    def _layer_keys(self) -> nnx.State:
        keys = {}
        for path, param in nnx.to_flat_state(self.params):
            if isinstance(value := param.get_value(), Array) and value.ndim > 1:
                layers = [Draws.of_layer(_name(layer)).key for layer in self._paths(path)]
                keys[path] = np.stack(layers) if len(layers) > 1 else layers[0]
        return nnx.from_flat_state(keys)

    def kind_at(self, path: Path) -> int | None:
        """The kind of layer that has this leaf, if only its stage has it."""
        return next((kind for at, kind in self._kinds.items() if path[: len(at)] == at), None)

    def model(
        self,
        values: nnx.State,
        variables: nnx.State,
        params: nnx.State | None = None,
        rows: Rows | None = None,
    ) -> nnx.Module:
        """`rows` are those of the step's batch that it will get, if it is to be differentiated."""

        def put(leaf: Any, value: Array) -> Any:
            if isinstance(leaf, GatheredInScan):
                return dataclasses.replace(leaf, stored=put(leaf.stored, value))
            has_value = isinstance(leaf, _Stored | Weight)
            return dataclasses.replace(leaf, value=value) if has_value else value

        params = jax.tree.map(
            lambda x: (rows and x.at(rows)) if isinstance(x, Draws) else x,
            self.params if params is None else params,
            is_leaf=lambda x: isinstance(x, Draws),
        )
        trained, frozen = nnx.split_state(params, trainable, ...)
        return nnx.merge(self._graphdef, _map(put, trained, values), frozen, variables, copy=True)

    def call(
        self, fn: Callable, model: nnx.Module, batch: Any, rows: Rows | None, keys: nnx.State
    ) -> Any:
        """`fn(model, batch)`, to be differentiated. It may get a copy of `model`."""
        axes = self._layout.sequence_axes if self._layout else ()
        draws = {
            tree_path(path): Draws(key, sequence_axes=axes).at(rows)
            for path, key in jax.tree.leaves_with_path(keys)
            if rows
        }
        if self._layout and not draws:
            return fn(model, batch)
        return call_traced(fn, model, batch, draws, self._grad_dtype)

    def sums(self, earlier: nnx.State | None, *, in_scans: bool) -> nnx.State:
        """What rounds each gradient, shards it as its parameter is, and adds it over the devices.

        Args:
          earlier: The gradients of the micro-batches before the last.
        """

        def fold(leaf: _Stored | Array, working: Any, earlier: Array | None = None) -> Fold:
            if isinstance(working, GatheredInScan):
                return Fold(Sum(None, (), self._grad_dtype))
            finish, is_scanned = self._sum(leaf), isinstance(leaf, _Stored) and leaf.is_scanned
            crosses = finish.replicated_over or (finish.sharding and finish.sharding.per_step)
            return Fold(
                finish, earlier, "in scan" if in_scans and is_scanned and crosses else "outside"
            )

        return _map(fold, self._stored, self._trained, *([] if earlier is None else [earlier]))

    def _sum(self, leaf: _Stored | Array) -> Sum:
        sharding, route = (leaf.sharding, leaf.route) if isinstance(leaf, _Stored) else (None, None)
        return Sum(sharding, self._replicated_over(leaf), self._grad_dtype, route)

    def squares(self, finished: nnx.State) -> Array:
        """Of each parameter's gradient, summed in FP32, in the order of the stored model's.

        A frozen one has a zero.
        """
        sums, paths = [], []
        pairs = zip(nnx.to_flat_state(self._stored), nnx.to_flat_state(finished), strict=True)
        for (path, stored), (_, gradient) in pairs:
            paths += (layers := self._paths(path))
            wide = (x.astype(wide_dtype(x.dtype)) for x in jax.tree.leaves(gradient))
            total = sum(jnp.square(x).sum(range(len(layers) > 1, x.ndim)) for x in wide)
            sums.append(jnp.ravel(total) / lax.axis_size(self._replicated_over(stored.get_value())))
        if frozen := [x for path, _ in nnx.to_flat_state(self._frozen) for x in self._paths(path)]:
            paths += frozen
            sums.append(jnp.zeros(len(frozen), sums[0].dtype))
        real = (at for at, path in enumerate(paths) if NO_LAYER not in path)
        order = np.array(sorted(real, key=paths.__getitem__), np.int32)
        return lax.psum(jnp.concatenate(sums), self.axes)[order]

    def _replicated_over(self, leaf: _Stored | Array) -> Axes:
        if not isinstance(leaf, _Stored):
            return self.axes
        sharded = leaf.sharding.axes + leaf.sharding.expert_axes
        if leaf.route and leaf.route.dim is not None:
            sharded += leaf.route.axes
        return tuple(axis for axis in self.axes if axis not in sharded)

    def per_layer(self, values: nnx.State, variables: nnx.State) -> tuple[Tree, Tree]:
        """Trees like `values` and `variables`, in the layout of the stored model."""
        model = nnx.merge(self._graphdef, values, self._frozen, variables, copy=True)
        unstack_runs(model)
        return nnx.to_pure_dict(nnx.state(model, trainable)), split_model(model)[1]


def _map(fn: Callable[..., Any], *trees: nnx.State) -> nnx.State:
    return jax.tree.map(fn, *trees, is_leaf=lambda x: isinstance(x, _Stored | Weight | Deferred))


def _mark_scanned(model: nnx.Module) -> None:
    """Not the small weights: XLA's scheduler spends as many matmuls on hiding any collective."""
    for run in (node for _, node in nnx.iter_modules(model) if isinstance(node, Run)):
        params = (node for _, node in nnx.iter_graph(run) if isinstance(node, nnx.Param))
        kernels = [
            (x, v) for x in params if isinstance(v := x.get_value(), _Stored) and v.is_weight
        ]
        for param, stored in kernels:
            if stored.value.size >= _SMALLEST_IN_SCAN * max(x.value.size for _, x in kernels):
                param.set_value(dataclasses.replace(stored, is_scanned=True))


def _stage(model: nnx.Module, layout: Layout, stages: Stages) -> dict[Path, int]:
    """Stack the pipeline's layers by kind, and give each stack a route. Returns where they are."""
    axes = layout.stage_axes

    def routed(leaf: _Stored | Array) -> _Stored:
        if not isinstance(leaf, _Stored):
            whole = ParamSharding(leaf.shape, -1, leaf.shape[-1])
            return _Stored(leaf, whole, route=Route(axes, None))
        at = dataclasses.replace(leaf.sharding, per_step=leaf.sharding.per_step[: -len(axes)])
        return dataclasses.replace(leaf, sharding=at, route=Route(axes, at.dim))

    staged = stage_layers(model, layout.stack_path, stages)
    kinds = [kind for kind in range(len(staged.body)) if kind not in staged.tied]
    for kind in kinds:
        for _, node in nnx.iter_graph(staged.body[kind]):
            if isinstance(node, nnx.Param):
                node.set_value(_map(routed, node.get_value()))
    return {tuple(map(str, (*layout.stack_path, 0, "body", kind))): kind for kind in kinds}


def _bind(model: nnx.Module, layout: Layout, grad_dtype: DTypeLike) -> bool:
    """Give each parameter its sharding, and each layer that asks for them its groups.

    Returns whether any weight was also given a random key.
    """
    layers, is_stochastic = {path: layer for path, layer, _ in weights(model)}, False
    for names, node in list(nnx.iter_graph(model)):
        if at := layout.parameters.get(path := tuple(map(str, names))):
            stored = _stored(layers.get(path), node.get_value(), at, grad_dtype)
            if stored.backend and stored.backend.stochastic:
                stored = dataclasses.replace(stored, draws=_draws(path, at, layout))
                is_stochastic = True
            node.set_value(stored)
        if isinstance(getattr(type(node), "tp_group", None), TensorGroup):
            node.tp_group = TensorGroup(layout.tensor_axes)
        if isinstance(getattr(type(node), "cp_group", None), ContextGroup):
            node.cp_group = ContextGroup(layout.context_axes)
    return is_stochastic


def _draws(path: Path, at: ParamSharding, layout: Layout) -> Draws:
    """A tensor-parallel layer has whole sequences, and a column-parallel one some columns."""
    sequence_axes = tuple(axis for axis in layout.sequence_axes if axis not in at.tensor_axes)
    columns = TensorGroup(at.tensor_axes if at.dim == -2 else ())
    return Draws.of_layer(
        _name(path), sequence_axes=sequence_axes, columns=columns, widths=at.tensor_widths
    )


def _name(path: tuple) -> str:
    return "/".join(map(str, path))


def _stored(
    layer: WeightLayer | None, value: Array, at: ParamSharding, grad_dtype: DTypeLike
) -> _Stored:
    if layer is None or isinstance(layer, nn.Embed):
        return _Stored(value, at, is_weight=layer is not None)
    dtype = jnp.dtype(value.dtype if layer.dtype is None else layer.dtype)
    if is_narrow(dtype) and is_narrow(grad_dtype):
        value = value.astype(dtype)
    backend = backend_for(layer.matmul, dtype)
    ahead = backend if is_quantized_ahead(layer, backend) else None
    return _Stored(value, at, True, ahead, isinstance(layer, nn.GroupedLinear))


def is_quantized_ahead(layer: nn.Linear | nn.GroupedLinear, backend: Backend) -> bool:
    if layer.matmul == "native":
        return False
    return isinstance(layer, nn.Linear) or backend.one_weight_layout or bool(backend.slab_kernels())
