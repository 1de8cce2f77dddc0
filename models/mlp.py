"""The decoders' MLPs. Given `experts`, each is that many MLPs, and takes their row counts too."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jaxprec as jp
from jaxprec.models.layers import linear, share_out
from jaxprec.ops.recompute import recomputed


@recomputed
def _gated(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)


@recomputed
def _squared_relu(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x.astype(jnp.float32)))


def _projection(
    n_in: int, n_out: int, std: float, experts: int | None, use_bias: bool, rngs: nnx.Rngs
) -> Any:
    if experts is None:
        return linear(n_in, n_out, std, rngs, use_bias=use_bias)
    init = nnx.initializers.normal(std)
    return jp.nn.GroupedLinear(experts, n_in, n_out, kernel_init=init, rngs=rngs)


class SwiGLU(nnx.Module):
    def __init__(
        self,
        features: int,
        inner: int,
        *,
        experts: int | None = None,
        use_bias: bool = False,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
    ):
        self.gate_up = _projection(features, 2 * inner, std, experts, use_bias, rngs)
        self.down = _projection(inner, features, out_std, experts, use_bias, rngs)
        if experts is None:
            share_out(self.gate_up, self.down, [inner] * 2, {"inner features of an MLP": inner})

    @jax.named_scope("mlp")
    def __call__(self, x: Array, *group_sizes: Array) -> Array:
        if group_sizes:
            gate, up = jnp.split(self.gate_up(x, *group_sizes), 2, axis=-1)
        else:
            gate, up = self.gate_up.split(x, [self.down.in_features] * 2)
        return self.down(_gated(gate, up), *group_sizes)


class SquaredRelu(nnx.Module):
    def __init__(
        self,
        features: int,
        inner: int,
        *,
        experts: int | None = None,
        use_bias: bool = False,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
    ):
        self.up = _projection(features, inner, std, experts, use_bias, rngs)
        self.down = _projection(inner, features, out_std, experts, use_bias, rngs)
        if experts is None:
            share_out(self.up, self.down, [inner], {"inner features of an MLP": inner})

    @jax.named_scope("mlp")
    def __call__(self, x: Array, *group_sizes: Array) -> Array:
        return self.down(_squared_relu(self.up(x, *group_sizes)), *group_sizes)
