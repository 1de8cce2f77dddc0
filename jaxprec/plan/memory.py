"""The bytes that one device holds, counted from shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxprec import nn
from jaxprec.dtypes import is_narrow
from jaxprec.formats import FORMATS
from jaxprec.ops.linear import backend_for
from jaxprec.parallel.mesh import count_devices
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.parameters import weights
from jaxprec.sharding.trees import Tree, tree_path
from jaxprec.sharding.working_copy import is_quantized_ahead


def step_bytes(
    model: nnx.Module, layout: Layout, params: Tree, grad_dtype: DTypeLike
) -> dict[str, int]:
    """The gradients and the working copy."""
    own = {tree_path(path): _shard_size(x) for path, x in jax.tree.leaves_with_path(params)}
    own |= {
        path: own[path] * count_devices(layout.mesh, at.per_step)
        for path, at in layout.parameters.items()
    }
    return {
        "gradients": sum(own.values()) * jnp.dtype(grad_dtype).itemsize,
        "working_copy": int(
            sum(own[path] * _copy_bytes(layer) for path, layer, _ in weights(model))
        ),
    }


def _shard_size(x: Any) -> int:
    return math.prod(x.sharding.shard_shape(x.shape))


def device_bytes(tree: Any) -> int:
    return sum(_shard_size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _copy_bytes(layer: Any) -> float:
    """For each element: its quantized layouts with their scales, or else a BF16 copy."""
    if isinstance(layer, nn.Embed):
        return 0
    format = FORMATS.get(layer.matmul)
    if format and is_quantized_ahead(layer, backend_for(layer.matmul, layer.dtype)):
        return format.weight_bytes
    return 2 if is_narrow(layer.dtype) else 0
