"""Rows to the devices that own their experts, and back. For use inside `shard_map`.

XLA's ragged all-to-all works inside one NVLink domain. Between domains it would all-gather the
rows. So there a row goes to the device of its own domain that has its owner's position, and then
crosses in an ordinary all-to-all of equal blocks, one for each domain.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.parallel.collectives import Axes, Groups, all_gather, all_to_all


class _Slices(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`: for each peer, a slice for each expert."""

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array
    recv_sizes: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Crossing:
    """Where each domain's rows for each of this device's experts lie: in a block, and at rest."""

    in_blocks: Int[Array, "domains own_experts"]
    at_rest: Int[Array, "domains own_experts"]
    sizes: Int[Array, "domains own_experts"]
    block: int = dataclasses.field(metadata={"static": True})
    way: Literal["out", "back"] = dataclasses.field(metadata={"static": True})


class _Route(NamedTuple):
    slices: _Slices
    crossing: _Crossing | None


class Exchange(NamedTuple):
    """Where one device's rows go in a round, and what it gets.

    Attributes:
      group_sizes: How many rows arrive for each of this device's experts, which is how they lie.
    """

    group_sizes: Int[Array, " own_experts"]
    out: _Route
    back: _Route


def gather_loads(
    load: Int[Array, " experts"], axes: Axes
) -> Int[Array, "sender owner own_experts"]:
    devices = lax.axis_size(axes)
    return all_gather(load[None], axes, 0).reshape(devices, devices, -1)


class Schedule(NamedTuple):
    """Which rows travel in which round. Each sender's rows are sorted by expert.

    An owner has a queue for each domain, by expert and then by sender. A round takes the next block
    from each, so the domains have equal shares of `capacity`.

    Attributes:
      domains: The NVLink domains that the devices of `axes` fill, equally and in order.
    """

    loads: Int[Array, "sender owner own_experts"]
    axes: Axes
    capacity: int
    domains: int = 1

    def count_rounds(self) -> Int[Array, ""]:
        """The same on every device of `axes`."""
        longest = self._by_queue(self.loads).sum((1, 3), jnp.int32).max()
        return jnp.maximum(-(-longest // self._block), 1)

    def count_overflow(self) -> Int[Array, ""]:
        """This device's experts' rows that the first round does not hold."""
        queues = self._by_queue(self.loads)[:, :, lax.axis_index(self.axes)].sum((1, 2), jnp.int32)
        return jnp.maximum(queues - self._block, 0).sum(dtype=jnp.int32)

    def round(self, index: Int[Array, ""], multiple: int = 1) -> Exchange:
        """Past the last round, nothing travels. Each expert's rows start at a `multiple`."""
        me, start = lax.axis_index(self.axes), self._queued_at() - index * self._block
        sent = jnp.clip(-start, 0, self.loads)
        sizes = jnp.clip(self._block - start, 0, self.loads) - sent
        leave_from, groups = _offsets(self.loads) + sent, sizes.sum(0, sizes.dtype)
        land_at = _offsets(groups + -groups % multiple)[None] + jnp.cumsum(sizes, 0) - sizes
        queues, devices = self._queues, len(sizes)
        peers, there, back = devices // queues, None, None
        if queues > 1:
            in_block = jnp.clip(start, 0, self._block)
            starts = jnp.arange(devices, dtype=sizes.dtype) // peers * self._block
            arrival = (in_block + starts[:, None, None], land_at, sizes)
            in_blocks, at_rest, counts = (self._by_queue(x)[:, :, me] for x in arrival)
            layout = in_blocks[:, 0], at_rest[:, 0], counts.sum(1, sizes.dtype), self._block
            there, back = _Crossing(*layout, "out"), _Crossing(*layout, "back")
            land_at = in_block + starts[None, :, None]

        def own(x: Array) -> Array:
            """This device's slices, by the peer that takes them."""
            return x[me].reshape(queues, peers, -1).swapaxes(0, 1).ravel()

        def taken(x: Array) -> Array:
            """The slices that it takes from each peer."""
            return x.reshape(queues, peers, queues, peers, -1)[me // peers][
                :, :, me % peers
            ].ravel()

        return Exchange(
            groups[me],
            _Route(_Slices(own(leave_from), own(sizes), own(land_at), taken(sizes)), there),
            _Route(_Slices(taken(land_at), taken(sizes), taken(leave_from), own(sizes)), back),
        )

    def round_of(self, rows: Int[Array, "*n"], experts: Int[Array, "*n"]) -> Int[Array, "*n"]:
        """For these of this device's rows, which go to those experts."""
        shift = (self._queued_at() - _offsets(self.loads))[lax.axis_index(self.axes)].ravel()
        return (rows + shift.at[experts].get(mode="clip")) // self._block

    @property
    def _queues(self) -> int:
        return self.domains if self.domains <= self.capacity else 1

    @property
    def _block(self) -> int:
        return self.capacity // self._queues

    def _by_queue(self, x: Array) -> Int[Array, "domain sender owner own_experts"]:
        return x.reshape(self._queues, -1, *x.shape[1:])

    def _queued_at(self) -> Int[Array, "sender owner own_experts"]:
        queues = self._by_queue(self.loads).transpose(0, 2, 3, 1)
        places = _offsets(lax.collapse(queues, 0, 2)).reshape(queues.shape)
        return places.transpose(0, 3, 1, 2).reshape(self.loads.shape)


def _offsets(sizes: Array) -> Array:
    flat = sizes.reshape(len(sizes), -1)
    return (jnp.cumsum(flat, axis=1) - flat).reshape(sizes.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def send_rows(
    rows: Float[Array, "count width"],
    route: _Route,
    back: _Route,
    axes: Axes,
    count: int,
    capacity: int,
) -> Float[Array, "capacity width"]:
    """What arrives by `route`, and zeros elsewhere. The gradient goes by `back`."""
    slices, far = route
    if far is None:
        return _send_slices(rows, slices, axes, None, capacity)
    grid = np.arange(lax.axis_size(axes)).reshape(len(far.sizes), -1)
    inside, across, in_blocks = grid.tolist(), grid.T.tolist(), len(grid) * far.block
    if far.way == "out":
        blocks = all_to_all(_send_slices(rows, slices, axes, inside, in_blocks), axes, 0, 0, across)
        return _moved(blocks, far.in_blocks, far.at_rest, far.sizes, capacity)
    blocks = _moved(rows, far.at_rest, far.in_blocks, far.sizes, in_blocks)
    return _send_slices(all_to_all(blocks, axes, 0, 0, across), slices, axes, inside, capacity)


send_rows.defvjp(
    lambda rows, route, back, *static: (send_rows(rows, route, back, *static), (back, route)),
    lambda axes, count, capacity, routes, d: (
        send_rows(d, *routes, axes, capacity, count),
        None,
        None,
    ),
)


def _send_slices(rows: Array, slices: _Slices, axes: Axes, groups: Groups, capacity: int) -> Array:
    def ragged(rows: Array, slices: _Slices) -> Array:
        empty = jnp.zeros((capacity, rows.shape[1]), rows.dtype)
        return lax.ragged_all_to_all(rows, empty, *slices, axis_name=axes, axis_index_groups=groups)

    def gather_and_pick(rows: Array, slices: _Slices) -> Array:
        """The same for XLA:CPU, which has no ragged all-to-all."""
        offsets = slices.input_offsets, slices.output_offsets
        origins, places = (all_to_all(x, axes, 0, 0, groups) for x in offsets)
        everyones = lax.all_gather(rows, axes, axis_index_groups=groups)
        senders = jnp.arange(len(places), dtype=places.dtype) * len(everyones) // len(places)
        origins += senders * len(rows)
        return _moved(lax.collapse(everyones, 0, 2), origins, places, slices.recv_sizes, capacity)

    return lax.platform_dependent(rows, slices, cpu=gather_and_pick, default=ragged)


def _moved(rows: Array, origins: Array, places: Array, sizes: Array, capacity: int) -> Array:
    """Each slice of `rows` at its new place, with zeros between."""
    depth = jnp.arange(capacity, dtype=places.dtype)[:, None] - places.reshape(1, -1)
    inside = (depth >= 0) & (depth < sizes.reshape(1, -1))
    source = jnp.where(inside, origins.reshape(1, -1) + depth, 0).sum(1)
    return jnp.where(inside.any(1, keepdims=True), rows[source], 0)
