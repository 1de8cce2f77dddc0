"""The scan and its gradient, from the kernels."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxprec.dtypes import require_wide
from jaxprec.errors import InputError
from jaxprec.ops.hopper_scan.decays import decay_table, table_gradients
from jaxprec.ops.hopper_scan.gradients import gradients
from jaxprec.ops.hopper_scan.recurrence import recur
from jaxprec.ops.hopper_scan.tiles import CHUNK, Tiles, obstacle
from jaxprec.parallel.collectives import vary_together


def scan(
    x: Float[Array, "B T heads P"],
    dt: Float[Array, "B T heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    skip: Float[Array, " heads"],
    segment_ids: Int[Array, "B T"],
    *,
    tiles: Tiles | None = None,
    interpret: bool = False,
) -> Float[Array, "B T heads P"]:
    """y in BF16, for one device's arrays. The state starts at zero in each packed document.

        state[t] = exp(dt[t] a) state[t - 1] + dt[t] x[t] b[t]^T    y[t] = state[t] c[t] + skip x[t]

    Args:
      interpret: Run the kernels on the CPU, in Pallas's interpreter, which looks for races.
    """
    if reason := obstacle(x, b, interpret=interpret) or obstacle(x, c):
        raise InputError(f"The Hopper scan cannot run: {reason}. Use the plain scan.")
    require_wide("A state-space layer's time step", dt)
    require_wide("A state-space layer's decay rate", a)
    batch, length, heads = dt.shape
    chunks = batch * -(-length // CHUNK)

    def padded(v: Array) -> Array:
        return jnp.pad(v, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * (v.ndim - 2))

    opens = padded(segment_ids != jnp.roll(segment_ids, 1, axis=1)).reshape(chunks, CHUNK)
    dt, a, skip = (v.astype(jnp.float32) for v in (dt, a, skip))
    dt = padded(dt).reshape(chunks, CHUNK, heads).swapaxes(1, 2)
    operands = vary_together(padded(x), dt, a, padded(b), padded(c), skip, opens)
    return _scan(tiles or Tiles(), interpret, *operands)[:, :length]


def _forward(
    tiles: Tiles, interpret: bool, *operands: Array, keep_states: bool = True
) -> tuple[Array, tuple[Array, ...]]:
    x, dt, a, b, c, skip, opens = operands
    table = decay_table(dt, a, opens)
    run = functools.partial(recur, tiles=tiles, interpret=interpret)
    y, *states = run(x, b, c, table, skip, reverse=False, keep_states=keep_states)
    return y, (x, a, b, c, skip, table, *states)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(tiles: Tiles, interpret: bool, *operands: Array) -> Array:
    return _forward(tiles, interpret, *operands, keep_states=False)[0]


def _backward(
    tiles: Tiles, interpret: bool, residuals: tuple[Array, ...], dy: Array
) -> tuple[Array | None, ...]:
    x, a, b, c, skip, table, states = residuals
    dx, d_states = recur(
        dy, c, b, table, skip, reverse=True, keep_states=True, tiles=tiles, interpret=interpret
    )
    db, dc, sums = gradients(x, dy, b, c, states, d_states, table, tiles=tiles, interpret=interpret)
    d_dt, da, d_skip = table_gradients(table, sums, a)
    return dx, d_dt, da, db, dc, d_skip, None


# Under `checkpoint`, the first of the two forward passes then writes no states.
_scan.defvjp(_forward, _backward, optimize_remat=True)
