"""Blockwise FP8 on Hopper, through our own kernels.

They are imported when first used, since Pallas is slow to import.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.formats.fp8_block.base import Fp8BlockBackend
from jaxprec.formats.fp8_block.definition import Quantized
from jaxprec.formats.fp8_block.hopper.layout import Blocks, row_blocks
from jaxprec.hardware.gpus import describe_device, gpu_generation
from jaxprec.matmul.backend import Contract, Groups, Role
from jaxprec.matmul.weight import Operand

OLDEST_JAX = 0, 11, 2


@dataclasses.dataclass(frozen=True)
class Mosaic(Fp8BlockBackend):
    """Weights keep the format's plain layout, and XLA quantizes them. x and dy become `Blocks`."""

    name: ClassVar[str] = "mosaic"
    custom_calls: ClassVar[bool] = True

    interpret: bool = False
    """Run the kernels on the CPU, in Pallas's interpreter, which looks for races."""

    def obstacle(self, device: Any) -> str | None:
        if not self.interpret and gpu_generation(device) != 9:
            return f"it needs a Hopper GPU (compute capability 9.0), not {describe_device(device)}"
        if jax.__version_info__ < OLDEST_JAX:
            return f"it needs jax {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
        return None

    def quantize(
        self, x: Array, role: Role, *, rows: bool = True, columns: bool = True, **_: Any
    ) -> tuple[Operand, Operand]:
        from jaxprec.formats.fp8_block.hopper.quantizer import quantize

        if role == "w":
            return super().quantize(x, role)
        return quantize([x], rows=rows, columns=columns, interpret=self.interpret)

    def quantize_joined(self, segments: Sequence[Array]) -> tuple[Operand, Operand]:
        from jaxprec.formats.fp8_block.hopper.quantizer import quantize

        return quantize(list(segments), interpret=self.interpret)

    def gemm(self, a: Operand, b: Operand, contract: Contract, dtype: DTypeLike) -> Array:
        from jaxprec.formats.fp8_block.hopper.gemms import gemm, gemm_dw

        if contract == (0, 0):
            return gemm_dw(a, b, dtype, interpret=self.interpret)
        w = _transposed(b) if contract == (1, 0) else (b.data, b.scale)
        return gemm(a, *w, dtype, interpret=self.interpret)

    def rescale(self, operand: Blocks, factor: float) -> Blocks:
        return operand._replace(scale=operand.scale * factor)

    def grouped_forward(
        self, x: Array, w: Quantized, groups: Groups, dtype: DTypeLike
    ) -> tuple[Array, Blocks]:
        from jaxprec.formats.fp8_block.hopper.gemms import grouped_gemm
        from jaxprec.formats.fp8_block.hopper.quantizer import quantize

        blocks = row_blocks(groups.ends, len(x))
        x_rows, x_columns = quantize([x], blocks, interpret=self.interpret)
        y = grouped_gemm(x_rows, *_transposed(w), blocks, len(x), dtype, interpret=self.interpret)
        return y, x_columns

    def grouped_backward(
        self,
        residual: Blocks,
        w: Quantized,
        dy: Array,
        groups: Groups,
        dx_dtype: DTypeLike,
        dw_dtype: DTypeLike,
    ) -> tuple[Array, Array]:
        from jaxprec.formats.fp8_block.hopper.gemms import grouped_gemm, grouped_gemm_dw
        from jaxprec.formats.fp8_block.hopper.quantizer import quantize

        blocks, rows, interpret = row_blocks(groups.ends, len(dy)), len(dy), self.interpret
        dy_rows, dy_columns = quantize([dy], blocks, interpret=interpret)
        return (
            grouped_gemm(dy_rows, w.data, w.scale, blocks, rows, dx_dtype, interpret=interpret),
            grouped_gemm_dw(residual, dy_columns, blocks, rows, dw_dtype, interpret=interpret),
        )


def _transposed(w: Quantized) -> tuple[Array, Array]:
    # FP8 `wgmma` cannot transpose an operand, so y costs one more pass over the weight's bytes.
    return jnp.swapaxes(w.data, -1, -2), jnp.swapaxes(w.scale, -1, -2)
