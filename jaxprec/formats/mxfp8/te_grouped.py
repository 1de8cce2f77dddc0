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
from jaxprec.hardware.te import load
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
        groups = {"ends": slabs.ends, "counts": slabs.counts}
        return quantize_map(fn, inputs, row_values, **groups, **options, how=self.how)

    def quantize_stack(self, w: Array, **layouts: bool) -> tuple[Swizzled | None, ...]:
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


ALIGNMENT = 128


def grouped_product(x: Array, kernels: Array, starts: Array, ends: Array) -> Array:
    """In BF16. Group g is rows `starts[g]` to `ends[g]`, and later rows give zeros."""
    te, (rows, k), (groups, _, n) = load(), x.shape, kernels.shape
    capacity = _aligned(rows + groups * (ALIGNMENT - 1))
    sizes = _aligned(ends - starts)
    padded_ends = jnp.cumsum(sizes)
    padded_starts = padded_ends - sizes

    def moved(values: Array, count: int, to: tuple[Array, Array], origins: Array) -> Array:
        """`count` rows, in which each group fills its range of `to`. The rest are zeros."""
        row = jnp.arange(count, dtype=jnp.int32)
        group = jnp.minimum(jnp.searchsorted(to[1], row, "right"), groups - 1)
        inside = row - to[0][group]
        source = jnp.where(
            inside < (ends - starts)[group], origins[group] + inside, len(values) + row
        )
        return values.at[source].get(mode="fill", fill_value=0, unique_indices=True)

    x = jnp.pad(x.astype(jnp.bfloat16), ((0, 0), (0, -k % ALIGNMENT)))
    # So that an empty group's gradient is zero even if the kernel leaves it unwritten.
    kernels = jnp.where((ends > starts)[:, None, None], kernels.astype(jnp.bfloat16), 0)
    quantizers = te.quantize.QuantizerFactory.create_set(
        scaling_mode=te.quantize.ScalingMode.MXFP8_1D_SCALING,
        fwd_dtype=jnp.float8_e4m3fn,
        bwd_dtype=jnp.float8_e4m3fn,
        is_2x2x=True,
        n_groups=groups,
    )
    y = te.dense.grouped_dense(
        moved(x, capacity, (padded_starts, padded_ends), starts),
        jnp.pad(kernels, ((0, 0), (0, -k % ALIGNMENT), (0, -n % ALIGNMENT))),
        # The kernel wants every row in a group.
        sizes.at[-1].add(capacity - padded_ends[-1]),
        contracting_dims=((1,), (1,)),
        quantizer_set=quantizers,
    )
    return moved(y[:, :n], rows, (starts, ends), padded_starts)


def _aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
