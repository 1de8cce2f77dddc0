"""The experts' matmul."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxprec.errors import InputError
from jaxprec.matmul import Weight
from jaxprec.matmul.grouped import grouped_matmul
from jaxprec.ops.flops import note_flops
from jaxprec.ops.indices import as_indices
from jaxprec.ops.linear import backend_for
from jaxprec.parallel.explicit import dims_of, with_output
from jaxprec.policy import Matmul


def grouped_dot(
    x: Float[Array, "m k"],
    kernels: Float[Array, "groups k n"] | Weight,
    group_sizes: Int[Array, " groups"],
    matmul: Matmul = "native",
    *,
    preferred_element_type: DTypeLike | None = None,
) -> Float[Array, "m n"]:
    """As `lax.ragged_dot`: the first `group_sizes[0]` rows times `kernels[0]`, and so on.

    Kernels are rounded to `x`'s dtype, and their gradient is added in FP32. A group with no rows
    gets a gradient of exactly zero. Rows past the last group give zeros. A negative size leaves
    no row with a known group, so it makes the result and its gradients NaN.

    Example:
      >>> kernels = jnp.array([[[1.0]], [[5.0]], [[10.0]]])
      >>> grouped_dot(jnp.ones((4, 1)), kernels, jnp.array([1, 0, 2])).ravel().tolist()
      [1.0, 10.0, 10.0, 0.0]
    """
    x, given, group_sizes = jnp.asarray(x), group_sizes, jnp.asarray(group_sizes)
    kernels = kernels if isinstance(kernels, Weight) else jnp.asarray(kernels)
    fits = x.ndim == 2 and group_sizes.ndim == 1
    fits = fits and kernels.shape[:-1] == (len(group_sizes), x.shape[1])
    if not (fits and group_sizes.size):
        raise InputError(
            "grouped_dot takes shapes [m, k], [groups, k, n] and [groups], with one group or more, "
            f"not {x.shape}, {kernels.shape} and {group_sizes.shape}."
        )
    are_floats = all(jnp.issubdtype(operand.dtype, jnp.floating) for operand in (x, kernels))
    if not (are_floats and jnp.issubdtype(group_sizes.dtype, jnp.integer)):
        raise InputError(
            "grouped_dot takes float rows, float kernels and integer sizes, "
            f"not {x.dtype}, {kernels.dtype} and {group_sizes.dtype}."
        )
    note_flops(2 * x.size * kernels.shape[2], matmul)
    dtype = x.dtype if preferred_element_type is None else preferred_element_type
    product = functools.partial(grouped_matmul, backend=backend_for(matmul, x.dtype), dtype=dtype)
    sizes = as_indices("group_sizes", given)
    y = with_output(product, [dims_of(x)[0], ()], x, kernels, sizes)
    if jnp.issubdtype(group_sizes.dtype, jnp.unsignedinteger):
        return y
    return y * jnp.where((sizes < 0).any(), jnp.nan, 1).astype(y.dtype)
