"""Native MXFP8 on Blackwell, through Transformer Engine's GEMM.

Its quantizer takes the weights that are stored, and whatever ours cannot.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.formats.elements import bits_of
from jaxprec.formats.mxfp8 import fused
from jaxprec.formats.mxfp8.definition import Quantized
from jaxprec.formats.mxfp8.native import Fusing
from jaxprec.formats.mxfp8.te_grouped import Mxfp8Slabs
from jaxprec.formats.power_of_two import NAN_EXPONENT
from jaxprec.hardware.gpus import needs_blackwell
from jaxprec.hardware.te import load, missing
from jaxprec.matmul.backend import Contract, Role
from jaxprec.matmul.weight import Operand

_INFINITY_SCALE = 254


@dataclasses.dataclass(frozen=True)
class TransformerEngine(Fusing):
    name: ClassVar[str] = "te"

    def obstacle(self, device: Any) -> str | None:
        return needs_blackwell(device) or missing()

    def quantize(
        self, x: Array, role: Role, *, columns: bool = True, stored: bool = False, **_: Any
    ) -> tuple[Operand, Operand]:
        # Swizzled scales cannot be gathered as the elements are.
        if not stored and self.can_fuse(len(x), x.shape[1:]):
            return fused.quantize_map(None, [x], columns=columns)[:2]
        te = load()
        layouts = te.quantize.QuantizeLayout
        quantizer = te.quantize.QuantizerFactory.create(
            scaling_mode=te.quantize.ScalingMode.MXFP8_1D_SCALING,
            q_dtype=jnp.float8_e4m3fn,
            q_layout=layouts.ROWWISE_COLWISE if columns else layouts.ROWWISE,
        )
        tensor = te.cpp_extensions.quantize(x, quantizer=quantizer)
        if not columns:
            return _from_te(tensor), None
        return _from_te(tensor.rowwise_tensor), _from_te(tensor.colwise_tensor)

    def multiply(self, a: Quantized, b: Quantized, contract: Contract, dtype: DTypeLike) -> Array:
        # It swizzles the scales in plain JAX, and XLA cancels that against their unswizzling.
        operands, dims = (_to_te(a, dtype), _to_te(b, dtype)), ((contract[0],), (contract[1],))
        return load().cpp_extensions.gemm(*operands, contracting_dims=dims)

    def rescale(self, operand: Operand, factor: float) -> Operand | None:
        # Its JAX binding ignores the GEMM's alpha in MXFP8, but the scales can take a power of two.
        fraction, exponent = math.frexp(factor)
        if fraction != 0.5:
            return None
        scale = bits_of(operand.scale).astype(jnp.int32)
        scale = jnp.where(scale == NAN_EXPONENT, scale, jnp.maximum(scale + exponent - 1, 0))
        return dataclasses.replace(operand, scale=scale.astype(jnp.uint8).view(operand.scale.dtype))

    def slab_kernels(self) -> Mxfp8Slabs:
        return Mxfp8Slabs("twin" if fused.obstacle() else "kernel")


def _from_te(tensor: Any) -> Quantized:
    # The kernel saturates an infinity to 448 x 2^127, which a small factor would make finite.
    # No finite BF16 block gets that scale, so it can be turned into NaN.
    scale = bits_of(tensor.scale_inv)
    scale = jnp.where(scale == _INFINITY_SCALE, NAN_EXPONENT, scale)
    scale = lax.bitcast_convert_type(scale, jnp.float8_e8m0fnu)
    return Quantized(tensor.data, scale, axis=-2 if tensor.is_colwise else -1)


def _to_te(operand: Quantized, product_dtype: DTypeLike) -> Any:
    quantize = load().quantize
    return quantize.ScaledTensorFactory.create_1x(
        operand.data,
        operand.scale,
        scaling_mode=quantize.ScalingMode.MXFP8_1D_SCALING,
        dq_dtype=jnp.dtype(product_dtype),
        is_colwise=operand.axis == -2,
    )
