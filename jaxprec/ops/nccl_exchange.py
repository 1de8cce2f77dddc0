"""Tokens to their experts' devices and back by NCCL EP, through Transformer Engine.

Its public functions take arrays of the whole mesh. A step runs on one device's arrays, so this
binds the primitives beneath them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxprec.errors import InputError
from jaxprec.hardware import te
from jaxprec.ops.dispatch import Order
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.ops.routing import Routing
from jaxprec.parallel.collectives import Axes
from jaxprec.parallel.exchange import Schedule
from jaxprec.parallel.mesh import count_devices

_SLAB = 128
"""Each expert's rows arrive padded to a multiple of this."""
_NO_EXPERT = -1
"""The kernels skip a negative id."""
_MOST_TOKENS, _MOST_EXPERTS_PER_TOKEN = 8192, 32
_OTHER = 'Or set kernels.exchange="xla".'


def connect(
    mesh: Mesh, owners: Axes, *, tokens: int, width: int, top_k: int, experts: int, capacity: int
) -> None:
    """Make the process's one communicator, unless it already has these sizes."""
    if tokens > _MOST_TOKENS:
        raise InputError(
            f"NCCL EP sends at most {_MOST_TOKENS} tokens from a device at once, not {tokens}. "
            f"Make train.microbatches {-(-tokens // _MOST_TOKENS)} times as large. {_OTHER}"
        )
    if top_k > _MOST_EXPERTS_PER_TOKEN or width % 8:
        raise InputError(
            f"NCCL EP takes up to {_MOST_EXPERTS_PER_TOKEN} experts a token and a width that 8 "
            f"divides, not {top_k} and {width}. Change the model. {_OTHER}"
        )
    size = count_devices(mesh, owners)
    wanted = {
        "num_experts": experts,
        "max_tokens_per_rank": _rounded_up(tokens, 64),
        "recv_capacity_per_rank": count_slots(capacity, experts // size),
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


def count_slots(capacity: int, own_experts: int) -> int:
    """Enough for a round's rows, however they fall among a device's experts."""
    return _rounded_up(capacity + own_experts * (_SLAB - 1), _SLAB)


def one_round(
    x: Array,
    routing: Routing,
    order: Order,
    experts: Callable[[Array, Array], Array],
    schedule: Schedule,
    index: Array,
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
    # The kernels need not write the results of other tokens and slots, forward or backward.
    chosen, weights = jnp.where(due, chosen, _NO_EXPERT), jnp.where(due, weights, 0)
    travels = due.any(1, keepdims=True)
    tokens = jnp.where(travels, x.reshape(len(chosen), -1), 0)
    arriving = schedule.round(index).group_sizes
    slabs = _rounded_up(arriving, _SLAB)
    starts, slot = jnp.cumsum(slabs) - slabs, jnp.arange(_slots(), dtype=slabs.dtype)[:, None]
    used = ((starts[None] <= slot) & (slot < (starts + arriving)[None])).any(1, keepdims=True)

    # Kept whenever products are, so that rows which are sent again land in the same slots.
    handle = checkpoint_name(_call("Prepare", top_k, chosen, is_outer=False)[2], PRODUCT_NAME)
    rows, row_weights, handle = _dispatch(chosen.shape, handle, chosen, tokens, weights)
    done = experts(jnp.where(used, rows[0], 0), slabs)
    weighted = done.astype(weights.dtype) * jnp.where(used, row_weights[0, :, None], 0)
    y = _combine(chosen.shape, handle, jnp.where(used, weighted.astype(x.dtype), 0)[None])
    return jnp.where(travels, y, 0).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatch(shape: tuple[int, int], *operands: Array) -> tuple[Array, ...]:
    options = {"recv_capacity_per_rank": _slots(), "is_outer": False}
    return tuple(_call("Dispatch", shape[1], *operands, **options))


def _dispatch_forward(shape: tuple[int, int], *operands: Array) -> tuple[tuple, Array]:
    results = _dispatch(shape, *operands)
    return results, results[2]


def _dispatch_backward(shape: tuple[int, int], handle: Array, gradients: tuple) -> tuple:
    options = {"out_leading_shape": shape[:1], "out_partition_spec": None}
    return None, None, *_call("DispatchBwd", shape[1], handle, *gradients[:2], **options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _combine(shape: tuple[int, int], handle: Array, rows: Array) -> Array:
    options = {"out_leading_shape": shape[:1], "out_partition_spec": None}
    return _call("Combine", shape[1], handle, rows, **options)


def _combine_backward(shape: tuple[int, int], handle: Array, gradient: Array) -> tuple:
    options = {"recv_capacity_per_rank": _slots(), "is_outer": False}
    return None, _call("CombineBwd", shape[1], handle, gradient, **options)


_dispatch.defvjp(_dispatch_forward, _dispatch_backward)
_combine.defvjp(
    lambda shape, handle, rows: (_combine(shape, handle, rows), handle), _combine_backward
)


def _call(name: str, top_k: int, *operands: Array, **options: Any) -> Any:
    theirs = te.load("cpp_extensions.ep")
    layer = vars(theirs.EpLayerConfig(top_k, _SLAB))
    primitive = getattr(theirs, f"Ep{name}Primitive").inner_primitive
    # On XLA's stream for collectives, or two devices could wait for each other in different ones.
    bind = theirs._on_collective_stream(primitive.bind)
    return bind(*operands, **layer, **options, resource_axes=None)


def _slots() -> int:
    return te.load("cpp_extensions.ep").get_ep_config().recv_capacity_per_rank


def _rounded_up(size: Any, unit: int) -> Any:
    return (size + unit - 1) // unit * unit
