"""Our side of NCCL EP, against a mock that follows its kernels' source. NCCL itself has not run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.matmul.slabs import count_slots
from jaxprec.ops import expert_parallel, nccl_exchange
from jaxprec.ops.kernels import current_kernels
from jaxprec.ops.routing import routing_of
from support import BF16, F32, normal, relative_error, with_gradients
from support.experts import crowded, in_place, rows_by_owner
from support.slabs import use_slabs

DEVICES, OWN, TOKENS, TOP_K, WIDTH = 3, 3, 100, 2, 8
UNWRITTEN = -2


def mock(slots):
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
        pairs = jnp.zeros((DEVICES * TOKENS * TOP_K, *values.shape[2:]), F32)
        pairs = pairs.at[jnp.where(handle < 0, len(pairs), handle)].add(values[0].astype(F32))
        own = lax.psum_scatter(pairs, "expert", tiled=True)
        return own.reshape(TOKENS, TOP_K, *values.shape[2:])

    def travelled(handle):
        return put_back(jnp.ones((1, slots)), handle) > 0

    def prepare(chosen):
        wanted, handle, start = everyones(chosen).ravel(), jnp.full(slots, -1), 0
        for expert in range(OWN):
            mine = wanted == lax.axis_index("expert") * OWN + expert
            places = jnp.where(mine, start + jnp.cumsum(mine) - 1, slots)
            handle = handle.at[places].set(jnp.arange(len(wanted)), mode="drop")
            start += -(-mine.sum() // 128) * 128
        return None, None, jnp.where(jnp.arange(slots) < start, handle, UNWRITTEN)

    def spread(handle, tokens):
        return pick(jnp.repeat(everyones(tokens), TOP_K, 0), handle)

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


@pytest.mark.whole_steps
@pytest.mark.slow
@pytest.mark.parametrize("grouped_gemm", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_results_and_gradients_are_those_of_each_expert_in_place(grouped_gemm, monkeypatch):
    if grouped_gemm:
        use_slabs(monkeypatch)
    capacity = TOKENS * TOP_K
    slots = count_slots(capacity, OWN)
    monkeypatch.setattr(nccl_exchange, "_call", mock(slots))
    monkeypatch.setattr(nccl_exchange, "_slots", lambda: slots)
    by_nccl = current_kernels()._replace(exchange="nccl")
    monkeypatch.setattr(expert_parallel, "current_kernels", lambda: by_nccl)
    mesh = train.make_mesh(data=1, expert=DEVICES)

    @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
    def run(x, weights, kernels, chosen):
        def experts(rows, sizes):
            return jnp.tanh(jp.grouped_dot(rows, kernels, sizes))

        routing = routing_of(chosen, weights, DEVICES * OWN)
        return expert_parallel.through_experts(x, routing, experts, ("expert",), 1)[0]

    @jax.jit
    def both(x, weights, kernels, chosen):
        return [
            with_gradients(
                lambda *v, fn=fn: fn(*v, chosen),
                x,
                weights,
                kernels / 4,
                cotangent=normal(3, x.shape),
            )
            for fn in (run, in_place)
        ]

    for popularity, rounds in [([0] * 9, 1), ([0, 0, 0, 1, 0.7, 0.1, 0, 0, 0], 3)]:
        *_, chosen = arguments = crowded(DEVICES, TOKENS, TOP_K, WIDTH, np.array(popularity), BF16)
        assert -(-rows_by_owner(chosen, DEVICES * OWN, DEVICES).max() // capacity) == rounds
        for found, expected in zip(*both(*arguments), strict=True):
            assert relative_error(found, expected) < 0.01


def test_it_is_refused_where_it_cannot_run():
    with (
        pytest.raises(ValueError, match=r'Hopper or later.* Choose "xla"'),
        jp.use_kernels(exchange="nccl"),
    ):
        pass
    sizes = {"width": 64, "top_k": 2, "experts": 8, "capacity": 1}
    with pytest.raises(ValueError, match=r"not 20000. Make train.microbatches 3 times"):
        nccl_exchange.connect(train.make_mesh(expert=2), ("expert",), tokens=20_000, **sizes)
