"""Running our own code on each device of a user's mesh, however its operands are sharded there.

Under Explicit axes their types say how. Under Auto axes nothing is known until XLA has propagated
the shardings, so it calls back then.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import jaxprec
from jaxprec.parallel.explicit import Dims, dims_of, to_spec
from jaxprec.parallel.mesh import split_axes

Labels = tuple[str, ...]
"""A name for each dimension of an array."""


class Local(NamedTuple):
    """A function of one device's shards, and the shardings of its operands and of its results."""

    fn: Callable[..., list[Array]]
    operands: list[Dims]
    results: list[Dims]


def is_one_device() -> bool:
    """As far as a trace can tell. An Explicit mesh of one still has its types to satisfy."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.empty or (mesh.size == 1 and not mesh.explicit_axes)


def per_device(
    choose: Callable[[list[Dims], list[Dims]], Local],
    operands: Sequence[tuple[Array, Labels]],
    results: Sequence[tuple[Dims, Labels]],
    identity: str,
) -> list[Array]:
    """Runs what `choose` gives for the shardings that the operands have and the results need.

    Args:
      operands: Under Auto axes, a sharding propagates between dimensions with the same label.
      results: Each one's Explicit axes, and its labels.
      identity: Differs whenever what `choose` gives would.
    """
    mesh, arrays = jax.sharding.get_abstract_mesh(), [x for x, _ in operands]
    if mesh.explicit_axes:
        wanted = [dims for dims, _ in results]
        local = choose(_splitting(mesh, list(map(dims_of, arrays))), _splitting(mesh, wanted))
        in_specs, out_specs = (list(map(to_spec, dims)) for dims in local[1:])
        # Transformer Engine's primitives cannot carry the types that `check_vma` adds.
        on_devices = jax.shard_map(
            local.fn, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
        )
        shards = on_devices(*(_resharded(*pair) for pair in zip(arrays, local[1], strict=True)))
        return [_resharded(*pair) for pair in zip(shards, wanted, strict=True)]

    unsharded: list[Any] = [[[()] * len(x) for _, x in side] for side in (operands, results)]
    whole = choose(*unsharded).fn
    if is_one_device():
        return whole(*arrays)

    def partition(_: Any, shapes: Any, result_shapes: Any) -> tuple:
        devices = list(shapes[0].sharding.devices_indices_map((1,)))
        grid = np.reshape(devices, mesh.axis_sizes)
        concrete = Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)
        local = choose(*([_read(concrete, x) for x in xs] for xs in (shapes[1:], result_shapes)))
        manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))

        def on_device(_: Array, *shards: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(manual):
                return local.fn(*shards)

        ins, outs = ([NamedSharding(concrete, to_spec(x)) for x in side] for side in local[1:])
        return concrete, on_device, outs, (NamedSharding(concrete, to_spec([()])), *ins)

    call: Any = custom_partitioning(lambda _, *arrays: jax.jit(whole)(*arrays))
    ins, outs = ([ArrayMapping(*labels) for _, labels in side] for side in (operands, results))
    call.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=SdyShardingRule((ArrayMapping("identity"), *ins), tuple(outs)),
    )
    # The lowered program does not hold the local code, so JAX's persistent cache could otherwise
    # take one format's step for another's.
    digest = zlib.crc32(f"{jaxprec.__version__} {identity}".encode())
    run = jax.custom_batching.custom_vmap(lambda *xs: call(jnp.full(1, np.uint32(digest)), *xs))

    @run.def_vmap
    def left_to_xla(_: int, is_batched: list[bool], *xs: Array) -> tuple[list[Array], list[bool]]:
        dims = tuple(0 if own else None for own in is_batched)
        return jax.vmap(whole, dims)(*xs), [True] * len(results)

    return run(*arrays)


def _splitting(mesh: AbstractMesh, shardings: list[Dims]) -> list[Dims]:
    return [[split_axes(mesh, axes) for axes in dims] for dims in shardings]


def _resharded(x: Array, dims: Dims) -> Array:
    """Over the Explicit axes. XLA sees to the others."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    spec = to_spec([tuple(axis for axis in axes if axis in explicit) for axes in dims])
    return jax.sharding.reshard(x, spec)


def _read(mesh: Mesh, array: jax.ShapeDtypeStruct) -> Dims:
    """The axes that wholly split each dimension.

    XLA may split one over part of an axis, which no spec can say. It reshards to whatever we
    return, so leaving that axis out costs only time.
    """
    if array.sharding is None or not array.ndim:
        return [()] * array.ndim
    tiles: Any = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    starts = np.array([[part.start or 0 for part in tiles[x]] for x in mesh.devices.flat])
    starts = starts.reshape(*mesh.devices.shape, array.ndim)
    found: list[list[tuple[int, str]]] = [[] for _ in range(array.ndim)]
    for index, axis in enumerate(mesh.axis_names):
        steps = np.unique(np.diff(starts, axis=index).reshape(-1, array.ndim), axis=0)
        if len(steps) == 1 and np.count_nonzero(steps) == 1:
            found[np.flatnonzero(steps)[0]].append((-steps.sum(), axis))
    return [tuple(axis for _, axis in sorted(axes)) for axes in found]
