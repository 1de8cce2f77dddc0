import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.ops.convolution import convolve_and_silu
from support import BF16, F32, normal, relative_error, with_gradients

LENGTHS = [3, 5, 1, 24, 4]
SEGMENTS = np.array([np.repeat([1, 2, 3, 1, 0], LENGTHS)], np.int32)


def each_document_alone(x, kernel, bias):
    def channel(x, taps):
        return jnp.convolve(x, taps[::-1], precision="highest")[: len(x)]

    documents = jnp.split(x[0], np.cumsum(LENGTHS)[:-1])
    total = jnp.concatenate([jax.vmap(channel, 1, 1)(own, kernel) for own in documents])
    return jax.nn.silu(total + bias[None])[None]


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-6), (BF16, 4e-3)])
def test_it_convolves_each_document_alone(dtype, tolerance):
    x, dy = (normal(seed, (1, 37, 6), dtype) for seed in (0, 1))
    weights = normal(2, (4, 6)), normal(3, 6)
    ours = functools.partial(convolve_and_silu, segment_ids=SEGMENTS)
    actual = with_gradients(ours, x, *weights, cotangent=dy)
    expected = with_gradients(
        each_document_alone, x.astype(F32), *weights, cotangent=dy.astype(F32)
    )
    assert [v.dtype for v in actual] == [dtype, dtype, F32, F32]
    assert max(map(relative_error, actual, expected)) < tolerance


def test_a_row_shorter_than_the_kernel_needs_no_bias():
    x, kernel = normal(0, (1, 2, 1)), normal(1, (4, 1))
    y = convolve_and_silu(x, kernel, None, np.ones((1, 2), np.int32))
    expected = jax.nn.silu(np.convolve(np.ravel(x), np.ravel(kernel)[::-1])[:2])
    np.testing.assert_allclose(y.ravel(), expected, rtol=1e-5)
