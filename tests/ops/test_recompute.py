"""A discrete choice is made once, even if the backward pass would round a near-tie otherwise."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.models.mlp import Mlp, squared_relu
from jaxprec.models.moe import MixtureOfExperts, Router
from jaxprec.nn.stacking import stack_runs
from support import normal, relative_error, slow_but

WIDTH = 8


class Unsteady(nnx.Module):
    """Adds 1e-5 to feature 0 of its input, with the sign that the host gives each time."""

    def __init__(self, sign, choose):
        rngs = nnx.Rngs(0)
        routing = {"top_k": 1, "groups": 1, "top_groups": 1, "normalize": False, "scale": 1.0}
        router = Router(WIDTH, 2, std=1, rngs=rngs, **routing)
        router.kernel.set_value(jnp.zeros((WIDTH, 2)).at[0, 0].set(1))
        experts = Mlp(WIDTH, WIDTH, squared_relu, experts=2, std=0.3, out_std=0.3, rngs=rngs)
        self.moe = MixtureOfExperts(router, experts, None, std=1, rngs=rngs)
        self.sign, self.choose = sign, choose

    def __call__(self, x):
        shape = jax.ShapeDtypeStruct((), x.dtype)
        x = x.at[..., 0].set(1e-5 * jax.pure_callback(self.sign, shape, jax.lax.stop_gradient(x)))
        return self.choose(self, x)


def by_router(layer, x):
    return layer.moe(x, jnp.ones(x.shape[:2], jnp.int32))[0]


def by_argmax(layer, x):
    expert = (x @ layer.moe.router.kernel[...]).argmax(-1)
    return jnp.einsum("btk,btkn->btn", x, layer.moe.experts.up.kernel[...][expert])


def gradients(choose, remat, layers, signs):
    def sign(_):
        return np.float32(next(signs))

    stack = jp.nn.Stack([Unsteady(sign, choose) for _ in range(layers)], remat=remat)
    stack_runs(stack)
    loss = nnx.grad(lambda stack, x: jnp.square(stack(x)).sum())
    return jax.block_until_ready(nnx.jit(loss)(stack, normal(0, (1, 16, WIDTH))))


@pytest.mark.parametrize(
    ("choose", "remat", "layers"),
    slow_but([(by_router, "keep_matmuls", 2), (by_router, "full", 1), (by_argmax, "full", 2)], 1),
)
def test_the_gradient_is_that_of_the_forward_passes_choice(choose, remat, layers):
    signs = iter([1] * layers + [-1] * layers)
    found = gradients(choose, remat, layers, signs)
    assert next(signs, None) is None, "no layer was computed again"
    assert relative_error(found, gradients(choose, "none", layers, itertools.repeat(1))) < 1e-3
