"""Checkpoints that are too large to copy to the host at once."""

import json
import threading

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint._src.serialization import limits, replica_slices

from jaxprec.hardware import host
from jaxprec.runs.checkpoint_budget import Budget
from jaxprec.runs.checkpoints import Checkpoints
from jaxprec.train import make_mesh
from support import F32, normal

POOL, ARRAY = 64 << 30, 64 * 256 * 4


def state_on(devices):
    mesh = make_mesh(data=1, fsdp=devices)
    params = {f"w{n}": normal(n, (64, 256)) for n in range(12)}
    return {
        "params": jax.device_put(params, NamedSharding(mesh, P("fsdp"))),
        "counters": jax.device_put([np.int32(1), np.int32(0)], NamedSharding(mesh, P())),
    }


def opened(folder):
    folder.mkdir(exist_ok=True)
    return Checkpoints(folder)


def save(folder, state):
    checkpoints = opened(folder)
    checkpoints.begin()
    checkpoints.prepare(state)
    checkpoints.save(1, state)
    jax.tree.map(lambda x: x.delete(), state)  # As the next step does.
    checkpoints.wait()
    checkpoints.close()


def restore(folder, like):
    checkpoints = opened(folder)
    step, state = checkpoints.restore(like)
    checkpoints.close()
    assert step == 1
    return jax.device_get(state)


@pytest.mark.parametrize("limit", ["pinned_pool_bytes", "memory_bytes"])
def test_a_large_state_leaves_in_batches_and_is_stored_as_a_small_one(tmp_path, monkeypatch, limit):
    save(tmp_path / "small", state_on(4))
    copied, transfer = [], replica_slices.transfer_arrays_to_host

    def counted(arrays, *args, **options):
        copied.append(sum(x.nbytes for x in arrays))
        return transfer(arrays, *args, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", counted)
    monkeypatch.setattr(host, limit, lambda *_: 13 * ARRAY)
    save(tmp_path / "large", state_on(4))
    assert sum(copied) >= 12 * ARRAY
    assert max(copied) <= 13 * ARRAY / 4

    def described(name):
        folder = tmp_path / name / "checkpoints" / "1"
        marks = json.loads((folder / "_CHECKPOINT_METADATA").read_text())
        arrays = json.loads((folder / "array_metadatas" / "process_0").read_text())
        return (
            sorted(path.name for path in folder.iterdir()),
            json.loads((folder / "_METADATA").read_text()),
            json.loads((folder / "_sharding").read_text()),
            sorted(map(str, arrays["array_metadatas"])),
            (marks["item_handlers"], marks["custom_metadata"]),
        )

    assert described("large") == described("small")
    chex.assert_trees_all_equal(restore(tmp_path / "large", state_on(4)), state_on(4))


@pytest.mark.parametrize(("writers", "readers"), [(4, 4), (1, 8), (8, 1)])
def test_a_restore_reads_little_at_once_from_any_mesh(tmp_path, monkeypatch, writers, readers):
    save(tmp_path, state_on(writers))
    held, wait = [], limits.LimitInFlightBytes.wait_for_bytes

    async def counted(self, size):
        await wait(self, size)
        held.append(self.max_bytes - self._available_bytes)

    monkeypatch.setattr(limits.LimitInFlightBytes, "wait_for_bytes", counted)
    monkeypatch.setattr(host, "memory_bytes", lambda: ARRAY)
    chex.assert_trees_all_equal(restore(tmp_path, state_on(readers)), state_on(readers))
    assert 0 < max(held) <= 2 * ARRAY


def test_a_small_state_is_written_beside_training_in_the_time_allowed(tmp_path, monkeypatch):
    allowed, released, real = [], threading.Event(), ocp.AsyncCheckpointer

    def held_back(handler, *, timeout_secs):
        allowed.append(timeout_secs)
        finalize = handler.finalize
        handler.finalize = lambda folder: released.wait(60) and finalize(folder)
        return real(handler, timeout_secs=timeout_secs)

    monkeypatch.setattr(ocp, "AsyncCheckpointer", held_back)
    monkeypatch.setattr(Budget, "seconds", 4321)
    checkpoints = opened(tmp_path)
    checkpoints.begin()
    checkpoints.save(1, state_on(2))
    assert not (tmp_path / "checkpoints" / "1").exists()
    released.set()
    checkpoints.close()
    assert (tmp_path / "checkpoints" / "1").exists()
    assert allowed == [4321]


def shapes(gigabytes_on_each_device):
    mesh = jax.sharding.AbstractMesh((64,), ("fsdp",))
    shape = jax.ShapeDtypeStruct((64, 250_000_000), F32, sharding=NamedSharding(mesh, P("fsdp")))
    return [shape] * gigabytes_on_each_device


@pytest.mark.parametrize("devices", [1, 4])
def test_a_racks_checkpoint_fits_the_pool_and_the_tray(devices):
    budget = Budget.of(shapes(85), devices=devices, pool=POOL, memory=240 * 10**9 * devices)
    assert (budget.total, budget.own) == (64 * 85e9, devices * 85e9)
    assert not budget.in_background
    assert 2 * budget.batch < POOL
    assert budget.host_bytes <= 120e9 * devices
    assert budget.seconds > budget.total / 1e9 > 1200


def test_what_steps_offload_is_not_there_for_a_checkpoint():
    host_has = {"devices": 1, "pool": POOL, "memory": 240 * 10**9}
    assert Budget.of(shapes(20), **host_has).in_background
    assert not Budget.of(shapes(20), **host_has, offloaded=50 * 10**9).in_background


def test_the_hosts_limits_are_read(tmp_path, monkeypatch):
    assert host.pinned_pool_bytes({}) == POOL
    assert host.pinned_pool_bytes({host.PINNED_POOL: 210}) == 210 << 30
    for name, text in [("job", "1000\n"), ("task", "max\n")]:
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_limit_files", lambda: [tmp_path / n for n in ("task", "job", "no")])
    assert host.memory_bytes() == 1000
