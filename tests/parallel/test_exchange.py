"""Rows to their experts across NVLink domains, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxprec import train
from jaxprec.parallel.exchange import Schedule, gather_loads, send_rows
from jaxprec.parallel.mesh import count_domains, knowing_domains
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.targets import TARGETS
from jaxprec.programs.hlo import Program

pytestmark = pytest.mark.whole_steps

AXES = ("expert",)


@pytest.mark.parametrize(("domains", "multiple"), [(1, 4), (2, 1), (3, 4)])
def test_each_row_reaches_its_expert_in_one_round_and_comes_back(domains, multiple):
    mesh, each, capacity, slots = train.make_mesh(data=1, expert=6), P("expert"), 13, 20
    # Twelve experts, and 12 for padding. A row holds its expert and a number of its own.
    odds = np.array([6, 3, 0, 0, 1, 0, 1, 1, 2, 1, 1, 1, 1]) / 18
    chosen = np.sort(np.random.default_rng(0).choice(13, (6, 10), p=odds))
    loads = (chosen[..., None] == np.arange(12)).sum(1).astype(np.int32)
    rows = np.stack([chosen, 1 + np.arange(60).reshape(6, 10)], -1).astype(np.float32)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(each, each, P()), out_specs=each, check_vma=False)
    def there_and_back(rows, load, index):
        schedule = Schedule(gather_loads(load[0], AXES), AXES, capacity, domains)
        plan = schedule.round(index, multiple)
        send = lambda rows: send_rows(rows, plan.out, plan.back, AXES, 10, slots)  # noqa: E731
        arrived, send_back = jax.vjp(send, rows[0])
        due = schedule.round_of(jnp.arange(10), rows[0, :, 0].astype(jnp.int32)) == index
        found = arrived, plan.group_sizes, *send_back(arrived), due
        return [x[None] for x in (*found, schedule.count_rounds(), schedule.count_overflow())]

    queues = loads.reshape(domains, -1, 6, 2).sum((1, 3))
    rounds, trips = -(-queues.max() // (capacity // domains)), np.zeros((6, 10), int)
    assert rounds > 1
    for index in range(rounds + 1):
        arrived, sizes, returned, due, count, overflow = jax.device_get(
            there_and_back(rows, loads, index)
        )
        due = due & (chosen < 12)
        trips += due
        np.testing.assert_array_equal(returned, np.where(due[..., None], rows, 0))
        for owner in range(6):
            groups = [rows[due & (chosen == 2 * owner + n)] for n in range(2)]
            assert sizes[owner].tolist() == [*map(len, groups)]
            assert sizes[owner].sum() <= capacity
            lying = np.concatenate([np.pad(x, ((0, -len(x) % multiple), (0, 0))) for x in groups])
            expected = np.pad(lying, ((0, slots - len(lying)), (0, 0)))
            np.testing.assert_array_equal(arrived[owner], expected)
    np.testing.assert_array_equal(trips, chosen < 12)
    assert count.tolist() == [rounds] * 6
    assert overflow.tolist() == np.maximum(queues - capacity // domains, 0).sum(0).tolist()


@pytest.mark.te
def test_what_leaves_an_h100_node_does_not_grow_with_the_nodes():
    def collectives(devices):
        mesh = train.make_mesh(data=1, expert=devices, devices=TARGETS["h100"].devices(devices))

        @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
        def there_and_back(rows, load):
            plan = Schedule(gather_loads(load, AXES), AXES, 1536, count_domains(AXES)).round(0)
            arrived = send_rows(rows, plan.out, plan.back, AXES, 1024, 1536)
            return send_rows(2 * arrived, plan.back, plan.out, AXES, 1536, 1024)

        sharding = jax.NamedSharding(mesh, P("expert"))
        rows = jax.ShapeDtypeStruct((devices * 1024, 256), jnp.bfloat16, sharding=sharding)
        load = jax.ShapeDtypeStruct((devices * 64,), jnp.int32, sharding=sharding)
        with without_a_driver(mesh), knowing_domains(mesh):
            program = Program(jax.jit(there_and_back).lower(rows, load).compile())
        kinds = "all-gather", "all-to-all", "ragged-all-to-all"
        return sorted(
            (kind, size // 256)
            for x in program.named.values()
            if (kind := x.opcode.removesuffix("-start")) in kinds
            if (size := max(s.size * (s.bits == 16) for s in x.shapes))
        )

    assert (found := collectives(16)) == collectives(32)
    assert [x for x in found if "ragged" not in x[0]] == [("all-to-all", 1536)] * 2
