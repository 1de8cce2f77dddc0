"""Rows to the devices that own their experts, and back. For use inside `shard_map`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.parallel.collectives import Axes, all_gather


class _Slices(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`: a slice for each peer and each of its experts."""

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array
    recv_sizes: Array


class Exchange(NamedTuple):
    """Where one device's rows go, and what it gets.

    Attributes:
      group_sizes: How many rows arrive for each of this device's experts, which is how they lie.
      overflow: How many more should have, but found no room.
    """

    group_sizes: Int[Array, " own_experts"]
    overflow: Int[Array, ""]
    out: _Slices
    back: _Slices


def plan_exchange(load: Int[Array, " experts"], axes: Axes, room: int) -> Exchange:
    """For rows sorted by expert, `load` of each. A device has `room` for the rows that it gets."""
    devices, me = lax.axis_size(axes), lax.axis_index(axes)
    # All of these are [sender, owner, the owner's expert].
    wanted = all_gather(load[None], axes, 0).reshape(devices, devices, -1)
    leave_from = _offsets(wanted)
    land_at = _offsets(wanted.transpose(1, 2, 0)).transpose(2, 0, 1)
    sizes = jnp.clip(room - land_at, 0, wanted)
    land_at = jnp.minimum(land_at, room)
    out = leave_from[me], sizes[me], land_at[me], sizes[:, me]
    back = land_at[:, me], sizes[:, me], leave_from[:, me], sizes[me]
    routes = (_Slices(*map(jnp.ravel, route)) for route in (out, back))
    return Exchange(sizes[:, me].sum(0), (wanted - sizes)[:, me].sum(), *routes)


def _offsets(sizes: Array) -> Array:
    flat = sizes.reshape(len(sizes), -1)
    return (jnp.cumsum(flat, axis=1) - flat).reshape(sizes.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def send_rows(
    rows: Float[Array, "count width"],
    route: _Slices,
    back: _Slices,
    axes: Axes,
    count: int,
    room: int,
) -> Float[Array, "room width"]:
    """What arrives by `route`, and zeros in the rest of `room`. The gradient goes by `back`."""

    def ragged(rows: Array, route: _Slices) -> Array:
        empty = jnp.zeros((room, rows.shape[1]), rows.dtype)
        return lax.ragged_all_to_all(rows, empty, *route, axis_name=axes)

    on_cpu = functools.partial(_gather_and_pick, axes=axes, room=room)
    return lax.platform_dependent(rows, route, cpu=on_cpu, default=ragged)


send_rows.defvjp(
    lambda rows, route, back, *static: (send_rows(rows, route, back, *static), (back, route)),
    lambda axes, count, room, routes, d: (send_rows(d, *routes, axes, room, count), None, None),
)


def _gather_and_pick(rows: Array, route: _Slices, *, axes: Axes, room: int) -> Array:
    """`ragged_all_to_all` from the same arguments, for XLA:CPU, which has none."""
    offsets = route.input_offsets, route.output_offsets
    origins, places = (lax.all_to_all(x, axes, 0, 0, tiled=True) for x in offsets)
    senders = jnp.arange(len(places), dtype=places.dtype) * lax.axis_size(axes) // len(places)
    depth = jnp.arange(room, dtype=places.dtype)[:, None] - places[None]
    inside = (depth >= 0) & (depth < route.recv_sizes[None])
    source = jnp.where(inside, (senders * len(rows) + origins)[None] + depth, 0).sum(1)
    return jnp.where(inside.any(1, keepdims=True), all_gather(rows, axes, 0)[source], 0)
