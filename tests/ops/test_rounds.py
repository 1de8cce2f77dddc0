"""Rows beyond a device's capacity, which go in further rounds of XLA's exchange."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.ops.expert_parallel import through_experts
from jaxprec.ops.rounds import sum_over_rounds
from jaxprec.ops.routing import routing_of
from jaxprec.parallel.collectives import all_gather
from jaxprec.parallel.exchange import Schedule, gather_loads, send_rows
from support import BF16, F32, normal, relative_error, slow_but, with_gradients
from support.experts import crowded, in_place, rows_by_owner

pytestmark = pytest.mark.whole_steps

# Three devices own two experts each. One expert gets nothing, and one device sends nothing.
LOADS = np.array([[3, 0, 1, 0, 0, 2], [0, 0, 0, 0, 0, 0], [4, 1, 2, 0, 1, 0]], np.int32)


def test_rows_arrive_by_expert_in_their_round_and_come_back_in_place():
    mesh, each = train.make_mesh(data=1, expert=3), P("expert")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(each, each, P()), out_specs=each, check_vma=False)
    def there_and_back(rows, load, index):
        plan = Schedule(gather_loads(load[0], ("expert",)), ("expert",), 5).round(index)
        arrived = send_rows(rows, plan.out, plan.back, ("expert",), 8, 5)
        returned = send_rows(arrived, plan.back, plan.out, ("expert",), 5, 8)
        return arrived.T, plan.group_sizes[None], returned.T

    first, second = (there_and_back(jnp.arange(1.0, 25)[:, None], LOADS, n) for n in (0, 1))
    assert first[0].tolist() == [[1, 2, 3, 17, 18], [4, 22, 23, 0, 0], [24, 5, 6, 0, 0]]
    assert second[0].tolist() == [[19, 20, 21, 0, 0], [0] * 5, [0] * 5]
    assert first[1].tolist() == [[5, 0], [3, 0], [1, 2]]
    assert second[1].tolist() == [[2, 1], [0, 0], [0, 0]]
    for found, back in (first, [*range(1, 7), 17, 18, 22, 23, 24]), (second, [19, 20, 21]):
        assert found[2].ravel().tolist() == [n * (n in back) for n in range(1, 25)]


@pytest.mark.parametrize(("other", "expected"), slow_but([("data", [4, 1]), ("fsdp", [4, 4])], 1))
def test_results_and_gradients_are_those_of_applying_each_expert_in_place(other, expected):
    """Two groups of four owners. Only if they gather each other's shards must they keep in step."""
    mesh, rows = train.make_mesh(**{"data": 1, other: 2}, expert=4), P((other, "expert"))
    popularity = np.repeat([[[1, 1, 0, 0, 0, 0, 0, 0]], [[0] * 8]], 4, axis=0)
    *operands, chosen = crowded(8, 40, 2, 8, popularity)
    in_specs = rows, rows, P("expert", "fsdp" if other == "fsdp" else None), rows

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=rows, check_vma=False)
    def run(x, weights, kernels, chosen):
        def experts(rows, sizes):
            whole = all_gather(kernels, ("fsdp",), 1) if other == "fsdp" else kernels
            return jnp.tanh(jp.grouped_dot(rows, whole, sizes))

        y, done = through_experts(x, routing_of(chosen, weights, 8), experts, ("expert",), 1.05)
        return y, done.rounds[None], done.overflow[None]

    cotangent = normal(3, operands[0].shape)
    found = with_gradients(lambda *v: run(*v, chosen)[0], *operands, cotangent=cotangent)
    exact = with_gradients(lambda *v: in_place(*v, chosen), *operands, cotangent=cotangent)
    assert max(map(relative_error, found, exact)) < 1e-6
    y, rounds, overflow = jax.jit(run)(*operands, chosen)
    assert relative_error(y, exact[0]) < 1e-6
    assert rounds.tolist() == np.repeat(expected, 4).tolist()
    arriving = np.concatenate([rows_by_owner(group, 8, 4) for group in np.split(chosen, 2)])
    assert overflow.tolist() == np.maximum(arriving - 84, 0).tolist()


def test_rounds_and_their_gradients_add_in_fp32_beside_quantized_bytes():
    def total(x, count):
        stored = lax.stop_gradient(x).astype(jnp.float8_e4m3fn)

        def one_round(index):
            return x * stored.astype(BF16) * jnp.where(index == 0, 256, 1).astype(BF16)

        return sum_over_rounds(one_round, count, ())[0].astype(F32)

    # In BF16, 256 + 1 is 256.
    assert jax.jit(jax.value_and_grad(total))(jnp.ones((), BF16), 5) == (260, 260)


def test_the_backward_pass_keeps_one_rounds_rows():
    mesh, rows = train.make_mesh(data=1, expert=8), P("expert")
    *operands, chosen = crowded(8, 64, 2, 8, np.zeros(16))

    def kept(capacity):
        @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        def run(x, weights, kernels, chosen):
            def experts(rows, sizes):
                return jnp.tanh(jnp.tile(rows, 64))[:, :8] * kernels.mean()

            routing = routing_of(chosen, weights, 16)
            return through_experts(x, routing, experts, ("expert",), capacity)[0]

        pull = jax.eval_shape(lambda *v: jax.vjp(lambda *v: run(*v, chosen), *v)[1], *operands)
        return sum(x.size for x in jax.tree.leaves(pull))

    # The worst case is eight times an even load.
    assert kept(1) / kept(None) == pytest.approx(1 / 8, rel=0.1)
