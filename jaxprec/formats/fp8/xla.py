"""Native FP8 with JAX alone, through XLA's call to cuBLASLt.

That call takes two row-major operands that both contract their last dimension, and scalar scales.
XLA makes it only from a dot that it finds in just that form, so each step here pins a part of it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from jaxprec.formats.elements import Element, widened
from jaxprec.formats.fp8.base import Fp8Backend
from jaxprec.formats.fp8.definition import Quantized
from jaxprec.formats.fp8.scaling import largest_magnitude
from jaxprec.hardware.gpus import needs_capability
from jaxprec.matmul.activations import Activation
from jaxprec.matmul.backend import Contract, Role
from jaxprec.matmul.dot import may_be_added_up

# Naming the algorithm sends the dot to cuBLASLt with no XLA flag: left to choose, XLA may widen the
# operands to 16 bits. This one also moves partial sums to FP32, which the fast one does not.
_ALGORITHM = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Transposed(Quantized):
    """A matrix whose `data` holds its columns as rows."""


@dataclasses.dataclass(frozen=True)
class Xla(Fp8Backend):
    name: ClassVar[str] = "xla"
    block: ClassVar[int] = 16

    def obstacle(self, device: Any) -> str | None:
        return needs_capability(device, (8, 9), "an Ada, Hopper or Blackwell GPU")

    def elements(self, x: Array, factor: Array, element: Element, *, stored: bool) -> Array:
        # One instruction on these GPUs, and no wider value follows for XLA to keep instead.
        scaled = jnp.clip(widened(x) * factor, -element.largest, element.largest)
        return _row_major(scaled.astype(element.dtype))

    def quantize(self, x: Array, role: Role, **options: Any) -> tuple[Quantized, Quantized]:
        # Transposed now, both layouts come from one read.
        rows, _ = super().quantize(x, role, **options)
        return rows, _Transposed(_row_major(rows.data.T), rows.scale)

    def quantize_joined(self, segments: Sequence[Array]) -> tuple[Quantized, Quantized]:
        # XLA finds a segment's largest magnitude as it writes it. The whole's would take a pass.
        amax = functools.reduce(jnp.maximum, map(largest_magnitude, segments))
        return self.quantize(jnp.concatenate(segments, axis=1), "dy", statistic=amax)

    def can_fuse(self, rows: int, widths: Sequence[int]) -> bool:
        """XLA does the fusing. The gain is that a product is kept whole, not copied in segments."""
        return not any(size % self.block for size in (rows, *widths))

    def quantize_activated(self, activation: Activation, h: Array) -> tuple[Quantized, Quantized]:
        segments = jnp.split(h.astype(jnp.float32), activation.inputs, axis=1)
        return self.quantize(activation.forward(*segments).astype(h.dtype), "x")

    def quantize_activated_gradient(
        self, activation: Activation, h: Array, dy: Array
    ) -> tuple[Quantized, Quantized]:
        segments = jnp.split(h.astype(jnp.float32), activation.inputs, axis=1)
        slopes = activation.backward(*segments, dy.astype(jnp.float32))
        return self.quantize_joined([x.astype(h.dtype) for x in slopes])

    def gemm(self, a: Quantized, b: Quantized, contract: Contract, dtype: DTypeLike) -> Array:
        # Or XLA would merge dots that share an operand, and scale their results afterwards.
        left, right = lax.optimization_barrier(tuple(map(_contracted_last, (a, b), contract)))
        is_narrow = dtype == jnp.bfloat16 and not may_be_added_up(len(left) * len(right))
        result = jnp.bfloat16 if is_narrow else jnp.float32
        product = lax.dot_general(left, right, (((1,), (1,)), ((), ())), _ALGORITHM, result)
        # XLA takes a scalar of the product's dtype into the call, and never rounds it.
        scale = a.scale.reshape(()) * b.scale.reshape(())
        return _row_major(product * scale.astype(result)).astype(dtype)

    def rescale(self, operand: Quantized, factor: float) -> Quantized:
        return dataclasses.replace(operand, scale=operand.scale * factor)


def _contracted_last(operand: Quantized, contracted: int) -> Array:
    is_last = contracted == (0 if isinstance(operand, _Transposed) else 1)
    return operand.data if is_last else _row_major(operand.data.T)


def _row_major(x: Array) -> Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
