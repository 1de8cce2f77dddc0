"""MXFP8 on any device. Every value that came from BF16 is exact in BF16, for the emulated GEMM."""

import dataclasses
from typing import Any, ClassVar

from jax import Array

from jaxprec.formats.mxfp8.definition import BLOCK, quantize
from jaxprec.formats.power_of_two import round_blocks
from jaxprec.matmul.backend import Quantizing, Role
from jaxprec.matmul.weight import Operand


@dataclasses.dataclass(frozen=True)
class Portable(Quantizing):
    name: ClassVar[str] = "portable"
    block: ClassVar[int] = BLOCK

    def quantize(
        self, x: Array, role: Role, *, rows: bool = True, columns: bool = True, **options: Any
    ) -> tuple[Operand, Operand]:
        def along(axis: int) -> Operand:
            # Bytes pay only where they are kept or sent; going through them takes twice as long.
            return quantize(x, axis) if options.get("stored") else round_blocks(x, [axis], BLOCK)

        return along(1) if rows else None, along(0) if columns else None
