"""The part of a batch that a survey looks at. On all of it, a survey would cost over a step."""

import math

import jax
from jax import Array

from jaxprec.parallel.mesh import count_devices
from jaxprec.sharding.layout import Layout
from jaxprec.train.tasks.task import Batch

_TOKENS_MULTIPLE = 16
"""Of a device's shard of a shortened row, for the fused kernels' sake."""


def sample_of(
    batch: Batch, fraction: float, layout: Layout, microbatches: int
) -> tuple[Batch, int, float]:
    """Each device's first rows, the micro-batches to run them in, and their share of the batch."""
    leaves, devices = jax.tree.leaves(batch), count_devices(layout.mesh, layout.row_axes)
    rows = len(leaves[0]) // devices
    wanted = max(round(rows * fraction), 1)
    passes = math.ceil(wanted * microbatches / rows)
    taken = passes * math.ceil(wanted / passes)
    share, halvings = taken / rows, 0
    # Only declared code is known to take any number of tokens, along the second dimension.
    if not layout.undeclared and len(lengths := {x.shape[1:2] for x in leaves}) == 1:
        length = math.prod(lengths.pop())
        multiple = _TOKENS_MULTIPLE * count_devices(layout.mesh, layout.sequence_axes)
        while share / 2 >= fraction and length % (multiple << halvings + 1) == 0:
            share, halvings = share / 2, halvings + 1

    def cut(x: Array) -> Array:
        x = x.reshape(devices, rows, *x.shape[1:])[:, :taken].reshape(devices * taken, *x.shape[1:])
        return x[:, : x.shape[1] >> halvings] if halvings else x

    return jax.tree.map(cut, batch), passes, share
