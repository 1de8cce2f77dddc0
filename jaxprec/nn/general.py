"""Dense layers over any axes."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxprec.errors import check_choice
from jaxprec.nn.flax_options import Overridden, layer_dtype, refuse_unsupported
from jaxprec.ops.flax_hooks import DenseHooks
from jaxprec.policy import MATMULS, Matmul


class LinearGeneral(nnx.LinearGeneral):
    """`nnx.LinearGeneral` with a choice of `matmul`, as `Linear` has."""

    def __init__(self, *args: Any, matmul: Matmul = "native", **flax_options: Any):
        check_choice("matmul", matmul, MATMULS)
        super().__init__(*args, **flax_options)
        refuse_unsupported(self, nnx.LinearGeneral)
        self.matmul = matmul

    def __call__(self, inputs: Array, *args: Any, **options: Any) -> Array:
        return _with_hooks(self, nnx.LinearGeneral, inputs, *args, **options)


class Einsum(nnx.Einsum):
    """`nnx.Einsum` with a choice of `matmul`, as `Linear` has."""

    def __init__(self, *args: Any, matmul: Matmul = "native", **flax_options: Any):
        check_choice("matmul", matmul, MATMULS)
        super().__init__(*args, **flax_options)
        refuse_unsupported(self, nnx.Einsum)
        self.matmul = matmul

    def __call__(self, inputs: Array, *args: Any, **options: Any) -> Array:
        return _with_hooks(self, nnx.Einsum, inputs, *args, **options)


def _with_hooks(layer: Any, flax_class: Any, inputs: Array, *args: Any, **options: Any) -> Array:
    inputs = jnp.asarray(inputs)
    dtype = layer_dtype(layer.dtype, inputs, layer.kernel)
    hooks = DenseHooks.of(dtype, layer.matmul, layer.preferred_element_type)
    view = Overridden(
        layer,
        promote_dtype=lambda operands, **_: hooks.promote(*operands),
        dot_general=hooks.dot_general,
        einsum_op=hooks.einsum,
    )
    return flax_class.__call__(view, inputs, *args, **options).astype(hooks.out_dtype)
