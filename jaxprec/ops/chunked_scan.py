"""Mamba-2's scan in plain JAX: matmuls within a chunk, and a loop from one chunk to the next.

The matmuls take x's dtype and add in FP32. Decays, their sums and the carried state are FP32.
Only one chunk's decay matrices exist at a time, and the backward pass makes them again.

Axis letters: B batch, C chunks, L and S a chunk's tokens as readers and as writers, G groups,
H the heads of a group, P a head's width, N the state's.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.dtypes import is_narrow
from jaxprec.matmul.dot import wide_dot
from jaxprec.ops.packing import document_starts
from jaxprec.parallel.collectives import vary_together


def chunked_scan(
    x: Float[Array, "B T heads P"],
    dt: Float[Array, "B T heads"],
    a: Float[Array, " heads"],
    b: Float[Array, "B T G N"],
    c: Float[Array, "B T G N"],
    skip: Float[Array, " heads"],
    segment_ids: Int[Array, "B T"],
    chunk_size: int,
) -> Float[Array, "B T heads P"]:
    """As `ops.state_space.state_space_scan`. It is the twin of the fused kernels."""
    x, dt, a, b, c, skip, segment_ids = vary_together(x, dt, a, b, c, skip, segment_ids)
    (batch, length, heads, width), (groups, state_size) = x.shape, b.shape[2:]
    chunks = -(-length // chunk_size)
    size = -(-length // chunks)

    def chunked(v: Array) -> Array:
        v = jnp.pad(v, [(0, 0), (0, chunks * size - length)] + [(0, 0)] * (v.ndim - 2))
        return v.reshape(batch, chunks, size, *v.shape[2:]).swapaxes(0, 1)

    def by_group(v: Array) -> Array:
        return jnp.moveaxis(chunked(v.reshape(batch, length, groups, -1, *v.shape[3:])), 2, -1)

    # Where each token's document opens, counted from its chunk's first token.
    start_CBL = chunked(document_starts(segment_ids)) - size * jnp.arange(chunks)[:, None, None]
    writer, reader = jnp.arange(size)[None, None, :, None], jnp.arange(size)[None, None, None, :]
    # 1 where a writer comes before a reader in its document.
    earlier_CBSL = ((start_CBL[:, :, None] <= writer) & (writer < reader)).astype(dt.dtype)
    parts_CBGHS = _coarse_and_fine(by_group(dt * a[None, None]))
    # XLA:CPU would convert a narrow result of the loop as a whole in each iteration.
    dtype, (x, b, c) = x.dtype, (v.astype(dt.dtype) for v in (x, b, c))
    b_CBGSN, c_CBGNL = chunked(b).swapaxes(2, 3), jnp.moveaxis(chunked(c), 2, -1)
    inputs = by_group(x), by_group(dt), b_CBGSN, c_CBGNL, *parts_CBGHS, earlier_CBSL, start_CBL < 0
    skip = skip.astype(dt.dtype).reshape(1, groups, -1, 1, 1)
    step = jax.checkpoint(
        lambda state, chunk: _chunk(dtype, skip, state, *chunk), prevent_cse=False
    )
    state = jnp.zeros_like(dt, shape=(batch, groups, heads // groups, width, state_size))
    _, y_CBGHPL = lax.scan(step, state, inputs)
    y = y_CBGHPL.transpose(1, 0, 5, 2, 3, 4).reshape(batch, chunks * size, heads, width)
    return y[:, :length].astype(dtype)


def _chunk(
    dtype: Any,
    skip: Array,
    state_BGHPN: Array,
    x_BGHPS: Array,
    dt_BGHS: Array,
    b_BGSN: Array,
    c_BGNL: Array,
    coarse: Array,
    fine: Array,
    earlier_BSL: Array,
    is_continued_BL: Array,
) -> tuple[Array, Array]:
    """The state after a chunk, and its y. `coarse + fine` are its tokens' log decays."""
    matmul = functools.partial(_matmul, dtype if is_narrow(dtype) else dt_BGHS.dtype)

    def for_all_heads(v_BGHPK: Array, shared_BGKM: Array) -> Array:
        rows = v_BGHPK.reshape(*v_BGHPK.shape[:2], -1, v_BGHPK.shape[-1])
        return matmul(rows, shared_BGKM).reshape(*v_BGHPK.shape[:-1], -1)

    sees_BSL = earlier_BSL + jnp.eye(earlier_BSL.shape[-1], dtype=earlier_BSL.dtype)[None]
    # Summed within each document, so that none changes the rounding of the next. And summed here:
    # XLA:CPU does not vectorize the decays if it fuses them with the loop's slices.
    coarse, fine = (
        jnp.einsum("bghs,bsl->bghl", part, sees_BSL, precision="highest") for part in (coarse, fine)
    )
    overlap_BGSL = matmul(b_BGSN, c_BGNL) * sees_BSL[:, None]
    weights_BGHSL = overlap_BGSL[:, :, None] * _decays(coarse, fine, earlier_BSL)
    to_end = _decays(coarse, fine, earlier_BSL[..., -1:])[..., 0] * sees_BSL[:, None, None, :, -1]
    from_before = jnp.where(is_continued_BL[:, None, None], jnp.exp(coarse + fine), 0)[..., None, :]

    y = matmul(x_BGHPS * dt_BGHS[..., None, :], weights_BGHSL) + skip * x_BGHPS
    y += from_before * for_all_heads(state_BGHPN, c_BGNL)
    written = for_all_heads(x_BGHPS * (dt_BGHS * to_end)[..., None, :], b_BGSN)
    return from_before[..., -1:] * state_BGHPN + written, y


def _decays(coarse: Array, fine: Array, earlier_BSL: Array) -> Array:
    """From each token of a chunk to each later one among its last L, and 1 elsewhere."""
    gaps = [v[..., None, -earlier_BSL.shape[-1] :] - v[..., None] for v in (coarse, fine)]
    # A token's decay to itself is a constant 1. As a gap, its large gradient would be added and
    # subtracted again, and leave its rounding error among the small ones.
    return jnp.exp((gaps[0] + gaps[1]) * earlier_BSL[:, None, None])


def _coarse_and_fine(log_decay: Array) -> tuple[Array, Array]:
    """Two parts that add up to it: one whose sums over a chunk are exact, and a small rest.

    A decay is the difference of two running sums. One strong decay would otherwise make both so
    large that the weak ones after it were rounded away.
    """
    info = jnp.finfo(log_decay.dtype)
    # The exponential of anything below is zero.
    floor = 2.0 ** math.ceil(math.log2(-math.log(info.tiny)))
    log_decay = jnp.where(log_decay < -floor, -floor, log_decay)
    unit = floor * 2.0 ** (math.ceil(math.log2(log_decay.shape[-1])) - info.nmant - 1)
    coarse = lax.stop_gradient(jnp.round(log_decay / unit) * unit)
    return coarse, log_decay - coarse


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(dtype: Any, a: Array, b: Array) -> Array:
    """Of wide values, with operands rounded to `dtype` in both passes and no result rounded."""
    return _contract(dtype, a, -1, b, -2)


def _matmul_backward(dtype: Any, operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    a, b = operands
    return _contract(dtype, dy, -1, b, -1), _contract(dtype, a, -2, dy, -2)


_matmul.defvjp(lambda dtype, a, b: (_matmul(dtype, a, b), (a, b)), _matmul_backward)


def _contract(dtype: Any, a: Array, a_axis: int, b: Array, b_axis: int) -> Array:
    batch = tuple(range(a.ndim - 2))
    dimensions = ((a.ndim + a_axis,), (b.ndim + b_axis,)), (batch, batch)
    return wide_dot(a.astype(dtype), b.astype(dtype), dimensions)
