"""MXFP8 on any device: the quantized values, through a BF16 dot that accumulates in FP32.

Every MXFP8 value that came from BF16 is exact in BF16, so only the order of the additions differs
from native hardware.
"""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.formats.mxfp8.definition import BLOCK, Quantized, quantize
from jaxprec.formats.power_of_two import round_blocks
from jaxprec.matmul.backend import Contract, Native, Quantizing, Role
from jaxprec.matmul.weight import Operand


@dataclasses.dataclass(frozen=True)
class Portable(Quantizing):
    name: ClassVar[str] = "portable"
    block: ClassVar[int] = BLOCK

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
        def along(axis: int) -> Operand:
            # Bytes pay only where they are kept or sent; going through them takes twice as long.
            return quantize(x, axis) if stored else round_blocks(x, [axis], BLOCK)

        return along(1) if rows else None, along(0) if columns else None

    def gemm(self, a: Operand, b: Operand, contract: Contract, dtype: DTypeLike) -> Array:
        a, b = (x.dequantize(jnp.bfloat16) if isinstance(x, Quantized) else x for x in (a, b))
        return Native().gemm(a, b, contract, dtype)
