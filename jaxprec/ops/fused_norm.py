"""Norms through Transformer Engine's cuDNN kernels, forward and backward."""

import jax.numpy as jnp
from jax import Array

from jaxprec.errors import InputError
from jaxprec.hardware import te
from jaxprec.ops.kernels import placement_obstacle
from jaxprec.programs.kernel_calls import NormCall, note_call


def cudnn_norm(
    x: Array, scale: Array, bias: Array | None, *, centre: bool, epsilon: float
) -> Array:
    """Over the last axis, with FP32 statistics. The kernels need `scale` in `x`'s dtype."""
    if reason := placement_obstacle(x):
        raise InputError(f'The norm kernel "cudnn" cannot run: {reason}. Choose "xla".')
    note_call(NormCall(x.dtype, x.shape[-1], centre))
    scale = scale.astype(x.dtype)
    if centre:
        bias = jnp.zeros_like(scale) if bias is None else bias.astype(x.dtype)
    rows, kind = x.reshape(-1, x.shape[-1]), "layernorm" if centre else "rmsnorm"
    return te.load("layernorm").layernorm(rows, scale, bias, kind, epsilon=epsilon).reshape(x.shape)
