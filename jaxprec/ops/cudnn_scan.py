"""Mamba-2's scan on Blackwell, through the fused kernels of cuDNN's front end.

The forward pass keeps no states: the backward call makes them again, in its workspace.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprec.hardware import cudnn_frontend
from jaxprec.ops.packing import document_positions
from jaxprec.programs.declared import declared_cost

_WIDTH, _STATE, _CHUNK = 64, 128, 128
# The kernels' matmuls, as multiply-adds for one token of one head. They repeat c b^T for each head.
_SCORES, _MIX, _WITH_STATE = _CHUNK * _STATE, _CHUNK * _WIDTH, _STATE * _WIDTH
_FORWARD = _SCORES + _MIX + 2 * _WITH_STATE
_BACKWARD = 3 * _SCORES + 2 * _MIX + 5 * _WITH_STATE


def obstacle(x: Any, b: Any) -> str | None:
    """Why the kernel cannot take arrays of these shapes and dtypes, or None."""
    if not x.dtype == b.dtype == jnp.bfloat16:
        return f"it takes bfloat16, not {x.dtype if x.dtype != jnp.bfloat16 else b.dtype}"
    if (x.shape[-1], b.shape[-1]) != (_WIDTH, _STATE):
        return (
            f"it needs heads of {_WIDTH} and a state of {_STATE}, "
            f"not {x.shape[-1]} and {b.shape[-1]}"
        )
    return cudnn_frontend.missing()


def fits(segment_ids: Array, documents: int) -> Array:
    """Whether no row has more documents, counting runs of padding."""
    return (document_positions(segment_ids) == 0).sum(1).max() <= documents


def scan(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    skip: Array,
    segment_ids: Array,
    *,
    documents: int,
) -> Array:
    """As `state_space_scan`. Where `fits` is false it stays in bounds, but joins documents."""
    # The kernel clamps dt with a maximum, which may turn a NaN into 0.
    skip = jnp.where(jnp.isnan(dt).any((0, 1)), jnp.nan, skip.astype(jnp.float32))
    tokens_x, dt, b, c = (v.reshape(-1, *v.shape[2:]) for v in (x, dt, b, c))
    return _scan(tokens_x, dt, a, b, c, boundaries(segment_ids, documents), skip).reshape(x.shape)


def boundaries(segment_ids: Array, documents: int) -> Array:
    """Where each document starts in the rows laid end to end, and then where the last ends.

    Each row has `documents` entries. Those that it does not need are empty documents at its end.
    """
    rows, length = segment_ids.shape
    number = jnp.cumsum(document_positions(segment_ids) == 0, axis=1, dtype=jnp.int32) - 1
    is_before = number[:, None] < jnp.arange(documents, dtype=jnp.int32)[None, :, None]
    starts = is_before.sum(-1, jnp.int32) + length * jnp.arange(rows, dtype=jnp.int32)[:, None]
    return jnp.pad(starts.ravel(), (0, 1), constant_values=rows * length)


@jax.custom_vjp
def _scan(*inputs: Array) -> Array:
    return _forward(*inputs)[0]


def _forward(*inputs: Array) -> tuple[Array, Any]:
    with _declared("cudnn_mamba2", inputs[0], _FORWARD):
        y, _, residual = cudnn_frontend.load().mamba2_fwd(
            *inputs[:-1], D=inputs[-1], dt_softplus=False
        )
    return y, residual


def _backward(residual: Any, dy: Array) -> tuple[Array | None, ...]:
    with _declared("cudnn_mamba2_backward", dy, _BACKWARD):
        found = cudnn_frontend.load().mamba2_bwd(residual, dy)
    return found.dx, found.ddt, found.da, found.db, found.dc, None, found.dd


_scan.defvjp(_forward, _backward)


def _declared(name: str, x: Array, multiply_adds: int) -> Any:
    """For one document. Each further one adds at most a chunk of padding."""
    padded = -(-len(x) // _CHUNK) * _CHUNK
    return declared_cost(name, bf16=2 * multiply_adds * padded * x.shape[1])
