"""Our side of NCCL EP, against a mock that follows its kernels' source. NCCL itself has not run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.matmul.dither import Draws
from jaxprec.ops import expert_parallel, nccl_exchange
from jaxprec.ops.routing import routing_of
from support import BF16, normal, relative_error, with_gradients
from support.experts import crowded, in_place, rows_by_owner
from support.nccl_ep import exchange_by_a_mock
from support.slabs import use_slabs

DEVICES, OWN, TOKENS, TOP_K, WIDTH = 3, 3, 100, 2, 8


@pytest.mark.whole_steps
@pytest.mark.slow
@pytest.mark.parametrize("grouped_gemm", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_results_and_gradients_are_those_of_each_expert_in_place(grouped_gemm, monkeypatch):
    if grouped_gemm:
        use_slabs(monkeypatch)
    capacity = TOKENS * TOP_K
    exchange_by_a_mock(monkeypatch, DEVICES, OWN, TOKENS, TOP_K)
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


@pytest.mark.whole_steps
@pytest.mark.slow
def test_each_row_is_rounded_with_its_tokens_bits_in_every_round(monkeypatch):
    exchange_by_a_mock(monkeypatch, DEVICES, OWN, TOKENS, TOP_K)
    mesh = train.make_mesh(data=1, expert=DEVICES)

    def experts(rows, sizes):
        tokens = Draws.of_layer("any").experts(OWN, (), len(rows)).rows
        return jnp.broadcast_to(tokens[:, None], rows.shape).astype(BF16)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
    def run(x, chosen, indices):
        routing = routing_of(chosen, jnp.full(chosen.shape, 1 / TOP_K), DEVICES * OWN)
        options = {"owners": ("expert",), "capacity": 1, "indices": indices[0]}
        return expert_parallel.through_experts(x, routing, experts, **options)[0][..., 0]

    popularity = np.array([0, 0, 0, 1, 0.7, 0.1, 0, 0, 0])
    x, *_, chosen = crowded(DEVICES, TOKENS, TOP_K, WIDTH, popularity, BF16)
    # BF16 holds these exactly.
    indices = np.random.default_rng(0).integers(256, size=(DEVICES, TOKENS), dtype=np.uint32)
    is_routed = chosen[..., 0] < DEVICES * OWN
    np.testing.assert_array_equal(run(x, chosen, indices), np.where(is_routed, indices, 0))


def test_it_is_refused_where_it_cannot_run():
    with (
        pytest.raises(ValueError, match=r'Hopper or later.* Choose "xla"'),
        jp.use_kernels(exchange="nccl"),
    ):
        pass
    sizes = {"width": 64, "top_k": 2, "experts": 8, "capacity": 1}
    with pytest.raises(ValueError, match=r"not 20000. Make train.microbatches 3 times"):
        nccl_exchange.connect(train.make_mesh(expert=2), ("expert",), tokens=20_000, **sizes)
