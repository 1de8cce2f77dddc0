"""Our side of NCCL EP, against a stand-in that follows its C header. NCCL itself has not run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.ops import nccl_exchange
from jaxprec.ops.routing import Routing
from support import BF16, F32, normal, relative_error

DEVICES, OWN, TOKENS, TOP_K, WIDTH = 2, 3, 100, 2, 8


def stand_in(room):
    """A handle says which token and expert each slot holds. Other slots are never written."""

    def everyones(x):
        return lax.all_gather(x, "expert", tiled=True)

    def pick(pairs, handle):
        return jnp.where(handle.reshape(-1, *[1] * (pairs.ndim - 1)) < 0, jnp.nan, pairs[handle])[
            None
        ]

    def put_back(slots, handle):
        pairs = jnp.zeros((DEVICES * TOKENS * TOP_K, *slots.shape[2:]), F32)
        pairs = pairs.at[jnp.where(handle < 0, len(pairs), handle)].add(slots[0].astype(F32))
        own = lax.psum_scatter(pairs, "expert", tiled=True)
        return own.reshape(TOKENS, TOP_K, *slots.shape[2:])

    def prepare(chosen):
        wanted, handle, start = everyones(chosen).ravel(), jnp.full(room, -1), 0
        for expert in range(OWN):
            mine = wanted == lax.axis_index("expert") * OWN + expert
            slots = jnp.where(mine, start + jnp.cumsum(mine) - 1, room)
            handle = handle.at[slots].set(jnp.arange(len(wanted)), mode="drop")
            start += -(-mine.sum() // 128) * 128
        return None, None, handle

    def spread(handle, tokens):
        return pick(jnp.repeat(everyones(tokens), TOP_K, 0), handle)

    def add_up(handle, rows):
        return put_back(rows, handle).sum(1).astype(rows.dtype)

    calls = {
        "Prepare": prepare,
        "Dispatch": lambda h, _, x, w: (spread(h, x), pick(everyones(w).ravel(), h), h),
        "DispatchBwd": lambda h, rows, weights: (add_up(h, rows), put_back(weights, h)),
        "Combine": add_up,
        "CombineBwd": spread,
    }
    return lambda name, top_k, *operands, **options: calls[name](*operands)


@pytest.fixture
def exchange(monkeypatch):
    def with_room(room):
        monkeypatch.setattr(nccl_exchange, "_call", stand_in(room))
        monkeypatch.setattr(nccl_exchange, "_room", lambda: room)
        mesh = train.make_mesh(data=1, expert=DEVICES)

        @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
        def run(x, weights, kernels, chosen):
            routing = Routing(chosen, weights, jnp.zeros(DEVICES * OWN), None, None)
            y, overflow = nccl_exchange.through_experts(
                x, routing, lambda rows, sizes: jp.grouped_dot(rows, kernels, sizes), ("expert",)
            )
            return y, overflow[None]

        return run

    return with_room


def inputs():
    rng = np.random.default_rng(0)
    chosen = rng.random((DEVICES, TOKENS, DEVICES * OWN)).argsort(-1)[..., :TOP_K].astype(np.int32)
    chosen[:, -7:] = DEVICES * OWN  # Padding.
    x, kernels = (
        normal(0, (DEVICES, TOKENS, WIDTH), BF16),
        normal(1, (DEVICES * OWN, WIDTH, WIDTH), F32),
    )
    return x, normal(2, chosen.shape, F32), kernels, chosen


def test_results_and_gradients_are_those_of_applying_each_expert_in_place(exchange):
    def directly(x, weights, kernels, chosen):
        gates = (jax.nn.one_hot(chosen, len(kernels)) * weights[..., None]).sum(2)
        return jnp.einsum("bte,btk,ekn->btn", gates, x.astype(F32), kernels)

    *operands, chosen = inputs()
    run = exchange(512)

    def both(fn):
        y, pull = jax.vjp(lambda *operands: fn(*operands, chosen), *operands)
        return y, *pull(normal(3, y.shape, F32))

    found = jax.jit(lambda: both(lambda *arguments: run(*arguments)[0]))()
    for ours, expected in zip(found, both(directly), strict=True):
        assert relative_error(ours, expected) < 0.01


def test_rows_with_no_room_are_counted_and_spoil_the_result(exchange):
    *_, chosen = arguments = inputs()
    y, overflow = jax.jit(exchange(256))(*arguments)
    # Each device's third expert finds none. Each sender's padding adds two or three rows to it.
    real = [(chosen == expert).sum() for expert in (2, 5)]
    assert 0 < (overflow - np.array(real)).min() <= (overflow - np.array(real)).max() <= 6
    assert np.isnan(y).all()


def test_it_is_refused_where_it_cannot_run():
    with (
        pytest.raises(ValueError, match=r'Hopper or later.* Choose "xla"'),
        jp.use_kernels(exchange="nccl"),
    ):
        pass
    sizes = {"width": 64, "top_k": 2, "experts": 8, "room": 1}
    with pytest.raises(ValueError, match=r"not 20000. Make train.microbatches 3 times"):
        nccl_exchange.connect(train.make_mesh(expert=2), ("expert",), tokens=20_000, **sizes)
