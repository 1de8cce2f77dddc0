"""How much host memory and time a checkpoint gets."""

import dataclasses
import math
import os
import platform
import zlib
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxprec.hardware import host

# Orbax copies a batch while it still holds the last, and TensorStore encodes a copy of each.
_PINNED_COPIES, _COPIES = 2, 3
_LEAST_SECONDS = 1200
# In bytes a second. A save that is slower than these is taken for one that hangs.
_SLOWEST_PROCESS, _SLOWEST_STORAGE = 50e6, 500e6


@dataclasses.dataclass(frozen=True)
class Budget:
    """One process's, in bytes.

    Attributes:
      total: The whole checkpoint's size.
      own: The most that this process writes of it.
      batch: The most that leaves the devices, or is read, at once.
      in_background: Whether all is copied at once, so that training goes on while it is written.
        Otherwise training waits, and it goes in batches.
    """

    total: int
    own: int
    batch: int
    in_background: bool

    @classmethod
    def of(cls, state: Any, *, devices: int, pool: int, memory: int, offloaded: int = 0) -> Self:
        """Args:

        state: Arrays or their shapes, with shardings.
        devices: How many the process drives.
        pool, memory: Its pinned pool, and its fraction of the host's memory.
        offloaded: What a step keeps in the pool for each device.
        """
        leaves = jax.tree.leaves(state)
        sizes = [x.size * x.dtype.itemsize for x in leaves]
        shards = [math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves]
        # Replicas are written once.
        held = [min(size, shard * devices) for size, shard in zip(sizes, shards, strict=True)]
        busy = offloaded * devices
        # Half of each is left to the data, to other programs, and to the pool's fragmentation.
        at_once = min((pool - busy) // 2, (memory - busy) // 2 // (_COPIES - 1))
        # Steps wait for a batch, so what they use of the pool is free. The host never gets it back.
        batch = min(pool // 2 // _PINNED_COPIES, (memory - busy) // 2 // _COPIES)
        # An array is not split between batches.
        return cls(sum(sizes), sum(held), max(batch, *held), sum(held) <= at_once)

    @classmethod
    def here(cls, state: Any, offloaded: int = 0) -> Self:
        """For the processes of this job. All must call this, and all get the same."""
        pool, memory = _least_of_any_process()
        devices = len(jax.tree.leaves(state)[0].sharding.addressable_devices)
        return cls.of(state, devices=devices, pool=pool, memory=memory, offloaded=offloaded)

    @property
    def host_bytes(self) -> int:
        """The most that a save or a restore holds."""
        at_once = (_COPIES - 1) * self.own
        return at_once if self.in_background else min(at_once, _COPIES * self.batch)

    @property
    def seconds(self) -> int:
        """The time that a save is allowed."""
        return _LEAST_SECONDS + int(max(self.own / _SLOWEST_PROCESS, self.total / _SLOWEST_STORAGE))


def _least_of_any_process() -> tuple[int, int]:
    """The pinned pool, and each process's fraction of a host's memory."""
    pool, memory = host.pinned_pool_bytes(os.environ), host.memory_bytes()
    if jax.process_count() == 1:
        return pool, memory
    # In MiB, to fit 32 bits.
    own = np.array([zlib.crc32(platform.node().encode()), pool >> 20, memory >> 20], np.uint32)
    hosts, pools, memories = multihost_utils.process_allgather(own).T
    _, index, sharing = np.unique(hosts, return_inverse=True, return_counts=True)
    return int(pools.min()) << 20, int((memories // sharing[index]).min()) << 20
