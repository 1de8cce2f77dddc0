"""A dense layer's product, in the format that the layer asks for."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxprec import matmul as mm
from jaxprec.errors import InputError, check_choice
from jaxprec.mxfp8.selection import current_backend
from jaxprec.ops.shapes import with_rank
from jaxprec.policy import MATMULS, Matmul, wide_dtype

PRODUCT_NAME = "jaxprec_matmul"
"""What a remat policy calls the products, whatever the back end."""


def backend_for(matmul: Matmul, dtype: DTypeLike) -> mm.Backend:
    check_choice("matmul", matmul, MATMULS)
    return current_backend() if matmul == "mxfp8" else mm.Native(jnp.dtype(dtype))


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
    n_in, n_out = kernel.shape
    if x.shape[-1:] != (n_in,):
        raise InputError(f"This layer takes {n_in} features, but its input has shape {x.shape}.")
    backend = backend_for(matmul, dtype)
    out_dtype = jnp.dtype(dtype if out_dtype is None else out_dtype)
    x = x.astype(dtype)
    if isinstance(kernel, mm.Weight):
        y = mm.matmul(x.reshape(math.prod(x.shape[:-1]), n_in), kernel, backend, out_dtype)
        y = y.reshape(*x.shape[:-1], n_out)
    else:
        y = mm.dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())), backend, out_dtype)
    y = checkpoint_name(y, PRODUCT_NAME)
    if bias is not None:
        # The bias's gradient is a sum over every token, which must not run in BF16.
        wide = wide_dtype(out_dtype)
        y = (y.astype(wide) + with_rank(bias.astype(wide), y.ndim)).astype(out_dtype)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
