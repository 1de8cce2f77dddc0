"""Blockwise FP8 on any device. The scales are powers of two, so every value is exact in BF16."""

import dataclasses
from typing import Any, ClassVar

from jax import Array

from jaxprec.formats.fp8_block.base import Fp8BlockBackend
from jaxprec.formats.fp8_block.definition import BLOCK
from jaxprec.formats.power_of_two import round_blocks
from jaxprec.matmul.backend import Role
from jaxprec.matmul.weight import Operand


@dataclasses.dataclass(frozen=True)
class Portable(Fp8BlockBackend):
    name: ClassVar[str] = "portable"
    block: ClassVar[int] = 1

    def quantize(
        self, x: Array, role: Role, *, rows: bool = True, columns: bool = True, **options: Any
    ) -> tuple[Operand, Operand]:
        # Bytes pay only where they are kept or sent; going through them takes twice as long.
        if options.get("stored"):
            return super().quantize(x, role, rows=rows, columns=columns)
        if role == "w":
            return (w := round_blocks(x, [0, 1], BLOCK)), w
        along_rows = round_blocks(x, [1], BLOCK) if rows else None
        return along_rows, round_blocks(x, [0], BLOCK) if columns else None
