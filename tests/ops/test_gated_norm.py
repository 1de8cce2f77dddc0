import functools

import jax
import jax.numpy as jnp
import pytest

from jaxprec.ops.gated_norm import gated_norm
from support import BF16, F32, normal, relative_error, with_gradients

EPSILON = 0.1


def by_definition(y, gate, scale):
    groups = jnp.split(y * jax.nn.silu(gate), 3, -1)
    normed = [v / jnp.sqrt(jnp.square(v).mean(-1, keepdims=True) + EPSILON) for v in groups]
    return jnp.concatenate(normed, -1) * scale[None, None]


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-6), (BF16, 3e-3)])
def test_each_group_is_gated_and_then_normalised(dtype, tolerance):
    y, gate, dy = (normal(seed, (2, 5, 24), dtype) for seed in range(3))
    scale = normal(3, 24)
    ours = functools.partial(gated_norm, groups=3, epsilon=EPSILON)
    actual = with_gradients(ours, y, gate, scale, cotangent=dy)
    wide = y.astype(F32), gate.astype(F32), scale
    expected = with_gradients(by_definition, *wide, cotangent=dy.astype(F32))
    assert [v.dtype for v in actual] == [dtype, dtype, dtype, F32]
    assert max(map(relative_error, actual, expected)) < tolerance
    assert relative_error(actual[-1], expected[-1]) < 1e-6
