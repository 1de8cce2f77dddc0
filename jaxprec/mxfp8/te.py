"""Native MXFP8 on Blackwell, through Transformer Engine's quantize and GEMM kernels."""

import dataclasses
import importlib
import importlib.util
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.mxfp8.base import Mxfp8Backend
from jaxprec.mxfp8.format import NAN_SCALE, Quantized

_BLACKWELL = 10
_INFINITY_SCALE = 254


def load() -> Any:
    """Import `transformer_engine.jax`."""
    jax.devices()  # This loads NCCL, which Transformer Engine does not find by itself.
    return importlib.import_module("transformer_engine.jax")


@dataclasses.dataclass(frozen=True)
class TransformerEngine(Mxfp8Backend):
    name: ClassVar[str] = "te"
    custom_calls: ClassVar[bool] = True

    def obstacle(self, device: Any) -> str | None:
        capability = str(getattr(device, "compute_capability", ""))
        major = capability.partition(".")[0]
        if not major.isdigit() or int(major) < _BLACKWELL:
            found = f"{device.device_kind} ({capability})" if capability else device.device_kind
            return f"it needs a Blackwell GPU (compute capability 10.0 or more), not {found}"
        if importlib.util.find_spec("transformer_engine") is None:
            return "Transformer Engine is not installed (it is jaxprec's `te` extra)"
        try:
            load()
        except (ImportError, OSError, RuntimeError) as error:
            return f"Transformer Engine does not load ({error})"
        return None

    def quantize_both_ways(
        self, x: Array, *, columns: bool, stored: bool
    ) -> tuple[Quantized, Quantized | None]:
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

    def gemm(
        self, a: Quantized, b: Quantized, contract: tuple[int, int], dtype: DTypeLike
    ) -> Array:
        dims = ((contract[0],), (contract[1],))
        return load().cpp_extensions.gemm(_to_te(a, dtype), _to_te(b, dtype), contracting_dims=dims)


def _from_te(tensor: Any) -> Quantized:
    # The kernel saturates an infinity to 448 x 2^127, which a small factor would make finite.
    # No finite BF16 block gets that scale, so it can be turned into NaN.
    scale = lax.bitcast_convert_type(tensor.scale_inv, jnp.uint8)
    scale = jnp.where(scale == _INFINITY_SCALE, NAN_SCALE, scale)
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
