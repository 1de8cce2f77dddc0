"""Each token's weighted sum of its experts' outputs, wherever those experts are."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxprec.ops import nccl_exchange
from jaxprec.ops.dispatch import combine, dispatch, sort_by_expert
from jaxprec.ops.kernels import current_kernels
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.ops.routing import Routing
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.exchange import plan_exchange, send_rows
from jaxprec.parallel.mesh import count_devices

Experts = Callable[[Array, Array], Array]
"""Called with rows, sorted by expert, and each expert's number of them."""


def through_experts(
    x: Float[Array, "B T width"],
    routing: Routing,
    experts: Experts,
    owners: Axes = (),
    capacity: float | None = None,
) -> tuple[Float[Array, "B T width"], Int[Array, ""]]:
    """The FP32 sums, and how many rows found no room at this device's experts.

    If any row finds no room, some sums are NaN, so that the step cannot count.

    Args:
      owners: The mesh axes that share out the experts.
      capacity: A device's room, over its even share of the rows. None is the worst case.
    """
    if owners and current_kernels().exchange == "nccl":
        with jax.named_scope("exchange"):
            return nccl_exchange.through_experts(x, routing, experts, owners)
    order = sort_by_expert(routing.experts)
    rows = dispatch(x, order)
    if not owners:
        return combine(experts(rows, routing.load), routing.weights, order), jnp.int32(0)
    tokens, top_k = math.prod(x.shape[:2]), routing.experts.shape[-1]
    room = _room(tokens, top_k, len(routing.load), lax.axis_size(owners), capacity)
    with jax.named_scope("exchange"):
        plan = plan_exchange(routing.load, owners, room)
        arrived = send_rows(rows, plan.out, plan.back, owners, len(rows), room)
        done = experts(arrived, plan.group_sizes)
        returned = send_rows(done, plan.back, plan.out, owners, room, len(rows))
    # Keeping these, not the last product before them, saves sending them twice.
    returned = checkpoint_name(returned, PRODUCT_NAME)
    dropped = (plan.out.send_sizes != routing.load).any()
    return combine(returned, jnp.where(dropped, jnp.nan, routing.weights), order), plan.overflow


def connect(
    mesh: Mesh,
    owners: Axes,
    *,
    tokens: int,
    width: int,
    top_k: int,
    experts: int,
    capacity: float | None,
) -> None:
    """Set up the exchange for calls of that size, before any is traced."""
    if owners and current_kernels().exchange == "nccl":
        room = _room(tokens, top_k, experts, count_devices(mesh, owners), capacity)
        sizes = {"tokens": tokens, "width": width, "top_k": top_k, "experts": experts}
        nccl_exchange.connect(mesh, owners, **sizes, room=room)


def _room(tokens: int, top_k: int, experts: int, devices: int, capacity: float | None) -> int:
    worst = devices * tokens * min(top_k, experts // devices)
    return worst if capacity is None else min(worst, math.ceil(capacity * tokens * top_k))
