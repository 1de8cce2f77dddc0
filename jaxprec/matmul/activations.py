"""The MLPs' activations with their derivatives written out, for a kernel to fuse.

All are elementwise, on FP32 values.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Activation(NamedTuple):
    """Attributes:

    forward: Of the `inputs` column segments of the first projection.
    backward: Of those segments and the result's gradient. It gives each segment's gradient.
    """

    forward: Callable[..., Array]
    backward: Callable[..., list[Array]]
    inputs: int


def _sigmoid(x: Array) -> Array:
    # Two instructions on a GPU, where an exact division would take ten.
    root = lax.rsqrt(1 + jnp.exp(-x))
    return root * root


def _swiglu(gate: Array, up: Array) -> Array:
    return gate * _sigmoid(gate) * up


def _swiglu_backward(gate: Array, up: Array, dy: Array) -> list[Array]:
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    return [dy * up * (sigmoid + silu * (1 - sigmoid)), dy * silu]


def _squared_relu(x: Array) -> Array:
    positive = jnp.maximum(x, 0)
    return positive * positive


def _squared_relu_backward(x: Array, dy: Array) -> list[Array]:
    return [2 * jnp.maximum(x, 0) * dy]


SWIGLU = Activation(_swiglu, _swiglu_backward, inputs=2)
SQUARED_RELU = Activation(_squared_relu, _squared_relu_backward, inputs=1)
