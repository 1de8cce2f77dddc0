"""Norms that compute in FP32 from end to end, and narrow only their result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.errors import InputError
from jaxprec.nn.flax_options import Overridden, is_complex, layer_dtype, refuse_own_hooks
from jaxprec.ops.fused_norm import cudnn_norm
from jaxprec.ops.kernels import current_kernels
from jaxprec.ops.norm import normalize
from jaxprec.programs.marks import settled


def _is_per_token(norm: Any) -> bool:
    return norm.axis_name is None and all(
        x in (-1, (-1,)) for x in (norm.reduction_axes, norm.feature_axes)
    )


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm` that narrows neither its input nor its scale before use."""

    sequence_parallel = property(_is_per_token)

    def __init__(self, num_features: int, *, rngs: nnx.Rngs, **flax_options: Any):
        super().__init__(num_features, rngs=rngs, **flax_options)
        refuse_own_hooks(self, "nn.RMSNorm", "nnx.RMSNorm")

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        return _apply(self, x, mask, None, centre=False)


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm` that always centres before it squares, whatever `use_fast_variance` says."""

    sequence_parallel = property(_is_per_token)

    def __init__(self, num_features: int, *, rngs: nnx.Rngs, **flax_options: Any):
        super().__init__(num_features, rngs=rngs, **flax_options)
        refuse_own_hooks(self, "nn.LayerNorm", "nnx.LayerNorm")

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return _apply(self, x, mask, None if self.bias is None else self.bias[...], centre=True)


@settled()
def _apply(
    norm: RMSNorm | LayerNorm, x: Array, mask: Array | None, bias: Array | None, *, centre: bool
) -> Array:
    x, scale = jnp.asarray(x), None if norm.scale is None else norm.scale[...]
    dtype = layer_dtype(norm.dtype, x, scale, bias)
    if norm.feature_axes not in (-1, (-1,)) or norm.axis_name is not None or is_complex(dtype):
        flax_class = nnx.LayerNorm if centre else nnx.RMSNorm
        view: Any = Overridden(norm, dtype=wide_dtype(dtype), use_fast_variance=False)
        with jax.numpy_dtype_promotion("standard"):
            return flax_class.__call__(view, x, mask=mask).astype(dtype)
    if x.shape[-1:] != (norm.num_features,) and not (scale is None and bias is None):
        raise InputError(
            f"This norm takes {norm.num_features} features, but its input has shape {x.shape}."
        )
    if current_kernels().norm == "cudnn":
        if scale is None or mask is not None or norm.reduction_axes not in (-1, (-1,)):
            raise InputError(
                'The norm kernel "cudnn" needs a scale, no mask, and the last axis. Choose "xla".'
            )
        x = x.astype(layer_dtype(None, x, jnp.empty(0, dtype)))
        return cudnn_norm(x, scale, bias, centre=centre, epsilon=norm.epsilon).astype(dtype)
    axes = np.atleast_1d(norm.reduction_axes).tolist()
    return normalize(
        x,
        scale,
        bias,
        centre=centre,
        epsilon=norm.epsilon,
        dtype=dtype,
        axes=sorted({axis + x.ndim if axis < 0 else axis for axis in axes}),
        mask=mask,
    )


def promote_wide(operands: tuple, *, dtype: DTypeLike) -> tuple:
    """A `promote_dtype` for Flax's norms. Theirs narrows the input and the running statistics."""
    if is_complex(layer_dtype(dtype, *operands)):
        raise InputError(
            f"A norm in {jnp.dtype(dtype)} would drop the imaginary part of its input. Build it "
            "with dtype=jnp.complex64, and a policy leaves it alone."
        )
    return tuple(None if x is None else jnp.asarray(x, wide_dtype(dtype)) for x in operands)
