"""What the back ends for Blackwell share: the uses of our fused quantizer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

from jax import Array

from jaxprec.formats.mxfp8 import fused
from jaxprec.formats.mxfp8.definition import BLOCK, Quantized
from jaxprec.formats.mxfp8.swizzled import Swizzled
from jaxprec.matmul.activations import Activation
from jaxprec.matmul.backend import Quantizing
from jaxprec.matmul.weight import Operand


@dataclasses.dataclass(frozen=True)
class Fusing(Quantizing):
    """Where the kernel cannot run, each step is a pass of its own. The bytes are the same."""

    block: ClassVar[int] = BLOCK
    custom_calls: ClassVar[bool] = True

    def can_fuse(self, rows: int, widths: Sequence[int]) -> bool:
        return fused.obstacle() is None and fused.fits(rows, widths)

    def quantize_joined(self, segments: Sequence[Array]) -> tuple[Operand, Operand]:
        if self.can_fuse(len(segments[0]), [x.shape[1] for x in segments]):
            return fused.quantize_map(None, segments)[:2]
        return super().quantize_joined(segments)

    def quantize_activated(self, activation: Activation, h: Array) -> tuple[Operand, Operand]:
        width = h.shape[1] // activation.inputs
        return fused.quantize_map(_as_segments(activation), [h], width=width)[:2]

    def quantize_activated_gradient(
        self, activation: Activation, h: Array, dy: Array
    ) -> tuple[Operand, Operand]:
        return fused.quantize_map(activation.backward, [h, dy], width=dy.shape[1])[:2]


def plain(operand: Quantized | Swizzled) -> Quantized:
    return operand.plain() if isinstance(operand, Swizzled) else operand


@functools.cache
def _as_segments(activation: Activation) -> fused.Elementwise:
    return lambda *segments: [activation.forward(*segments)]
