"""The experts in MXFP8: our quantizer, and Transformer Engine's grouped GEMM."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.formats.mxfp8.fused import How, quantize_map
from jaxprec.formats.mxfp8.swizzled import Swizzled
from jaxprec.formats.te_grouped_gemm import grouped_gemm
from jaxprec.matmul.backend import Contract
from jaxprec.matmul.slabs import Slabs


@dataclasses.dataclass(frozen=True)
class Mxfp8Slabs:
    """`SlabKernels`."""

    how: How

    def quantize(
        self,
        inputs: Sequence[Array],
        slabs: Slabs,
        fn: Callable | None = None,
        row_values: Sequence[Array] = (),
        **options: Any,
    ) -> tuple[Swizzled | None, Swizzled | None, Array | None]:
        groups: dict[str, Any] = {"ends": slabs.ends, "counts": slabs.counts}
        return quantize_map(fn, inputs, row_values, **groups, **options, how=self.how)

    def quantize_stack(self, w: Array, **layouts: Any) -> tuple[Swizzled | None, ...]:
        *stack, k, n = w.shape
        ends = k * jnp.arange(1, math.prod(stack) + 1, dtype=jnp.int32)
        both = quantize_map(None, [w.reshape(-1, n)], ends=ends, **layouts, how=self.how)[:2]
        return tuple(
            q and Swizzled(q.data.reshape(w.shape), q.scale.reshape(*stack, -1), q.axis)
            for q in both
        )

    def gemm(
        self, a: Swizzled, b: Swizzled, contract: Contract, slabs: Slabs, dtype: DTypeLike
    ) -> Array:
        return grouped_gemm(a.data, b.data, slabs, contract, dtype, (a.scale, b.scale))
