"""What a number format supplies to the matmul, and the plain floating-point one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.matmul.dot import wide_dot

Operand = Any
"""A matrix in a back end's own form: a pytree of arrays that split as the matrix does."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """Two primitives, `quantize` and `gemm`, and a few facts about them."""

    dtype: DTypeLike = jnp.bfloat16
    """What `quantize` takes."""
    block: ClassVar[int] = 1
    """Both dimensions of a matrix are zero-padded to a multiple of this."""
    custom_calls: ClassVar[bool] = False
    """Whether the kernels are opaque to `vmap` and to the partitioner."""

    def quantize(self, x: Array, *, columns: bool, stored: bool) -> tuple[Operand, Operand]:
        """`x` in blocks along its rows and, if `columns`, in blocks along its columns.

        `stored` says that the result will be kept or sent, so it should be compact.
        """
        raise NotImplementedError

    def quantize_joined(self, segments: Sequence[Array]) -> tuple[Operand, Operand]:
        """Both forms of the matrix whose columns are `segments`, each of them whole blocks."""
        return self.quantize(jnp.concatenate(segments, axis=1), columns=True, stored=False)

    def gemm(
        self, a: Operand, b: Operand, contract: tuple[int, int], dtype: DTypeLike, factor: float = 1
    ) -> Array:
        """`factor` times the product over `a`'s dimension `contract[0]` and `b`'s `contract[1]`."""
        raise NotImplementedError

    def grouped(self, x: Array, kernels: Array, starts: Array, ends: Array) -> Array | None:
        """The experts' product, with its gradients, if the back end has one kernel for it all."""
        return None


@dataclasses.dataclass(frozen=True)
class Native(Backend):
    """Operands as they are, accumulated in FP32 or wider."""

    def quantize(self, x: Array, *, columns: bool, stored: bool) -> tuple[Array, Array]:
        return x, x

    def gemm(
        self, a: Array, b: Array, contract: tuple[int, int], dtype: DTypeLike, factor: float = 1
    ) -> Array:
        product = wide_dot(a, b, (((contract[0],), (contract[1],)), ((), ())))
        return (product if factor == 1 else product * factor).astype(dtype)
