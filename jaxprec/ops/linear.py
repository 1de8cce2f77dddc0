"""A dense layer's product, in the format that the layer asks for."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxprec import matmul as mm
from jaxprec.dtypes import wide_dtype
from jaxprec.errors import InputError, check_choice
from jaxprec.formats import FORMATS
from jaxprec.ops.flops import note_flops
from jaxprec.parallel.tensor import ONE_DEVICE, TensorGroup
from jaxprec.policy import MATMULS, Matmul
from jaxprec.programs.marked import is_marking

PRODUCT_NAME = "jaxprec_matmul"
"""What a remat policy calls the products, whatever the back end."""


def backend_for(matmul: Matmul, dtype: DTypeLike) -> mm.Backend:
    if isinstance(matmul, mm.Backend):  # The audit's probe.
        return matmul
    check_choice("matmul", matmul, MATMULS)
    return mm.Native(jnp.dtype(dtype)) if matmul == "native" else FORMATS[matmul].current_backend()


def linear(
    x: Float[Array, "*batch n_in"],
    kernel: Array | mm.Weight,
    bias: Array | None = None,
    *,
    dtype: DTypeLike,
    matmul: Matmul = "native",
    out_dtype: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Float[Array, "*batch n_out"]:
    """`x @ kernel + bias`, with operands in `dtype` and the result in `out_dtype` or `dtype`."""
    (y,) = split_linear(
        x, kernel, bias, kernel.shape[1:], dtype=dtype, matmul=matmul, out_dtype=out_dtype
    )
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def split_linear(
    x: Float[Array, "*batch n_in"],
    kernel: Array | mm.Weight,
    bias: Array | None,
    widths: Sequence[int],
    *,
    dtype: DTypeLike,
    matmul: Matmul = "native",
    out_dtype: DTypeLike | None = None,
    mean_factor: float = 1,
    summed_over: TensorGroup = ONE_DEVICE,
) -> list[Array]:
    """`linear`'s result in segments.

    Args:
      mean_factor: Multiplies the kernel's gradient only.
      summed_over: The devices that hold the other rows of a row-parallel kernel.
    """
    n_in, n_out = kernel.shape
    if x.shape[-1:] != (n_in,):
        raise InputError(f"This layer takes {n_in} features, but its input has shape {x.shape}.")
    if sum(widths) != n_out or (len(widths) > 1 and min(widths) < 1):
        raise InputError(f"The widths must be positive and add up to {n_out}, not {list(widths)}.")
    if not 0 < mean_factor <= 1:
        raise InputError(f"mean_factor must be above 0 and at most 1, not {mean_factor}.")
    backend, ends = backend_for(matmul, dtype), list(itertools.accumulate(widths))[:-1]
    out_dtype = jnp.dtype(dtype if out_dtype is None else out_dtype)
    x = x.astype(dtype)
    note_flops(2 * x.size * n_out, matmul)
    is_general = mm.splits_by_hand(backend) or is_marking(backend.stochastic)
    if isinstance(kernel, mm.Weight) or not is_general:
        rows = x.reshape(math.prod(x.shape[:-1]), n_in)
        segments = mm.split_matmul(rows, kernel, backend, out_dtype, widths, mean_factor)
        segments = [y.reshape(*x.shape[:-1], y.shape[1]) for y in segments]
    else:
        if mean_factor != 1:
            fixed = jax.lax.stop_gradient(kernel)
            kernel = fixed + (kernel - fixed) * mean_factor
        y = mm.dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())), backend, out_dtype)
        segments = jnp.split(y, ends, axis=-1) if ends else [y]
    segments = [summed_over.reduce_scatter_sequence(y) for y in segments]
    segments = checkpoint_name(segments, PRODUCT_NAME)
    if bias is None:
        return segments
    # The bias's gradient is a sum over every token, which must not run in BF16.
    wide = wide_dtype(out_dtype)
    biases = jnp.split(bias.astype(wide), ends) if ends else [bias.astype(wide)]
    return [
        (y.astype(wide) + lax.broadcast_to_rank(own, y.ndim)).astype(out_dtype)
        for y, own in zip(segments, biases, strict=True)
    ]
