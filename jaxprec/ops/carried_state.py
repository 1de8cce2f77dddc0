"""What Mamba-2's scan lacks on a shard of a sequence: the state from the shards before.

The recurrence is linear. So every device scans its own shard at once, from a state of zero and on
any kernel, and then adds what its tokens would have read of the state that enters.

The axis letters are those of `ops.chunked_scan`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.dtypes import is_narrow
from jaxprec.ops.chunked_scan import rounded_matmul
from jaxprec.ops.packing import document_starts
from jaxprec.parallel.context import ContextGroup

_LEAST_LOG_DECAY = -1024.0
"""Its exponential is zero in FP64 too. An infinite one would make a gradient NaN."""


def add_carried_state(
    y: Float[Array, "B T heads P"],
    x: Float[Array, "B T heads P"],
    dt: Float[Array, "B T heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    segment_ids: Int[Array, "B T"],
    group: ContextGroup,
) -> Float[Array, "B T heads P"]:
    """The whole sequence's scan, from `y`, which is that of this device's shard alone."""
    if not group.axes:
        return y
    starts = group.shard_sequence(document_starts(group.gather_sequence(segment_ids)))[..., None]
    log_decay = jnp.maximum(dt * a[None, None], _LEAST_LOG_DECAY)
    # Each is summed from its own end: as a difference of two sums, weak decays would be lost.
    after = lax.cumsum(jnp.pad(log_decay[:, 1:], ((0, 0), (0, 1), (0, 0))), 1, reverse=True)
    to_end = jnp.where(starts == starts[:, -1:], jnp.exp(after), 0)
    is_continued = starts < group.first_index(x.shape[1])
    from_before = jnp.where(is_continued, jnp.exp(lax.cumsum(log_decay, 1)), 0)
    entering = group.carried(_written(x, dt * to_end, b), from_before[:, -1])
    return _with_read(y, entering, from_before, c)


def _keeping_inputs(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Under any remat. One that keeps products would keep FP32 ones as large as x."""
    lean = jax.custom_vjp(fn)
    lean.defvjp(lambda *x: (fn(*x), x), lambda x, gradient: jax.vjp(fn, *x)[1](gradient))
    return lean


def _matmul_for(x: Array, wide: Any) -> Callable[[Array, Array], Array]:
    return functools.partial(rounded_matmul, x.dtype if is_narrow(x.dtype) else wide)


@_keeping_inputs
def _written(x: Array, weights: Float[Array, "B T heads"], b: Array) -> Float[Array, "B heads PN"]:
    wide = weights.dtype
    x_BTGP = (x.astype(wide) * weights[..., None]).reshape(*b.shape[:3], -1)
    state = _matmul_for(x, wide)(jnp.moveaxis(x_BTGP, 1, -1), b.astype(wide).swapaxes(1, 2))
    return state.reshape(len(x), x.shape[2], -1)


@_keeping_inputs
def _with_read(y: Array, state: Array, decay: Float[Array, "B T heads"], c: Array) -> Array:
    wide, (batch, _, groups, state_size) = decay.dtype, c.shape
    state_BGNP = state.reshape(batch, groups, -1, state_size).swapaxes(2, 3)
    read = _matmul_for(y, wide)(c.astype(wide).swapaxes(1, 2), state_BGNP).swapaxes(1, 2)
    return (y.astype(wide) + decay[..., None] * read.reshape(y.shape)).astype(y.dtype)
