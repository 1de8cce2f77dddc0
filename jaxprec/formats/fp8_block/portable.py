"""Blockwise FP8 on any device: the quantized values, through a BF16 dot that adds in FP32.

The scales are powers of two, so every value is exact in BF16, and only the order of the additions
differs from native hardware.
"""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.formats.fp8_block.base import Fp8BlockBackend
from jaxprec.formats.fp8_block.definition import BLOCK, Quantized
from jaxprec.formats.power_of_two import round_blocks
from jaxprec.matmul.backend import Contract, Native, Role
from jaxprec.matmul.weight import Operand


@dataclasses.dataclass(frozen=True)
class Portable(Fp8BlockBackend):
    name: ClassVar[str] = "portable"
    block: ClassVar[int] = 1

    def quantize(
        self,
        x: Array,
        role: Role,
        *,
        rows: bool = True,
        columns: bool = True,
        stored: bool = False,
        **_: Any,
    ) -> tuple[Operand, Operand]:
        # Bytes pay only where they are kept or sent; going through them takes twice as long.
        if stored:
            return super().quantize(x, role, rows=rows, columns=columns)
        if role == "w":
            return (w := round_blocks(x, [0, 1], BLOCK)), w
        along_rows = round_blocks(x, [1], BLOCK) if rows else None
        return along_rows, round_blocks(x, [0], BLOCK) if columns else None

    def gemm(self, a: Operand, b: Operand, contract: Contract, dtype: DTypeLike) -> Array:
        a, b = (x.dequantize(jnp.bfloat16) if isinstance(x, Quantized) else x for x in (a, b))
        return Native().gemm(a, b, contract, dtype)
