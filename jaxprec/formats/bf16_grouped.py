"""The back ends of BF16 experts on a GPU. Each differs from `Native` only in its grouped GEMM."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike

from jaxprec.formats.te_grouped_gemm import grouped_gemm
from jaxprec.hardware import te
from jaxprec.hardware.gpus import gpu_generation
from jaxprec.matmul.backend import Contract, Native
from jaxprec.matmul.dot import wide_dot
from jaxprec.matmul.slabs import Slabs
from jaxprec.matmul.twins import with_derivatives_of


def plain_gemm(a: Array, b: Array, slabs: Slabs, contract: Contract, dtype: DTypeLike) -> Array:
    """The twin, which multiplies every slot for every group. Second derivatives go through it."""
    slot, ends = jnp.arange(slabs.slots, dtype=jnp.int32)[None, :, None], slabs.ends[:, None, None]
    masks = (ends - slabs.sizes[:, None, None] <= slot) & (slot < ends)

    def dot(mask: Array, b: Array) -> Array:
        return wide_dot(jnp.where(mask, a, 0), b, (((contract[0],), (contract[1],)), ((), ())))

    if contract == (0, 0):
        return lax.map(lambda mask: dot(mask, jnp.where(mask, b, 0)), masks).astype(dtype)
    zeros = jnp.zeros((len(a), b.shape[2 - contract[1]]), jnp.float32)
    return lax.scan(lambda y, own: (y + dot(*own), None), zeros, (masks, b))[0].astype(dtype)


def elementwise(
    inputs: Sequence[Array], fn: Callable | None, row_values: Sequence[Array], **options: Any
) -> tuple[Array, Array | None]:
    """What `SlabKernels.quantize` is to quantize, in BF16, and its sums."""
    if fn is None:
        return inputs[0], None
    split = (jnp.split(x, x.shape[1] // options["width"], axis=1) for x in inputs)
    segments = [segment.astype(jnp.float32) for own in split for segment in own]
    results = list(fn(*segments, *(values[:, None] for values in row_values)))
    sums = results.pop().sum(1) if options.get("summed") else None
    return jnp.concatenate([y.astype(jnp.bfloat16) for y in results], axis=1), sums


@dataclasses.dataclass(frozen=True)
class Bf16Slabs:
    """`SlabKernels` around one GEMM, which is called as `plain_gemm` is. XLA does the rest."""

    product: Callable[..., Array]

    def quantize(
        self,
        inputs: Sequence[Array],
        slabs: Slabs,
        fn: Callable | None = None,
        row_values: Sequence[Array] = (),
        **options: Any,
    ) -> tuple[Array, Array, Array | None]:
        x, sums = elementwise(inputs, fn, row_values, **options)
        return x, x, sums

    def quantize_stack(self, w: Array, **_: bool) -> tuple[Array, Array]:
        return w, w

    def gemm(self, a: Array, b: Array, contract: Contract, slabs: Slabs, dtype: DTypeLike) -> Array:
        twin, kernel = (
            functools.partial(fn, contract=contract, dtype=dtype)
            for fn in (plain_gemm, self.product)
        )
        batched = sequential_vmap(lambda *operands: kernel(*operands))
        return with_derivatives_of(twin, batched)(a, b, slabs)


@dataclasses.dataclass(frozen=True)
class GroupedBf16(Native):
    custom_calls: ClassVar[bool] = True

    def obstacle(self, device: Any) -> str | None:
        return self.obstacle_in(gpu_generation(device))

    def obstacle_in(self, generation: int) -> str | None:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class TransformerEngine(GroupedBf16):
    name: ClassVar[str] = "te"

    def obstacle_in(self, generation: int) -> str | None:
        if generation not in (9, 10, 11):
            return "it needs a Hopper GPU, or a Blackwell for data centres"
        return te.missing()

    def slab_kernels(self) -> Bf16Slabs:
        return Bf16Slabs(grouped_gemm)


@dataclasses.dataclass(frozen=True)
class Mosaic(GroupedBf16):
    name: ClassVar[str] = "mosaic"

    interpret: bool = False
    """Run the kernel on the CPU, in Pallas's interpreter."""

    def obstacle_in(self, generation: int) -> str | None:
        if generation != 9 and not self.interpret:
            return "it needs a Hopper GPU"
        if jax.__version_info__ < (0, 11, 2):
            return f"it needs jax 0.11.2 or later, not {jax.__version__}"
        return None

    def slab_kernels(self) -> Bf16Slabs:
        return Bf16Slabs(self._product)

    def _product(self, *operands: Any, **options: Any) -> Array:
        from jaxprec.formats import bf16_hopper  # Pallas is slow to import.

        return bf16_hopper.grouped_gemm(*operands, **options, interpret=self.interpret)


BF16_EXPERTS = {backend.name: backend for backend in (TransformerEngine(), Mosaic())}
"""In order of preference."""
