"""What Mamba-2's scan lacks on a shard of a sequence: the state from the shards before.

The recurrence is linear. So every device scans its own shard at once, from a state of zero and on
any kernel, and then adds what its tokens would have read of the state that enters.

The axis letters are those of `ops.chunked_scan`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.matmul.dot import rounded_dot, wide_dot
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
    written = _written(x, dt * to_end, b.astype(x.dtype))
    entering = group.carried(written.reshape(len(x), x.shape[2], -1), from_before[:, -1])
    return _with_read(y, entering.reshape(written.shape), from_before, c.astype(y.dtype))


# Autodiff would keep, and hand through memory, several FP32 arrays of x's size.
@jax.custom_vjp
def _written(x: Array, weights: Float[Array, "B T heads"], b: Array) -> Float[Array, "B G HP N"]:
    over_tokens = ((1,), (1,)), ((0, 2), (0, 2))
    return wide_dot(_weighted(x, weights, b), b, over_tokens).astype(weights.dtype)


def _written_backward(inputs: tuple[Array, ...], d_state: Array) -> tuple[Array, ...]:
    x, weights, b = inputs
    read = _times_state(b, d_state, 3).reshape(x.shape).astype(weights.dtype)
    dx, d_weights = read * weights[..., None], (read * x.astype(read.dtype)).sum(-1)
    return dx.astype(x.dtype), d_weights, _times_state(_weighted(x, weights, b), d_state, 2)


@jax.custom_vjp
def _with_read(y: Array, state: Array, decay: Float[Array, "B T heads"], c: Array) -> Array:
    read = _times_state(c, state, 3).reshape(y.shape).astype(decay.dtype)
    return (y.astype(decay.dtype) + decay[..., None] * read).astype(y.dtype)


def _read_backward(inputs: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
    state, decay, c = inputs
    _, d_decay, dc = _written_backward((dy, decay, c), state)
    return dy, _written(dy, decay, c), d_decay, dc


_written.defvjp(lambda *inputs: (_written(*inputs), inputs), _written_backward)
_with_read.defvjp(lambda y, *inputs: (_with_read(y, *inputs), inputs), _read_backward)


def _weighted(x: Array, weights: Array, b: Array) -> Float[Array, "B T G HP"]:
    return (x.astype(weights.dtype) * weights[..., None]).astype(x.dtype).reshape(*b.shape[:3], -1)


def _times_state(v: Float[Array, "B T G width"], state: Array, axis: int) -> Array:
    """Contracted with that axis of the state, in v's dtype."""
    dimensions = ((3,), (axis,)), ((0, 2), (0, 1))
    return rounded_dot(v, state.astype(v.dtype), dimensions, v.dtype).swapaxes(1, 2)
