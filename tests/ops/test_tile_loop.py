import re

import jax
import numpy as np

import jaxprec as jp
from support import BF16, f64, normal, with_gradients

# Tiles are of 256 rows and of 64. Some groups end in each, and at the edge between them.
SIZES = np.array([0, 1, 64, 128, 129, 256, 257, 384, 385, 700])
ROWS = 256 * len(SIZES)


def product(x, kernels):
    return jp.grouped_dot(x, kernels, SIZES)


def operands():
    shapes = (ROWS, 8), (len(SIZES), 8, 16), (ROWS, 16)
    return [normal(seed, shape, BF16) for seed, shape in enumerate(shapes)]


def test_groups_that_end_in_a_tile_of_either_size():
    x, kernels, dy = operands()
    owner = np.repeat(np.eye(len(SIZES) + 1), [*SIZES, ROWS - SIZES.sum()], 0)[:, :-1]
    expected = (
        np.einsum("mg,mk,gkn->mn", owner, f64(x), f64(kernels)),
        np.einsum("mg,mn,gkn->mk", owner, f64(dy), f64(kernels)),
        np.einsum("mg,mk,mn->gkn", owner, f64(x), f64(dy)),
    )
    for ours, exact in zip(
        with_gradients(product, x, kernels, cotangent=dy), expected, strict=True
    ):
        assert ours.dtype == BF16
        np.testing.assert_allclose(f64(ours), exact, rtol=2**-8, atol=1e-4)


def test_no_tile_widens_the_whole_array_that_it_is_written_to():
    x, kernels, dy = operands()
    both = jax.jit(lambda x, kernels, dy: with_gradients(product, x, kernels, cotangent=dy))
    text = both.lower(x, kernels, dy).compile().as_text()
    dtypes = re.findall(r"= (\w+)\[[\d,]+\]\S* dynamic-update-slice\(", text)
    assert dtypes
    assert "f32" not in dtypes
