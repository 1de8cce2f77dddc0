"""What XLA computes around the kernels: a few FP32 numbers for each token of each head.

Arrays are [chunks, heads, tokens]; a table has an axis of rows before the tokens.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxprec.ops.hopper_scan.tiles import CHUNK

# The rows of the table that the kernels read. COARSE + FINE is the running sum of the decays' base
# 2 logarithms. The decay FROM_START of the chunk includes the token's own; that TO_END does not.
COARSE, FINE, DT, FROM_START, TO_END = range(5)

# The rows of the table that the gradient kernel writes, with S the state that enters a chunk and dS
# the gradient of the one that leaves it:
#   READ      dy[t] S c[t]
#   WRITTEN   x[t] dS b[t]
#   KEPT      dS S, summed along each of its rows
#   DIRECT    dt[t]'s gradient as a factor of x[t], from the chunk's own tokens
#   CROSSING  a log decay's gradient, from the chunk's pairs of tokens that it lies between
#   SKIPPED   dy[t] x[t]
READ, WRITTEN, KEPT, DIRECT, CROSSING, SKIPPED = SUMS = range(6)

# In FP32, 2 to the power of minus this is zero.
_FLOOR = 256.0
# The smallest steps in which a chunk's sums have no more than FP32's 24 bits.
_COARSE_STEP = _FLOOR * CHUNK * 2.0**-24
_FINE_STEP = _COARSE_STEP / 2 * CHUNK * 2.0**-24


def decay_table(dt: Array, a: Array, opens: Array) -> Array:
    """`opens` marks each document's first token, whose decay is zero.

    A decay is the difference of two running sums, and one strong decay would make both so large
    that the weak ones after it were rounded away. So each logarithm is split in two parts whose
    sums are exact. Then no document changes the rounding of the next either.
    """
    logs = jnp.maximum(dt * (a * math.log2(math.e))[None, :, None], -_FLOOR)
    logs = jnp.where(opens[:, None], -_FLOOR, logs)
    coarse = jnp.round(logs / _COARSE_STEP) * _COARSE_STEP
    fine = jnp.round((logs - coarse) / _FINE_STEP) * _FINE_STEP
    coarse, fine = lax.cumsum(coarse, 2), lax.cumsum(fine, 2)
    to_end = (coarse[..., -1:] - coarse) + (fine[..., -1:] - fine)
    return jnp.stack([coarse, fine, dt, jnp.exp2(coarse + fine), jnp.exp2(to_end)], 2)


def table_gradients(table: Array, sums: Array, a: Array) -> tuple[Array, Array, Array]:
    """Those of dt, `a` and the skip.

    Every term of a log decay's gradient has that decay as a factor. The usual difference of two
    running sums would leave a strong decay with its neighbours' rounding error, times its large dt.
    """
    dt, from_start = table[:, :, DT], table[:, :, FROM_START]
    written = table[:, :, TO_END] * sums[:, :, WRITTEN]
    written_before = jnp.pad((dt * written)[..., :-1], [(0, 0), (0, 0), (1, 0)])
    d_logs = (
        sums[:, :, CROSSING]
        + lax.cumsum(from_start * sums[:, :, READ], 2, reverse=True)
        + lax.cumsum(written_before, 2)
        + from_start[..., -1:] * sums[:, :, KEPT].sum(2, keepdims=True)
    )
    d_dt = sums[:, :, DIRECT] + written + a[None, :, None] * d_logs
    return d_dt, (dt * d_logs).sum((0, 2)), sums[:, :, SKIPPED].sum((0, 2))
