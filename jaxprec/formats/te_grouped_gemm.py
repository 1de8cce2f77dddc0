"""Transformer Engine's call to cuBLAS's grouped GEMM, which reads the groups' sizes on the device.

Its public function wants scales in buffers of its own sizes, which would cost a copy, so this binds
the primitive beneath it. It multiplies only the rows that are in a group, and writes no others.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.hardware.te import load
from jaxprec.matmul.backend import Contract
from jaxprec.matmul.slabs import Slabs
from jaxprec.programs.declared import declared_cost


def grouped_gemm(
    a: Array,
    b: Array,
    slabs: Slabs,
    contract: Contract,
    dtype: DTypeLike,
    scales: tuple[Array, Array] | None = None,
) -> Array:
    """As `SlabKernels.gemm`. Operands are BF16, or MXFP8 with `scales` in the GEMM's own order."""
    theirs, modes = load("cpp_extensions.gemm"), load("quantize").ScalingMode
    sizes, none, groups = slabs.sizes, jnp.zeros(0, jnp.int32), len(slabs.counts)
    is_dw, n = contract == (0, 0), b.shape[-1 - contract[1]]
    a_scale, b_scale = scales or (jnp.zeros(0, jnp.float32),) * 2
    # Hopper takes one alpha and one beta for all groups, and Blackwell one for each.
    alpha = jnp.ones(groups if theirs.get_min_device_compute_capability() >= 100 else 1, "float32")
    flops = {"fp8" if scales else "bf16": 2 * slabs.even_slots * a.shape[1] * n}
    with declared_cost("grouped_gemm", **flops):
        product, *_ = theirs.GroupedGemmPrimitive.inner_primitive.bind(
            *(a, a_scale.ravel(), b, b_scale.ravel()),
            jnp.zeros((), jnp.float32),  # No bias.
            *(sizes, none),  # The ragged dimensions of a, of b and of the product.
            *(sizes if is_dw else none, none),
            *(none if is_dw else sizes, none),
            *(alpha, jnp.zeros_like(alpha)),
            lhs_is_trans=is_dw,
            rhs_is_trans=contract == (1, 1),
            scaling_mode=modes.MXFP8_1D_SCALING.value if scales else modes.NO_SCALING.value,
            out_dtype=jnp.dtype(dtype if dtype == jnp.bfloat16 else jnp.float32),
            out_shape=(groups, a.shape[1], n) if is_dw else (len(a), n),
            has_bias=False,
            use_async_d2h_group_sizes=False,
            use_v2_ffi=True,
            lhs_axis_boundary=1,
            rhs_axis_boundary=b.ndim - 1,
            lhs_left_size=len(a),
            lhs_right_size=a.shape[1],
            rhs_left_size=math.prod(b.shape[:-1]),
            rhs_right_size=b.shape[-1],
        )
    return product.astype(dtype)
