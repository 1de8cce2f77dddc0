"""Arguments that are empty, misshapen or out of range, and derivatives that could go missing."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from support import BF16, F32, MATRIX_PRODUCT, f64, normal, relative_error, with_gradients

FORMATS = ["mxfp8", "fp8_block", "fp8"]
Q = np.ones((2, 5, 4, 8), F32)


@pytest.mark.parametrize("name", FORMATS)
def test_a_gradient_through_a_quantizer_is_refused_and_the_advice_works(name):
    quantize, x = getattr(jp, name).quantize, normal(0, (2, 40))
    rounded = jax.jit(lambda x: quantize(x).dequantize(x.dtype))
    for fn in (rounded, lambda x: quantize(x).data.astype(F32)):
        with pytest.raises(jp.JaxprecError, match="have no gradient"):
            jax.eval_shape(jax.grad(lambda x, fn=fn: fn(x).sum()), x)

    def straight_through(x):
        return x + jax.lax.stop_gradient(rounded(x) - x)

    y, gradient = with_gradients(straight_through, x, cotangent=x)
    chex.assert_trees_all_close((y, gradient), (rounded(x), x))


@pytest.mark.parametrize("name", FORMATS)
def test_a_matmul_in_a_format_takes_the_largest_numbers(name):
    x, w = np.array([[3.3e38, 0]], F32), np.array([[0.25], [0]], F32)
    y = jax.jit(lambda x, w: getattr(jp, name).dot_general(x, w, MATRIX_PRODUCT))(x, w)
    np.testing.assert_allclose(y, [[3.3e38 / 4]], rtol=2**-4)


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_dtype_cannot_hold_is_not_dequantized_to_its_largest(name):
    run = jax.jit(lambda x: getattr(jp, name).quantize(x).dequantize(jnp.float16))
    assert np.isinf(run(np.array([1e5, -1e6], F32))).all()


def test_a_label_past_the_last_class_spoils_its_own_loss_and_gradient():
    labels = np.array([0, 3, 2**32 + 1, -100])
    loss, gradient = with_gradients(
        lambda x: jp.cross_entropy(x, labels), jnp.zeros((4, 3)), cotangent=jnp.ones(4)
    )
    np.testing.assert_allclose(loss, [np.log(3), np.nan, np.nan, 0], rtol=1e-6)
    expected = [[-2 / 3, 1 / 3, 1 / 3], [np.nan] * 3, [np.nan] * 3, [0] * 3]
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)


def test_the_losss_second_derivative_is_the_softmaxs_covariance():
    logits = np.array([0.5, -1, 2, -np.inf], F32)
    p = np.exp(f64(logits)) / np.exp(f64(logits)).sum()
    hessian = jax.jit(jax.hessian(lambda x: jp.cross_entropy(x, 2)))(logits)
    np.testing.assert_allclose(hessian, np.diag(p) - np.outer(p, p), atol=1e-6)


def test_a_wide_index_does_not_wrap_into_range():
    for ids in (np.array([2**32 + 1]), jnp.array([2**32 - 1], jnp.uint32)):
        assert np.isnan(jp.gather(jnp.ones(3), ids)).all()
        assert not jp.segment_sum(jnp.ones(1), ids, 3).any()


def test_a_batch_with_no_labels_has_no_gradient():
    ids = np.ones((2, 4), np.int32)
    batch, task = {"input_ids": ids, "segment_ids": ids, "labels": -100 * ids}, train.MaskedLM()
    counts = task.counts(batch)

    def loss(table):
        return task.loss(lambda ids, _: jp.gather(table, ids), batch, counts)[0]

    value, gradient = jax.jit(jax.value_and_grad(loss))(normal(0, (3, 3)))
    assert (counts["targets"], value, f64(gradient).any()) == (0, 0, False)


@pytest.mark.slow
def test_a_negative_group_size_spoils_the_product_and_a_huge_one_is_cut_short():
    x, kernels = jnp.ones((4, 2)), jnp.ones((2, 2, 3))
    run = jax.jit(lambda sizes: jax.value_and_grad(jp_sum, (0, 1))(x, kernels, sizes))

    def jp_sum(*args):
        return jp.grouped_dot(*args).sum()

    assert all(np.isnan(part).any() for part in jax.tree.leaves(run(np.array([3, -1]))))
    chex.assert_trees_all_equal(run(np.array([1, 2**31 - 1])), run(np.array([1, 3])))


def second_derivative(fn, *args):
    def penalty(*args):
        gradients = jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), range(len(args)))(*args)
        return sum(jnp.square(gradient).sum() for gradient in gradients)

    return jax.jit(jax.grad(penalty, range(len(args))))(*args)


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_attentions_second_derivative_across_tiles(causal):
    length = 129 if causal else 257
    ids = (np.arange(length)[None] >= 100).astype(np.int32)
    visible = (np.tril if causal else np.asarray)(ids[0, :, None] == ids[0, None, :])

    def plain(q, k, v):
        scores = jnp.einsum("qhd,kd->hqk", q[0], k[0, :, 0]) / 2
        weights = jax.nn.softmax(jnp.where(visible[None], scores, -jnp.inf))
        return jnp.einsum("hqk,kd->qhd", weights, v[0, :, 0])

    core = jp.nn.AttentionCore(causal=causal)
    qkv = [normal(seed, (1, length, heads, 4)) for seed, heads in enumerate((2, 1, 1))]
    ours = second_derivative(lambda *qkv: core(*qkv, ids), *qkv)
    assert relative_error(ours, second_derivative(plain, *qkv)) < 1e-5


def test_the_experts_second_derivative():
    sizes, operands = np.array([70, 0, 25]), (normal(0, (100, 3)), normal(1, (3, 3, 2)))
    ours = second_derivative(lambda x, w: jp.grouped_dot(x, w, sizes), *operands)
    plain = second_derivative(lambda x, w: jnp.vstack([x[:70] @ w[0], x[70:95] @ w[2]]), *operands)
    assert relative_error(ours, plain) < 1e-5


@pytest.mark.slow
def test_a_crowded_segments_second_derivative():
    ids, x = np.arange(1500) % 2, normal(0, (2, 3))
    member = (ids[:, None] == np.arange(2)).astype(F32)
    ours = second_derivative(lambda x: jp.segment_mean(jp.gather(x, ids) ** 3, ids, 2), x)
    plain = second_derivative(lambda x: member.T @ (member @ x) ** 3 / 750, x)
    assert relative_error(ours, plain) < 1e-4


NO_IDS = np.zeros(0, np.int32)
EMPTY = {
    "attention, no tokens": (lambda x: jp.nn.AttentionCore()(x, x, x), (2, 0, 2, 4), (2, 0, 2, 4)),
    "attention, no rows": (lambda x: jp.nn.AttentionCore()(x, x, x), (0, 3, 2, 4), (0, 3, 2, 4)),
    "segment_sum": (lambda x: jp.segment_sum(x, NO_IDS), (0, 2), (0, 2)),
    "segment_mean": (lambda x: jp.segment_mean(x, NO_IDS, 3), (0, 2), (3, 2)),
    "no segments": (lambda x: jp.segment_mean(x, np.zeros(600, int), 0), (600, 2), (0, 2)),
    "gather": (lambda x: jp.gather(x, NO_IDS), (3, 2), (0, 2)),
    "cross_entropy": (lambda x: jp.cross_entropy(x, NO_IDS), (0, 5), (0,)),
    "rope": (lambda x: jp.apply_rope(x, jp.rope_table(NO_IDS, 4)), (0, 2, 4), (0, 2, 4)),
    "norm": (lambda x: jp.nn.LayerNorm(4, rngs=nnx.Rngs(0))(x), (0, 4), (0, 4)),
}
for name in FORMATS:
    dot, matmul = getattr(jp, name).dot_general, name.replace("_", "-")
    EMPTY[f"{name}, no rows"] = (lambda x, f=dot: f(x, Q[0, 0], MATRIX_PRODUCT), (0, 4), (0, 8))
    EMPTY[f"{name}, no terms"] = (lambda x, f=dot: f(x, x.T, MATRIX_PRODUCT), (3, 0), (3, 3))
for matmul in ("native", "mxfp8", "fp8-block", "fp8"):
    EMPTY[f"experts in {matmul}"] = (
        lambda x, matmul=matmul: jp.grouped_dot(x, Q[0], np.zeros(5, int), matmul),
        (0, 4),
        (0, 8),
    )


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * ("fp8" in x)) for x in EMPTY]
)
def test_an_empty_input_gives_zeros_of_the_right_shape(name):
    fn, shape, out = EMPTY[name]
    results = with_gradients(fn, np.ones(shape, F32), cotangent=np.ones(out, F32))
    chex.assert_trees_all_equal(results, (np.zeros(out, F32), np.zeros(shape, F32)))


CORE, TABLE = jp.nn.AttentionCore(), jp.RopeTable(*np.ones((2, 3, 5, 4), F32))
REFUSED = {
    "values of other tokens": (lambda: CORE(Q, Q, Q[:, :4]), r"v is \(2, 4, 4, 8\)"),
    "values of other heads": (lambda: CORE(Q, Q[:, :, :2], Q), "must be as many"),
    "narrower keys": (lambda: CORE(Q, Q[..., :4], Q), "as wide as"),
    "one row of ids": (lambda: CORE(Q, Q, Q, np.ones(5, int)), r"of shape \(2, 5\)"),
    "rounded ids": (lambda: CORE(Q, Q, Q, np.ones((2, 5), BF16)), "must be integers"),
    "rotating integers": (lambda: jp.apply_rope(Q.astype(int), TABLE), "rotates floats"),
    "a table of other rows": (lambda: jp.apply_rope(Q, TABLE), r"cos \(3, 5, 4\)"),
    "too few frequencies": (lambda: jp.rope_table(NO_IDS, 8, frequencies=[1]), "each of 4 pairs"),
    "adding booleans": (lambda: jp.segment_sum(np.ones(0, bool), NO_IDS, 1), "cast the data"),
    "negative segments": (lambda: jp.segment_sum(Q, np.zeros(2, int), -1), "0 or more"),
    "traced segments": (lambda: jax.jit(jp.segment_sum)(Q, np.zeros(2, int)), "static integer"),
    "a table with no rows": (lambda: jp.gather(Q[:0], 0), "table with rows"),
    "logits with no classes": (lambda: jp.cross_entropy(1.0, 0), "axis of classes"),
    "an absent axis": (lambda: jp.fp8.dot_general(Q, Q, (((4,), (3,)), ((), ()))), "distinct"),
    "an axis used twice": (lambda: jp.fp8.dot_general(Q, Q, (((0,), (0,)),) * 2), "distinct"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_argument_is_refused_with_the_rule(name):
    call, message = REFUSED[name]
    with pytest.raises(jp.JaxprecError, match=message):
        call()
