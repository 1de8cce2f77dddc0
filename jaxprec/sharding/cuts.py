"""How each parameter of a model is cut across a mesh."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxprec import nn
from jaxprec.errors import InputError
from jaxprec.formats import FORMATS
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.mesh import WEIGHT_AXES, count_devices, nearest_divisor, split_axes
from jaxprec.parallel.tensor import TensorSplit

Path = tuple[str, ...]
WeightLayer = nn.Linear | nn.GroupedLinear | nn.Embed

_DIMS = (-2, -1)
"""Rows first: shards of columns must be transposed before and after they travel."""
_SMALLEST_OTHER = 2**20
"""Other parameters with fewer elements are replicated, which saves two collectives."""
_PADDING_FOR_BLOCKS = 1.25
"""The most that a quantized kernel may grow for its shards to be whole blocks."""


def weights(model: nnx.Module) -> Iterator[tuple[Path, WeightLayer, nnx.Variable]]:
    """Each kernel and embedding table, with its layer. One that two layers own is left out."""
    shared = {path for paths in nnx.find_duplicates(model, only=nnx.Param) for path in paths}
    owners = {id(node) for path, node in nnx.iter_graph(model) if path in shared}
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, WeightLayer):
            name = "embedding" if isinstance(layer, nn.Embed) else "kernel"
            variable = getattr(layer, name)
            if (
                isinstance(variable, nnx.Param)
                and variable.ndim == (3 if isinstance(layer, nn.GroupedLinear) else 2)
                and id(variable) not in owners
            ):
                yield (*map(str, path), name), layer, variable


@dataclasses.dataclass(frozen=True)
class Cut:
    """One dimension of a parameter is cut over `each_use`, `regrouped` and `once`, in that order.

    Attributes:
      shape: The parameter's own.
      dim: The one that is cut, counted from the end so that layers can be stacked.
      padded: Its stored size. What lies past its own size is zero.
      each_use: The axes that it is gathered over for each matmul.
      regrouped: The axes that take up `split` instead, once a step.
      once: The axes that it is gathered over once a step.
      owners: The axes that share out a layer's experts, which are never gathered.
    """

    shape: tuple[int, ...]
    dim: int
    padded: int
    each_use: Axes = ()
    regrouped: Axes = ()
    once: Axes = ()
    owners: Axes = ()
    split: TensorSplit | None = None

    @property
    def axes(self) -> Axes:
        return self.each_use + self.regrouped + self.once

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.dim] = self.padded
        return tuple(shape)

    @property
    def spec(self) -> P:
        dims: list[Any] = [self.owners] + [()] * (len(self.shape) - 1)
        dims[self.dim] += self.axes
        return P(*(axes or None for axes in dims)) if any(dims) else P()

    def pad(self, x: Array) -> Array:
        widths = [(0, 0)] * x.ndim
        widths[self.dim] = (0, self.padded - self.shape[self.dim])
        return x if self.shape == self.stored_shape else jnp.pad(x, widths)

    def zero_padding(self, x: Array) -> Array:
        """As `pad(trim(x))`, with no element leaving its shard."""
        if self.shape == self.stored_shape:
            return x
        index = lax.broadcasted_iota(jnp.int32, x.shape, self.dim % x.ndim)
        return jnp.where(index < self.shape[self.dim], x, 0)

    def trim(self, x: Array) -> Array:
        if self.shape == self.stored_shape:
            return x
        return lax.slice_in_dim(x, 0, self.shape[self.dim], axis=self.dim)


def cut_parameters(
    model: nnx.Module, mesh: Mesh, *, tensor_parallel: bool, over_data: bool
) -> dict[Path, Cut]:
    """For every weight, and for other large parameters. The rest are replicated."""
    once = split_axes(mesh, ["data"] if over_data else [])
    cuts = {
        path: _cut_weight(layer, variable.shape, mesh, tensor_parallel, once)
        for path, layer, variable in weights(model)
    }
    for names, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        path, shape = tuple(map(str, names)), getattr(variable.get_value(), "shape", ())
        if path not in cuts and len(shape) > 1 and math.prod(shape) >= _SMALLEST_OTHER:
            cuts[path] = _cut(shape, mesh, _DIMS, once=split_axes(mesh, WEIGHT_AXES) + once)
    _check_tensor_size({cut.split for cut in cuts.values() if cut.split}, mesh.shape["tensor"])
    return cuts


def _cut_weight(
    layer: WeightLayer, shape: tuple[int, ...], mesh: Mesh, tensor_parallel: bool, once: Axes
) -> Cut:
    group, tensor = split_axes(mesh, WEIGHT_AXES), split_axes(mesh, ["tensor"])
    if isinstance(layer, nn.GroupedLinear):
        owners = _owners(shape[0], mesh) if layer._is_routed else ()
        rest = tuple(axis for axis in group if axis not in owners)
        whole_experts = shape[0] % count_devices(mesh, group + once) == 0 and not (owners and rest)
        dims = (-3,) if whole_experts else _DIMS
        return _cut(shape, mesh, dims, each_use=rest, once=once, owners=owners)
    if isinstance(layer, nn.Embed):
        return _cut(shape, mesh, _DIMS, each_use=group, once=once)
    if layer._is_gathered_once:
        return _cut(shape, mesh, _DIMS, once=group + once)
    block = FORMATS[layer.matmul].shard_multiple if layer.matmul in FORMATS else 1
    options: dict[str, Any] = {"once": once, "block": block}
    if tensor_parallel and (split := layer._tensor_split):
        group = tuple(axis for axis in group if axis not in tensor)
        return _cut(
            shape, mesh, (-3 - split.dim,), each_use=group, regrouped=tensor, split=split, **options
        )
    return _cut(shape, mesh, _DIMS, each_use=group, **options)


def _cut(
    shape: tuple[int, ...], mesh: Mesh, dims: tuple[int, ...], block: int = 1, **axes: Any
) -> Cut:
    """Along whichever of `dims` needs the least padding."""
    draft = Cut(shape, dims[0], shape[dims[0]], **axes)
    even = count_devices(mesh, draft.axes)
    # Shards of whole blocks can be quantized where they lie, and travel as bytes.
    in_blocks = math.lcm(even, block * count_devices(mesh, draft.each_use))

    def best(unit: int) -> tuple[float, int, int]:
        sizes = [(dim, -(-shape[dim] // unit) * unit) for dim in dims]
        return min(((n / max(shape[dim], 1), dim, n) for dim, n in sizes), key=lambda x: x[0])

    growth, dim, padded = best(in_blocks)
    if growth > _PADDING_FOR_BLOCKS or not draft.each_use:
        _, dim, padded = best(even)
    return dataclasses.replace(draft, dim=dim, padded=padded)


def _owners(experts: int, mesh: Mesh) -> Axes:
    if experts % (size := mesh.shape["expert"]):
        raise InputError(
            f"mesh.expert is {size}, which does not divide the {experts} experts. The nearest "
            f"that does is {nearest_divisor(experts, size)}."
        )
    both = split_axes(mesh, ["expert", "tensor"])
    return both if experts % count_devices(mesh, both) == 0 else split_axes(mesh, ["expert"])


def _check_tensor_size(splits: set[TensorSplit], size: int) -> None:
    units = sorted({unit for split in splits for unit in split.units})
    if uneven := [f"the {count} {name}" for name, count in units if count % size]:
        nearest = nearest_divisor(math.gcd(*(count for _, count in units)), size)
        raise InputError(
            f"mesh.tensor is {size}, which does not divide {' or '.join(uneven)}. The nearest "
            f"that works is {nearest}."
        )
