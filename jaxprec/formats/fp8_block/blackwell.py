"""Blockwise FP8 on Blackwell, whose MXFP8 GEMM gives it exactly when each scale is repeated."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.formats.bf16_grouped import elementwise
from jaxprec.formats.fp8_block.base import Fp8BlockBackend
from jaxprec.formats.fp8_block.definition import BLOCK, Quantized, quantize
from jaxprec.formats.mxfp8 import MXFP8
from jaxprec.formats.mxfp8 import definition as mx
from jaxprec.formats.mxfp8.swizzled import swizzle, tile_rows
from jaxprec.matmul.backend import Contract
from jaxprec.matmul.slabs import Slabs


@dataclasses.dataclass(frozen=True)
class _ThroughMxfp8(Fp8BlockBackend):
    """With the GEMM of MXFP8's back end of the same name."""

    custom_calls: ClassVar[bool] = True

    def obstacle(self, device: Any) -> str | None:
        return MXFP8.backends[self.name].obstacle(device)

    def gemm(self, a: Quantized, b: Quantized, contract: Contract, dtype: DTypeLike) -> Array:
        operands = _as_mxfp8(a, contract[0] - 2), _as_mxfp8(b, contract[1] - 2)
        return MXFP8.backends[self.name].gemm(*operands, contract, dtype)

    def rescale(self, operand: Quantized, factor: float) -> Quantized | None:
        is_exact = math.log2(factor).is_integer()
        return dataclasses.replace(operand, scale=operand.scale * factor) if is_exact else None


@dataclasses.dataclass(frozen=True)
class _Slabs:
    """`SlabKernels`. A slab is whole blocks, so XLA quantizes all the groups as one matrix."""

    def quantize(
        self,
        inputs: Sequence[Array],
        slabs: Slabs,
        fn: Callable | None = None,
        row_values: Sequence[Array] = (),
        **options: Any,
    ) -> tuple[Quantized, Quantized, Array | None]:
        x, sums = elementwise(inputs, fn, row_values, **options)
        return quantize(x, 1), quantize(x, 0), sums

    def quantize_stack(self, w: Array, **_: bool) -> tuple[Quantized]:
        return (quantize(w, role="w"),)

    def gemm(
        self, a: Quantized, b: Quantized, contract: Contract, slabs: Slabs, dtype: DTypeLike
    ) -> Array:
        def swizzled(operand: Quantized, dim: int) -> Any:
            whole, (*stack, rows, columns) = _as_mxfp8(operand, dim - 2), operand.data.shape
            ends = rows * jnp.arange(1, stack[0] + 1, dtype=jnp.int32) if stack else slabs.ends
            flat = jax.tree.map(lambda x: lax.collapse(x, 0, x.ndim - 1), whole)
            ordered = swizzle(flat, tile_rows((len(flat.data), columns), ends))
            return dataclasses.replace(ordered, data=operand.data)

        kernels: Any = MXFP8.backends["te"].slab_kernels()
        return kernels.gemm(*map(swizzled, (a, b), contract), contract, slabs, dtype)


@dataclasses.dataclass(frozen=True)
class TransformerEngine(_ThroughMxfp8):
    name: ClassVar[str] = "te"

    def slab_kernels(self) -> _Slabs:
        return _Slabs()


@dataclasses.dataclass(frozen=True)
class Xla(_ThroughMxfp8):
    name: ClassVar[str] = "xla"


def _as_mxfp8(operand: Quantized, contracted: int) -> mx.Quantized:
    scale = operand.exponents
    for axis in operand.axes:
        scale = jnp.repeat(scale, BLOCK // mx.BLOCK if axis == contracted else BLOCK, axis)
    scale = lax.bitcast_convert_type(scale, jnp.float8_e8m0fnu)
    return mx.Quantized(operand.data, scale, contracted)
