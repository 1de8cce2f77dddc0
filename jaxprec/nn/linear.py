"""The dense layer."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxprec.errors import check_choice
from jaxprec.nn.flax_options import layer_dtype, refuse_unsupported
from jaxprec.ops.linear import split_linear
from jaxprec.policy import MATMULS, Matmul


class Linear(nnx.Linear):
    """`nnx.Linear` with a choice of `matmul`: "native", in `dtype`, or "mxfp8".

    Products accumulate in FP32, and FP32 operands are never run as TF32. There are gradients, but
    no forward-mode derivative.

    Example:
      >>> layer = Linear(40, 7, dtype=jnp.bfloat16, matmul="mxfp8", rngs=nnx.Rngs(0))
      >>> y = layer(jnp.ones((3, 40)))
      >>> y.shape, y.dtype.name, layer.kernel.dtype.name
      ((3, 7), 'bfloat16', 'float32')
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        matmul: Matmul = "native",
        rngs: nnx.Rngs,
        **flax_options: Any,
    ):
        check_choice("matmul", matmul, MATMULS)
        super().__init__(in_features, out_features, rngs=rngs, **flax_options)
        refuse_unsupported(self, nnx.Linear)
        self.matmul = matmul

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        (y,) = self.split(inputs, self.kernel.get_value().shape[1:])
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def split(self, inputs: Array, widths: Sequence[int], *, mean_factor: float = 1) -> list[Array]:
        """The output in segments of those widths, with a leaner backward than a split afterwards.

        Args:
          mean_factor: Multiplies the kernel's gradient, and no other, within its GEMM.
        """
        inputs, kernel = jnp.asarray(inputs), self.kernel.get_value()
        return split_linear(
            inputs,
            kernel,
            None if self.bias is None else self.bias[...],
            widths,
            dtype=layer_dtype(self.dtype, inputs, kernel),
            matmul=self.matmul,
            out_dtype=self.preferred_element_type,
            mean_factor=mean_factor,
        )
