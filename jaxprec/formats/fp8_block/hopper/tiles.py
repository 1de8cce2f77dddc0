"""The parameters of a GEMM kernel, and what they leave of an SM's shared memory."""

import dataclasses
from typing import Literal

from jaxprec.errors import InputError
from jaxprec.formats.fp8_block.hopper.layout import BLOCK
from jaxprec.programs.mosaic import LINE

CONSUMERS = 2
"""The warpgroups that multiply. Each has 64 of a tile's 128 rows."""
CONSUMER_ROWS = BLOCK // CONSUMERS

# Of the 227 KiB that a block may have, 1 KiB goes to barriers and 1 KiB to alignment.
_SHARED_BYTES = 225 * 1024


@dataclasses.dataclass(frozen=True)
class Tiles:
    """An SM computes 128 x `columns` of the output at a time, 128 products a step.

    Attributes:
      stages: The steps whose operands fit in shared memory at once.
      pair: The axis along which two SMs form a cluster and load their common operand once.
      band: Tiles go down this many blocks of rows before they go across, to reuse L2's contents.
    """

    columns: int = 256
    stages: int = 3
    pair: Literal["rows", "columns"] | None = "rows"
    band: int = 16

    def __post_init__(self) -> None:
        if self.columns not in (128, 256) or self.pair not in ("rows", "columns", None):
            raise InputError(
                f"A tile has 128 or 256 columns, and pairs by 'rows', 'columns' or None: {self}."
            )
        if self.stages < 2 or self.band < 2:
            raise InputError(f"A GEMM needs 2 or more stages, and a band of 2 or more: {self}.")

    @property
    def cluster(self) -> tuple[int, int]:
        return 1 + (self.pair == "rows"), 1 + (self.pair == "columns")

    def fitted(self, rows: int, columns: int) -> "Tiles":
        """Narrower and unpaired where an output of this shape would leave half the work empty."""
        width = self.columns if columns > BLOCK else BLOCK
        is_alone = rows <= BLOCK if self.pair == "rows" else columns <= width
        return dataclasses.replace(self, columns=width, pair=None if is_alone else self.pair)

    def output_slots(self, itemsize: int, *, column_scales: bool, ragged: bool) -> int:
        """How many pieces of its output each consumer can have on their way to global memory."""
        scales = BLOCK + 2 * self.columns * column_scales
        stage = (BLOCK + self.columns) * BLOCK + 4 * scales
        # A ragged edge takes a slot of its own.
        free = (_SHARED_BYTES - self.stages * stage) // (BLOCK * LINE) - ragged
        if free < 1:
            raise InputError(f"{self} does not fit in shared memory. Use fewer stages.")
        return min(free, self.columns * itemsize // LINE)
