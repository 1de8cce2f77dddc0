"""Each token's weighted sum of its experts' outputs, wherever those experts are."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Float, UInt32

from jaxprec.matmul.dither import rows_being
from jaxprec.matmul.slabs import Slabs
from jaxprec.ops import nccl_exchange
from jaxprec.ops.dispatch import (
    Order,
    add_up,
    combine,
    dispatch,
    in_slabs,
    sort_by_expert,
    spread,
    weights_of_rows,
)
from jaxprec.ops.experts import Experts, SlabExperts, slab_multiple, weighted
from jaxprec.ops.kernels import current_kernels
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.ops.recompute import keep_choice
from jaxprec.ops.rounds import sum_over_rounds
from jaxprec.ops.routing import Routing
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.exchange import Schedule, gather_loads, send_rows
from jaxprec.parallel.mesh import count_devices, count_domains
from jaxprec.programs.kernel_calls import ExchangeCall, note_call


def through_experts(
    x: Float[Array, "B T width"],
    routing: Routing,
    experts: Experts,
    owners: Axes = (),
    capacity: float | None = None,
    slab_experts: SlabExperts | None = None,
    indices: UInt32[Array, " tokens"] | None = None,
) -> tuple[Float[Array, "B T width"], Routing]:
    """The FP32 sums, and `routing` with its overflow and its rounds. No row is dropped.

    Args:
      owners: The mesh axes that the experts are sharded over.
      capacity: The rows that a device takes in a round, as a multiple of an even load. None is
        the worst case, which one round always holds.
      slab_experts: The same experts, if they are faster with their rows in slabs.
      indices: The tokens' in the whole batch, for stochastic rounding.
    """
    order = sort_by_expert(routing.experts)
    tokens, top_k = math.prod(x.shape[:2]), routing.experts.shape[-1]
    if not owners and slab_experts:
        slabs = Slabs.holding(routing.load, tokens * top_k, tokens * top_k, slab_multiple())
        order = in_slabs(order, slabs)
        with rows_being(_of_rows(indices, order)):
            rows = slab_experts(spread(x, order), weights_of_rows(routing.weights, order), slabs)
        y = checkpoint_name(add_up(rows, order), PRODUCT_NAME)
        return y.astype(routing.weights.dtype), routing
    if not owners:
        with rows_being(_of_rows(indices, order)):
            rows = experts(dispatch(x, order), _unsigned(routing.load))
        return combine(rows, routing.weights, order), routing
    sizes = tokens, top_k, len(routing.load), lax.axis_size(owners)
    kernel = current_kernels().exchange
    note_call(ExchangeCall(kernel, owners, x.dtype, tokens, x.shape[-1], *sizes[1:3], capacity))
    by_nccl = kernel == "nccl"
    if by_nccl:
        slab_experts = slab_experts or weighted(experts)
    with jax.named_scope("exchange"):
        loads = keep_choice(gather_loads(routing.load, owners))
        domains = 1 if by_nccl else count_domains(owners)
        schedule = Schedule(loads, owners, _capacity_in_rows(*sizes, capacity), domains)

        def one_round(index: Array) -> Array:
            if not slab_experts:
                return _one_round(x, routing, order, experts, schedule, index, indices)
            run = nccl_exchange.one_round if by_nccl else _one_round_in_slabs
            return run(x, routing, order, slab_experts, schedule, index, indices)

        if schedule.capacity == _capacity_in_rows(*sizes, None):
            y, rounds = one_round(jnp.int32(0)), jnp.int32(1)
        else:
            y, rounds = sum_over_rounds(one_round, schedule.count_rounds(), agreed_over=owners)
    if slab_experts:
        # Weighted sums are all that comes back, and keeping them saves sending them twice.
        y = checkpoint_name(y, PRODUCT_NAME)
    routing = routing._replace(overflow=schedule.count_overflow(), rounds=rounds)
    return y.astype(routing.weights.dtype), routing


def connect(mesh: Mesh, owners: Axes, *, capacity: float | None, width: int, **sizes: int) -> None:
    """Set up the exchange for a call's `tokens`, `top_k` and `experts`, before any is traced."""
    if owners and current_kernels().exchange == "nccl":
        rows = _capacity_in_rows(**sizes, devices=count_devices(mesh, owners), capacity=capacity)
        nccl_exchange.connect(mesh, owners, **sizes, width=width, capacity=rows)


def _one_round(
    x: Array,
    routing: Routing,
    order: Order,
    experts: Experts,
    schedule: Schedule,
    index: Array,
    indices: Array | None,
) -> Array:
    """The sums over the rows of round `index`, which travel by XLA's ragged all-to-all."""
    rows, plan = dispatch(x, order), schedule.round(index)

    def send(values: Array) -> Array:
        return send_rows(values, plan.out, plan.back, schedule.axes, len(rows), schedule.capacity)

    with rows_being(_of_rows(indices, order, send)):
        done = experts(send(rows), _unsigned(plan.group_sizes))
    returned = send_rows(done, plan.back, plan.out, schedule.axes, schedule.capacity, len(rows))
    # Keeping these, not the last product before them, saves sending them twice.
    return combine(checkpoint_name(returned, PRODUCT_NAME), routing.weights, order)


def _one_round_in_slabs(
    x: Array,
    routing: Routing,
    order: Order,
    experts: SlabExperts,
    schedule: Schedule,
    index: Array,
    indices: Array | None,
) -> Array:
    """Likewise, but rows land in their slabs, and their weights travel with them."""
    plan, count = schedule.round(index, multiple=slab_multiple()), len(order.pair_of_row)
    slabs = Slabs.holding(plan.group_sizes, schedule.capacity, count, slab_multiple())

    def send(values: Array) -> Array:
        return send_rows(values, plan.out, plan.back, schedule.axes, count, slabs.slots)

    rows, weights = map(
        send, (dispatch(x, order), weights_of_rows(routing.weights, order)[:, None])
    )
    with rows_being(_of_rows(indices, order, send)):
        done = experts(rows, weights[:, 0], slabs)
    return add_up(send_rows(done, plan.back, plan.out, schedule.axes, slabs.slots, count), order)


def _of_rows(
    indices: Array | None, order: Order, send: Callable[[Array], Array] = lambda x: x
) -> Array | None:
    return None if indices is None else send(spread(indices[None, :, None], order))[:, 0]


def _unsigned(sizes: Array) -> Array:
    """So that `grouped_dot` spends no pass on marking a negative size."""
    return sizes.astype(jnp.uint32)


def _capacity_in_rows(
    tokens: int, top_k: int, experts: int, devices: int, capacity: float | None
) -> int:
    worst = devices * tokens * min(top_k, experts // devices)
    return worst if capacity is None else min(worst, math.ceil(capacity * tokens * top_k))
