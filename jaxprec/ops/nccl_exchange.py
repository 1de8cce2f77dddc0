"""Tokens to their experts' devices and back by NCCL EP, through Transformer Engine.

Its public functions take arrays of the whole mesh. A step runs on one device's arrays, so this
binds the primitives beneath them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxprec.errors import InputError
from jaxprec.hardware import te
from jaxprec.matmul.dither import padded_tokens, rows_being
from jaxprec.matmul.slabs import NOWHERE, Slabs, count_slots, rounded_up
from jaxprec.ops.dispatch import Order
from jaxprec.ops.experts import SlabExperts, slab_multiple
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.ops.recompute import EXPERT_PRODUCT_NAME
from jaxprec.ops.routing import Routing
from jaxprec.parallel.collectives import Axes, all_gather, all_to_all
from jaxprec.parallel.exchange import Schedule
from jaxprec.parallel.mesh import count_devices

_NO_EXPERT = -1
"""The kernels skip a negative id."""
MOST_TOKENS, _MOST_EXPERTS_PER_TOKEN = 8192, 32
_OTHER = 'Or set kernels.exchange="xla".'


def connect(
    mesh: Mesh, owners: Axes, *, tokens: int, width: int, top_k: int, experts: int, capacity: int
) -> None:
    """Make the process's one communicator, unless it already has these sizes."""
    if tokens > MOST_TOKENS:
        raise InputError(
            f"NCCL EP sends at most {MOST_TOKENS} tokens from a device at once, not {tokens}. "
            f"Make train.microbatches {-(-tokens // MOST_TOKENS)} times as large. {_OTHER}"
        )
    if top_k > _MOST_EXPERTS_PER_TOKEN or width % 8:
        raise InputError(
            f"NCCL EP takes up to {_MOST_EXPERTS_PER_TOKEN} experts a token and a width that 8 "
            f"divides, not {top_k} and {width}. Change the model. {_OTHER}"
        )
    size = count_devices(mesh, owners)
    wanted = {
        "num_experts": experts,
        "max_tokens_per_rank": rounded_up(tokens, 64),
        "recv_capacity_per_rank": count_slots(capacity, experts // size, slab_multiple()),
        "hidden_dim": width,
    }
    public, sharding = te.load("ep"), te.load("sharding")
    if (old := te.load("cpp_extensions.ep")._ep_config) is not None:
        same = wanted | {"world_size": mesh.size, "ep_size": size}
        if all(getattr(old, name) == value for name, value in same.items()):
            return
        public.ep_finalize()
    positions = [mesh.axis_names.index(axis) for axis in owners]
    grid = np.moveaxis(mesh.devices, positions, range(-len(owners), 0)).reshape(-1, size)
    resource = sharding.MeshResource(dp_resource="replicas", ep_resource="owners")
    groups = Mesh(grid, ("replicas", "owners"))
    with jax.set_mesh(groups), sharding.global_shard_guard(resource):
        public.ep_bootstrap(mesh.size, jax.process_index(), **wanted)


def one_round(
    x: Array,
    routing: Routing,
    order: Order,
    experts: SlabExperts,
    schedule: Schedule,
    index: Array,
    indices: Array | None,
) -> Array:
    """Each token's weighted sum, in BF16, over its rows of round `index`.

    NCCL EP traps if a device gets more rows than it has slots, so it is told of no others.
    """
    if x.dtype != jnp.bfloat16:
        raise InputError(f"NCCL EP sends BF16, not {x.dtype}. Use a narrow preset. {_OTHER}")
    top_k = routing.experts.shape[-1]
    chosen, weights, row = (
        v.reshape(-1, top_k) for v in (routing.experts, routing.weights, order.row_of_pair)
    )
    due = (chosen < len(routing.load)) & (schedule.round_of(row, chosen) == index)
    chosen = jnp.where(due, chosen, _NO_EXPERT)
    slabs = Slabs(schedule.round(index).group_sizes, _slots(), chosen.size, slab_multiple())
    # Kept whenever products are, so that rows which are sent again land in the same slots.
    handle = checkpoint_name(_call("Prepare", top_k, chosen, is_outer=False)[2], PRODUCT_NAME)
    rows, weights, handle = _dispatch(handle, chosen, x.reshape(len(chosen), -1), weights)
    with rows_being(None if indices is None else _of_slots(indices, chosen, slabs, schedule.axes)):
        done = experts(rows[0], slabs.masked(weights[0]), slabs)
    return _combine(handle, chosen, done.astype(x.dtype)[None]).reshape(x.shape)


def _of_slots(indices: Array, chosen: Array, slabs: Slabs, owners: Axes) -> Array:
    """The tokens' `indices` where their rows land, which NCCL EP has no room to carry.

    Its prefix sums fill an expert's slab in the order of the senders, and of each one's tokens.
    """
    experts = jnp.arange(len(slabs.counts) * jax.lax.axis_size(owners), dtype=chosen.dtype)
    coming = all_to_all((experts[:, None, None] == chosen[None]).any(2), owners, 0, 1)
    row, counted = slabs.row_of_slot(), jnp.cumsum(coming.ravel(), dtype=jnp.int32)
    pair = jnp.searchsorted(counted, row, side="right", method="scan_unrolled")
    found = all_gather(indices, owners, 0)[pair % coming.shape[1]]
    return padded_tokens(found, jnp.arange(slabs.slots, dtype=found.dtype), row != NOWHERE)


# The kernels fill a slab's padding with zeros, both ways. They need not write the slots after the
# last slab, nor anything for a token that goes to no expert.


@jax.custom_vjp
def _dispatch(handle: Array, chosen: Array, tokens: Array, weights: Array) -> tuple[Array, ...]:
    options = {"recv_capacity_per_rank": _slots(), "is_outer": False}
    return tuple(_call("Dispatch", chosen.shape[1], handle, chosen, tokens, weights, **options))


def _dispatch_forward(handle: Array, chosen: Array, *operands: Array) -> tuple[tuple, tuple]:
    rows, weights, handle = _dispatch(handle, chosen, *operands)
    # Kept with the experts' products, or every row would be sent again only to get this. Without
    # them, it makes the rows travel first, so that the gradients travel behind the first GEMM.
    handle = checkpoint_name(handle, EXPERT_PRODUCT_NAME)
    return (rows, weights, handle), (handle, chosen)


def _dispatch_backward(residuals: tuple[Array, Array], gradients: tuple) -> tuple:
    handle, chosen = residuals
    options = {"out_leading_shape": chosen.shape[:1], "out_partition_spec": None}
    tokens, weights = _call("DispatchBwd", chosen.shape[1], handle, *gradients[:2], **options)
    return None, None, _if_sent(tokens, chosen), jnp.where(chosen != _NO_EXPERT, weights, 0)


@jax.custom_vjp
def _combine(handle: Array, chosen: Array, rows: Array) -> Array:
    options = {"out_leading_shape": chosen.shape[:1], "out_partition_spec": None}
    return _if_sent(_call("Combine", chosen.shape[1], handle, rows, **options), chosen)


def _combine_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple:
    handle, chosen = residuals
    options = {"recv_capacity_per_rank": _slots(), "is_outer": False}
    return None, None, _call("CombineBwd", chosen.shape[1], handle, gradient, **options)


_dispatch.defvjp(_dispatch_forward, _dispatch_backward)
_combine.defvjp(lambda *operands: (_combine(*operands), operands[:2]), _combine_backward)


def _if_sent(tokens: Array, chosen: Array) -> Array:
    return jnp.where((chosen != _NO_EXPERT).any(1, keepdims=True), tokens, 0)


def _call(name: str, top_k: int, *operands: Array, **options: Any) -> Any:
    theirs = te.load("cpp_extensions.ep")
    layer = vars(theirs.EpLayerConfig(top_k, slab_multiple()))
    primitive = getattr(theirs, f"Ep{name}Primitive").inner_primitive
    # On XLA's stream for collectives, or two devices could wait for each other in different ones.
    bind = theirs._on_collective_stream(primitive.bind)
    return bind(*operands, **layer, **options, resource_axes=None)


def _slots() -> int:
    return te.load("cpp_extensions.ep").get_ep_config().recv_capacity_per_rank
