"""The dot under every matmul of ours: operands as they are, and products added in FP32."""

import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.parallel.mesh import split_axes

_FILLS_A_GPU = 2**22
"""For a result with fewer elements, the contraction may be split among idle cores."""


def rounded_dot(a: Array, b: Array, dimensions: lax.DotDimensionNumbers, dtype: DTypeLike) -> Array:
    """`wide_dot`, rounded once to `dtype`. On a GPU, a large GEMM does that as it writes."""

    def afterwards(a: Array, b: Array) -> Array:
        return wide_dot(a, b, dimensions).astype(dtype)

    def as_it_writes(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, dimensions, lax.Precision.DEFAULT, dtype)

    (left, right), (_, batch) = dimensions
    sizes = [size for dim, size in enumerate(a.shape) if dim not in left]
    sizes += [size for dim, size in enumerate(b.shape) if dim not in (*right, *batch)]
    if not (a.dtype == dtype == jnp.bfloat16) or may_be_added_up(math.prod(sizes)):
        return afterwards(a, b)
    return lax.platform_dependent(a, b, cuda=as_it_writes, default=afterwards)


def may_be_added_up(elements: int) -> bool:
    """Whether XLA may split a dot with so large a result, and add partial sums in its dtype."""
    if elements <= _FILLS_A_GPU:
        return True
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.default_backend() == "gpu" and jax.device_count() > 1
    return bool(split_axes(mesh, mesh.auto_axes))


def wide_dot(a: Array, b: Array, dimensions: lax.DotDimensionNumbers) -> Array:
    """`lax.dot_general` of two arrays of one dtype, accumulated and returned in FP32 or wider."""
    wide = wide_dtype(a.dtype)

    def direct(a: Array, b: Array) -> Array:
        # On a GPU, the default would make FP32 into TF32.
        precision = lax.Precision.DEFAULT if is_narrow(a.dtype) else lax.Precision.HIGHEST
        return lax.dot_general(a, b, dimensions, precision, wide)

    def widened(a: Array, b: Array) -> Array:
        return direct(a.astype(wide), b.astype(wide))

    if a.dtype != jnp.bfloat16 or not _emulates_bf16():
        return direct(a, b)
    # The products are the same, and XLA's FP32 kernel is a third faster than its emulation.
    return lax.platform_dependent(a, b, cpu=widened, default=direct)


@functools.cache
def _emulates_bf16() -> bool:
    """Whether JAX runs on an x86 CPU with no BF16 instructions."""
    info = Path("/proc/cpuinfo")
    flags = info.read_text() if jax.default_backend() == "cpu" and info.exists() else ""
    return "sse2" in flags and "bf16" not in flags
