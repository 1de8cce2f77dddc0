"""A mock of NCCL EP that follows its kernels' source."""

import jax.numpy as jnp
from jax import lax

from jaxprec.matmul.slabs import count_slots
from jaxprec.ops import expert_parallel, nccl_exchange
from jaxprec.ops.kernels import current_kernels
from support import F32

UNWRITTEN = -2


def _mock(devices, own, tokens, top_k, slots):
    """A handle says which token and expert each slot holds. A slab's padding gets zeros.

    Nothing else that no row reaches is written. Rows beyond the slots are lost, where NCCL EP
    would trap.
    """

    def everyones(x):
        return lax.all_gather(x, "expert", tiled=True)

    def pick(pairs, handle):
        slot = handle.reshape(-1, *[1] * (pairs.ndim - 1))
        return jnp.where(slot == UNWRITTEN, jnp.nan, jnp.where(slot < 0, 0, pairs[handle]))[None]

    def put_back(values, handle):
        pairs = jnp.zeros((devices * tokens * top_k, *values.shape[2:]), F32)
        pairs = pairs.at[jnp.where(handle < 0, len(pairs), handle)].add(values[0].astype(F32))
        sums = lax.psum_scatter(pairs, "expert", tiled=True)
        return sums.reshape(tokens, top_k, *values.shape[2:])

    def travelled(handle):
        return put_back(jnp.ones((1, slots)), handle) > 0

    def prepare(chosen):
        wanted, handle, start = everyones(chosen).ravel(), jnp.full(slots, -1), 0
        for expert in range(own):
            mine = wanted == lax.axis_index("expert") * own + expert
            places = jnp.where(mine, start + jnp.cumsum(mine) - 1, slots)
            handle = handle.at[places].set(jnp.arange(len(wanted)), mode="drop")
            start += -(-mine.sum() // 128) * 128
        return None, None, jnp.where(jnp.arange(slots) < start, handle, UNWRITTEN)

    def spread(handle, x):
        return pick(jnp.repeat(everyones(x), top_k, 0), handle)

    def add_up(handle, rows):
        sums = put_back(rows, handle).sum(1).astype(rows.dtype)
        return jnp.where(travelled(handle).any(1, keepdims=True), sums, jnp.nan)

    def dispatch_backward(handle, rows, weights):
        d_weights = jnp.where(travelled(handle), put_back(weights, handle), jnp.nan)
        return add_up(handle, rows), d_weights

    calls = {
        "Prepare": prepare,
        "Dispatch": lambda h, _, x, w: (spread(h, x), pick(everyones(w).ravel(), h), h),
        "DispatchBwd": dispatch_backward,
        "Combine": add_up,
        "CombineBwd": spread,
    }
    return lambda name, top_k, *operands, **options: calls[name](*operands)


def exchange_by_a_mock(monkeypatch, devices, own, tokens, top_k):
    """Over the axis "expert", with a capacity of 1. Each device has `own` experts and `tokens`."""
    slots = count_slots(tokens * top_k, own)
    monkeypatch.setattr(nccl_exchange, "_call", _mock(devices, own, tokens, top_k, slots))
    monkeypatch.setattr(nccl_exchange, "_slots", lambda: slots)
    monkeypatch.setattr(nccl_exchange, "connect", lambda *_, **sizes: None)
    by_nccl = current_kernels()._replace(exchange="nccl")
    monkeypatch.setattr(expert_parallel, "current_kernels", lambda: by_nccl)
