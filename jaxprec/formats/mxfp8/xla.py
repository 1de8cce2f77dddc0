"""Native MXFP8 on Blackwell with JAX alone, through `lax.scaled_dot` or else cuDNN."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.formats.mxfp8.definition import Quantized, quantize
from jaxprec.formats.mxfp8.native import Fusing
from jaxprec.hardware.gpus import needs_blackwell
from jaxprec.matmul.backend import Contract, Role


@dataclasses.dataclass(frozen=True)
class Xla(Fusing):
    name: ClassVar[str] = "xla"

    def obstacle(self, device: Any) -> str | None:
        return needs_blackwell(device)

    def quantize(
        self, x: Array, role: Role, *, rows: bool = True, columns: bool = True, **_: Any
    ) -> tuple[Quantized | None, Quantized | None]:
        return quantize(x, 1) if rows else None, quantize(x, 0) if columns else None

    def multiply(self, a: Quantized, b: Quantized, contract: Contract, dtype: DTypeLike) -> Array:
        if _may_be_partitioned():
            return _with_cudnn(a, b, contract, dtype)
        dims = ((contract[0],), (contract[1],)), ((), ())
        scales = {"lhs_scale": a.scale, "rhs_scale": b.scale}
        return lax.scaled_dot(
            a.data, b.data, **scales, dimension_numbers=dims, preferred_element_type=jnp.float32
        ).astype(dtype)


def _may_be_partitioned() -> bool:
    """XLA fails to compile a `scaled_dot` in a program of several devices, as of jax 0.12.1."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.default_backend() == "gpu" and jax.device_count() > 1
    return mesh.size > 1


def _with_cudnn(a: Quantized, b: Quantized, contract: Contract, dtype: DTypeLike) -> Array:
    def along_rows(x: Array, dim: int) -> Array:
        return (x if dim == 1 else x.T)[None]

    operands = map(along_rows, (a.data, b.data, a.scale, b.scale), contract * 2)
    lhs, rhs, lhs_scale, rhs_scale = operands
    return jax.nn.scaled_matmul(lhs, rhs, lhs_scale, rhs_scale, preferred_element_type=dtype)[0]
