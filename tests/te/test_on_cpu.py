import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.formats.mxfp8.te import TransformerEngine
from support import (
    BF16,
    MATRIX_PRODUCT,
    assert_within_bf16_step,
    equations,
    exhaustive,
    f64,
    normal,
    raw_bytes,
    relative_error,
    with_gradients,
)
from support import mxfp8_reference as reference
from support.projection import assert_split_equals_plain

pytestmark = [pytest.mark.te, pytest.mark.usefixtures("te_on_cpu")]
product = functools.partial(jp.mxfp8.dot_general, dimension_numbers=MATRIX_PRODUCT)


@pytest.mark.parametrize(
    "case", ["boundary", *map(exhaustive, ["normal", "wide", "zeros", "huge"])]
)
def test_bytes_equal_the_golden_ones(case):
    x = jnp.asarray(reference.TE[f"{case}/x"].view(BF16))
    rows, columns = TransformerEngine().quantize(x, "x", stored=True)
    for q, layout, axis in [(rows, "row", 1), (columns, "col", 0)]:
        # XLA:CPU flushes the divisor 2^-127, so Transformer Engine is wrong there on zero blocks.
        sound = reference.TE[f"{case}/{layout}_scale"] > 0
        assert sound.any()
        for actual, name, mask in [
            (q.scale, "scale", sound),
            (q.data, "q", sound.repeat(32, axis)),
        ]:
            expected = reference.TE[f"{case}/{layout}_{name}"]
            np.testing.assert_array_equal(raw_bytes(actual)[mask], expected[mask])


def test_product_and_gradients_match_the_golden_ones():
    golden = reference.DENSE
    with jp.mxfp8.use_backend("te"):
        results = with_gradients(product, golden["x"], golden["w"], cotangent=golden["dy"])
    for result, name in zip(results, ("y", "dx", "dw"), strict=True):
        assert_within_bf16_step(result, golden[name])


@pytest.mark.parametrize("face", [jp.mxfp8, jp.fp8_block], ids=["mxfp8", "fp8-block"])
def test_batched_and_in_fp32_it_agrees_with_portable(face):
    x, w, dy = normal(0, (2, 64, 160)) ** 3, normal(1, (2, 160, 96)) ** 3, normal(2, (2, 64, 96))
    batched = functools.partial(face.dot_general, dimension_numbers=(((2,), (1,)), ((0,), (0,))))
    results = {}
    for backend in ("te", "portable"):
        with face.use_backend(backend):
            results[backend] = with_gradients(batched, x, w, cotangent=dy)
    assert relative_error(results["te"], results["portable"]) < 1e-6


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_input_comes_out_non_finite(poison):
    x = normal(0, (32, 32), BF16).at[3, 5].set(poison)
    with jp.mxfp8.use_backend("te"):
        y = product(x, normal(1, (32, 32), BF16) * 1e-6)
    assert not np.isfinite(f64(y[3])).any()


def test_changing_the_back_end_traces_again():
    compiled, x = jax.jit(product), normal(0, (32, 32), BF16)
    uses_te = {}
    for backend in ("portable", "te"):
        with jp.mxfp8.use_backend(backend):
            names = {equation.primitive.name for equation in equations(compiled.trace(x, x).jaxpr)}
        uses_te[backend] = "dot_general" not in names
    assert uses_te == {"portable": False, "te": True}


@pytest.mark.parametrize("factor", [exhaustive(1 / 64), 1 / 72])
def test_the_split_projections_gradients_are_the_plain_ones(factor):
    with jp.mxfp8.use_backend("te"):
        assert_split_equals_plain([64, 96, 32], factor)


@pytest.mark.parametrize("cls", [jp.nn.RMSNorm, jp.nn.LayerNorm])
def test_its_norms_are_given_the_right_arguments(cls, monkeypatch):
    monkeypatch.setattr("jaxprec.ops.kernels.obstacle", lambda *_: None)
    norm, x = cls(64, epsilon=0.1, dtype=BF16, rngs=nnx.Rngs(0)), normal(0, (2, 5, 64), BF16) + 1
    nnx.update(norm, jax.tree.map(lambda _: normal(1, 64), nnx.state(norm)))
    expected = norm(x)
    with jp.use_kernels(norm="cudnn"):
        assert 0 < relative_error(norm(x), expected) < 2**-7
