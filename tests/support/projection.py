"""The fused norm and split projection, beside the plain way to write it."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxprec as jp
from support import BF16, assert_within_bf16_step, normal


def make_layer(features, widths, **options):
    rngs = nnx.Rngs(0)
    norm = jp.nn.RMSNorm(features, dtype=BF16, rngs=rngs)
    options = {"dtype": BF16, "param_dtype": BF16, "matmul": "mxfp8", "rngs": rngs} | options
    return jp.nn.NormLinear(norm, widths, **options)


def fused_gradients(layer, x, dys, factor):
    _, pullback = jax.vjp(lambda layer, x: layer(x, mean_factor=factor)[0], layer, x)
    d_layer, dx = pullback(dys)
    return d_layer.linear.kernel[...], dx, d_layer.norm.scale[...]


def plain_gradients(layer, x, dys, factor):
    ends = np.cumsum(layer.widths)[:-1]
    _, pullback = jax.vjp(
        lambda layer, x: jnp.split(layer.linear(layer.norm(x)), ends, -1), layer, x
    )
    d_layer, dx = pullback(dys)
    dw = d_layer.linear.kernel[...]
    return (dw.astype(jnp.float32) * factor).astype(dw.dtype), dx, d_layer.norm.scale[...]


def assert_split_equals_plain(widths, factor, rows=64):
    layer, x = make_layer(96, widths), normal(0, (2, rows // 2, 96), BF16)
    # Of very different sizes, so that a scale which reached across two segments would show.
    dys = [normal(i, (*x.shape[:2], width), BF16) * 50**i for i, width in enumerate(widths)]
    (dw, *others), (plain_dw, *plain_others) = (
        jax.jit(gradients, static_argnums=3)(layer, x, dys, factor)
        for gradients in (fused_gradients, plain_gradients)
    )
    chex.assert_trees_all_equal(others, plain_others)
    is_power_of_two = math.log2(factor).is_integer()
    (chex.assert_trees_all_equal if is_power_of_two else assert_within_bf16_step)(dw, plain_dw)
