"""The split projection, and the `xla` back end with its kernel interpreted."""

import functools

import jax
import pytest

import jaxprec as jp
from support import (
    AXIS_TYPES,
    BF16,
    MATRIX_PRODUCT,
    assert_within_bf16_step,
    exhaustive,
    normal,
    relative_error,
    user_mesh,
    with_gradients,
)
from support import mxfp8_reference as reference
from support.projection import assert_split_equals_plain, fused_gradients, make_layer

pytestmark = pytest.mark.usefixtures("xla_on_cpu")


def test_xlas_product_and_gradients_match_transformer_engines():
    golden = reference.DENSE
    product = functools.partial(jp.mxfp8.dot_general, dimension_numbers=MATRIX_PRODUCT)
    with jp.mxfp8.use_backend("xla"):
        results = with_gradients(product, golden["x"], golden["w"], cotangent=golden["dy"])
    for result, name in zip(results, ("y", "dx", "dw"), strict=True):
        assert_within_bf16_step(result, golden[name])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["portable", exhaustive("xla")])
@pytest.mark.parametrize(
    ("widths", "factor", "rows"),
    [([256, 96, 128], 1 / 64, 128), ([64, 32, 7], 1 / 72, 50), ([40, 64, 24], 1, 64)],
    ids=["aligned", "ragged end", "unaligned"],
)
def test_the_split_projections_gradients_are_the_plain_ones(backend, widths, factor, rows):
    with jp.mxfp8.use_backend(backend):
        assert_split_equals_plain(widths, factor, rows)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_it_works_under_a_users_mesh(axis_type, monkeypatch):
    monkeypatch.setenv("JAXPREC_MXFP8_BACKEND", "portable")

    def gradients():
        x, dy = normal(0, (128, 32), BF16), normal(1, (128, 32), BF16)
        return jax.jit(fused_gradients, static_argnums=3)(
            make_layer(32, [32, 32]), x, [dy, dy], 0.25
        )

    expected = gradients()
    with jax.set_mesh(user_mesh(axis_type)):
        assert relative_error(gradients(), expected) < 2**-8


def test_bad_arguments_are_named():
    layer, x = make_layer(32, [32, 32]), normal(0, (4, 32))
    with pytest.raises(ValueError, match="add up to 64"):
        layer.linear.split(x, [32, 31])
    with pytest.raises(ValueError, match="at most 1, not 8"):
        layer(x, mean_factor=8)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its scaled_matmul cannot run on CPU")
def test_xla_gives_the_same_on_several_devices(monkeypatch):
    operands, dy = (normal(0, (64, 96), BF16), normal(1, (96, 32), BF16)), normal(2, (64, 32), BF16)
    product = functools.partial(jp.mxfp8.dot_general, dimension_numbers=MATRIX_PRODUCT)
    expected = with_gradients(product, *operands, cotangent=dy)
    monkeypatch.setattr("jaxprec.formats.mxfp8.xla._may_be_partitioned", lambda: True)
    with jp.mxfp8.use_backend("xla"), jax.numpy_dtype_promotion("standard"):
        assert relative_error(with_gradients(product, *operands, cotangent=dy), expected) < 2**-9
