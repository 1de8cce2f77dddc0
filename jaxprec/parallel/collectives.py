"""Collectives for use inside `shard_map`, which keep the dtype on the wire as it is given.

Left to the partitioner, a BF16 gradient is summed in BF16, with a rounding at every hop. Here
the addends cross by all-to-all and are added where they arrive, in FP32.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.parallel.mesh import joins_far_replicas
from jaxprec.programs.xla_cpu import is_for_cpu

Axes = tuple[str, ...]
Groups = list[list[int]] | None
"""The positions along some axes that communicate among themselves. None is all of them."""


def _has_own_stream(axes: Axes) -> bool:
    """XLA queues all collectives on one stream, where one over the network would hold up a layer's.

    Gathers, all-to-alls and permutes can be given another. On a sum, XLA's compiler aborts.
    """
    return jax.__version_info__ >= (0, 12) and joins_far_replicas(axes)


def _send(
    collective: Callable[[Array], Array], x: Array, axes: Axes, *, apart: bool = False
) -> Array:
    if apart or _has_own_stream(axes):
        collective = set_xla_metadata(_xla_stream_annotation="1")(collective)
    if not is_narrow(x.dtype):
        return collective(x)
    # XLA widens a collective on narrow floats where it sees fit, but never one on integers.
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(collective(bits), x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def all_gather(shard: Array, axes: Axes, dim: int) -> Array:
    """Join the shards of the devices on `axes` along `dim`."""
    return _send(lambda x: lax.all_gather(x, axes, axis=dim % shard.ndim, tiled=True), shard, axes)


def all_to_all(x: Array, axes: Axes, split: int, join: int, groups: Groups = None) -> Array:
    """Send each device a shard of dimension `split`, and join what arrives along `join`."""
    dims = split % x.ndim, join % x.ndim
    return _send(
        lambda x: lax.all_to_all(x, axes, *dims, axis_index_groups=groups, tiled=True), x, axes
    )


def shift(x: Array, axes: Axes, by: int) -> Array:
    """Send to the device `by` places on, in a ring. Every device of the mesh must call it."""
    size = lax.axis_size(axes)
    pairs = [(source, (source + by) % size) for source in range(size)]
    # It waits for its peer, and on a shared stream every later collective would too.
    apart = jax.__version_info__ >= (0, 12) and not is_for_cpu()
    return _send(lambda x: lax.ppermute(x, axes, pairs), x, axes, apart=apart)


def reduce_scatter(x: Array, axes: Axes, dim: int) -> Array:
    """This device's shard along `dim` of the sum over `axes`, in FP32."""
    if not (is_narrow(x.dtype) or _has_own_stream(axes)):
        return lax.psum_scatter(x, axes, scatter_dimension=dim % x.ndim, tiled=True)
    dim, size = dim % x.ndim, lax.axis_size(axes)
    shards = x.reshape(*x.shape[:dim], size, x.shape[dim] // size, *x.shape[dim + 1 :])
    received = all_to_all(jnp.moveaxis(shards, dim, 0), axes, 0, 0)
    return received.astype(wide_dtype(x.dtype)).sum(0)


# A second derivative passes through a matmul's gather, and would stop at the cast to integers.
all_gather.defvjp(
    lambda shard, axes, dim: (all_gather(shard, axes, dim), None),
    lambda axes, dim, _, whole: (reduce_scatter(whole, axes, dim).astype(whole.dtype),),
)


def all_reduce(x: Array, axes: Axes) -> Array:
    """The sum over `axes`, added in FP32 and rounded once to `x`'s dtype."""
    if not axes:
        return x
    if not (is_narrow(x.dtype) or _has_own_stream(axes)):
        return lax.psum(x, axes)
    flat = jnp.pad(x.ravel(), (0, -x.size % lax.axis_size(axes)))
    shard = reduce_scatter(flat, axes, 0).astype(x.dtype)
    return all_gather(shard, axes, 0)[: x.size].reshape(x.shape)


def vary_together(*arrays: Array) -> list[Array]:
    """Mark each array as varying over every `shard_map` axis that any of them varies over.

    A custom VJP must return cotangents of its inputs' types. Doing this first leaves the sum
    across devices to JAX, in the dtype that the arrays have now.
    """
    varying = [jax.typeof(x).mat.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if own == union else lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]
