import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxprec.ops import router_matmul
from jaxprec.ops.dispatch import combine, dispatch, sort_by_expert
from jaxprec.ops.routing import rebalanced, route, routing_of
from support import BF16, F32, equations, f64, normal, relative_error, with_gradients

PLAIN = {"top_k": 1, "groups": 1, "top_groups": 1, "normalize": True, "scale": 1.0}
ONE = jnp.ones((1, 1, 1), BF16)


def choice(kernel, bias, x=ONE, **options):
    real = jnp.ones(x.shape[:2], bool)
    routing = route(x, jnp.array(kernel, F32), jnp.array(bias, F32), real, **PLAIN | options)
    return routing.experts.ravel().tolist()


@pytest.mark.parametrize("normalize", [True, False])
def test_routing_follows_the_paper_token_by_token(normalize):
    x, kernel, bias = normal(0, (3, 20, 8)), normal(1, (8, 12)) / 3, normal(2, 12) / 4 - 1
    real = np.arange(20) < np.array([[20], [7], [0]])
    options = {"top_k": 3, "groups": 4, "top_groups": 2, "normalize": normalize, "scale": 2.5}
    routing = jax.jit(lambda *args: route(*args, **options))(x, kernel, bias, real)

    scores, load, balance = expit(f64(x) @ f64(kernel)), np.zeros((3, 12), int), 0
    for row, token in zip(*real.nonzero(), strict=True):
        rank = scores[row, token] + f64(bias)
        groups = sorted(np.arange(12).reshape(4, 3), key=lambda g: -np.sort(rank[g])[1:].sum())
        best = sorted(np.concatenate(groups[:2]), key=lambda expert: -rank[expert])[:3]
        weights = scores[row, token, best]
        assert routing.experts[row, token].tolist() == best
        expected = 2.5 * weights / (weights.sum() if normalize else 1)
        np.testing.assert_allclose(routing.weights[row, token], expected, rtol=1e-5)
        load[row, best] += 1
    for row, length in enumerate([20, 7]):
        shares = scores[row, :length] / scores[row, :length].sum(1, keepdims=True)
        balance += length * 12 / (3 * length**2) * load[row] @ shares.sum(0)
    np.testing.assert_array_equal(routing.load, load.sum(0))
    np.testing.assert_allclose(routing.balance_loss, balance, rtol=1e-5)


def test_logits_and_scores_that_tie_in_bf16_do_not_tie():
    assert choice([[4.00, 4.01]], [0, 0]) == [1]
    # These differ in BF16, but both of their sigmoids round to 1.
    assert choice([[7.0, 8.0]], [0, 0]) == [1]
    # And here only the sum of the products tells them apart.
    assert choice([[4, 4], [0, 2**-8]], [0, 0], jnp.ones((1, 1, 2), BF16)) == [1]


def test_the_matmul_of_fp32_activations_is_not_left_to_tf32():
    args = ONE.astype(F32), jnp.ones((1, 2), BF16), jnp.zeros(2), jnp.ones((1, 1), bool)
    program = jax.make_jaxpr(lambda *args: route(*args, **PLAIN))(*args)
    (dot,) = (e for e in equations(program) if e.primitive.name == "dot_general")
    assert {v.aval.dtype for v in dot.invars} == {np.dtype(F32)}
    assert set(dot.params["precision"]) == {jax.lax.Precision.HIGHEST}


@pytest.mark.parametrize("form", ["split", "plain"])
def test_the_routers_matmul_has_fp32_accuracy_in_both_passes(form):
    x, kernel, dy = normal(0, (2, 48, 128), BF16), normal(1, (128, 24)), normal(2, (2, 48, 24))
    logits = jax.jit(getattr(router_matmul, f"{form}_logits"))(x, kernel)
    dx, dw = jax.jit(getattr(router_matmul, f"{form}_gradients"))(x, kernel, dy)
    # Two parts in place of three would be off by 2e-6.
    assert relative_error(logits, f64(x) @ f64(kernel)) < 4e-7
    assert relative_error(dw, np.einsum("bth,bte->he", f64(x), f64(dy))) < 4e-7
    # dx is the exact one rounded, but for near-ties. One product would get 40% wrong.
    assert dx.dtype == BF16
    assert np.mean(f64(dx) != f64((f64(dy) @ f64(kernel).T).astype(BF16))) < 0.01


def test_bf16_activations_give_the_gradients_of_their_fp32_values():
    x, kernel, dy = normal(0, (2, 5, 16), BF16), normal(1, (16, 4)), normal(2, (2, 5, 4))
    narrow, wide = (
        with_gradients(router_matmul.router_logits, own, kernel, cotangent=dy)
        for own in (x, x.astype(F32))
    )
    for found, right in zip(narrow, wide, strict=True):
        assert relative_error(found, right) < jnp.finfo(found.dtype).eps * 2


def test_groups_that_tie_are_taken_in_order_and_a_best_pair_may_tie():
    options = {"top_k": 2, "groups": 3, "top_groups": 1}
    assert choice([[0] * 6], [0, 0, 1, 1, 1, 1], **options) == [2, 3]
    assert choice([[0] * 6], [3, 0, 0, 0, 2, 2], **options) == [4, 5]


def test_an_index_that_names_no_expert_adds_to_no_load():
    experts = jnp.array([[[0, 2], [3, -1]], [[2, 2], [7, 1]]])
    assert routing_of(experts, jnp.ones(experts.shape), 3).load.tolist() == [1, 1, 3]


def test_biases_that_tie_in_bf16_do_not_tie():
    assert choice([[0, 0]], [7.00, 7.01]) == [1]


def test_vanishing_scores_give_finite_gradients():
    def total(kernel):
        routing = route(ONE, kernel, jnp.zeros(2), jnp.ones((1, 1), bool), **PLAIN)
        return routing.weights.sum() + routing.balance_loss

    assert np.isfinite(jax.grad(total)(jnp.array([[-60.0, -200.0]]))).all()


def test_the_bias_moves_against_the_load():
    moved = rebalanced(jnp.full(4, 7.0), jnp.array([9, 4, 3, 0]), 1e-3)
    np.testing.assert_allclose(moved, [6.999, 7, 7.001, 7.001], rtol=1e-7)


def test_dispatch_and_combine_equal_every_expert_on_every_token():
    experts = np.random.default_rng(0).permuted(np.tile(np.arange(5), (2, 9, 1)), axis=2)[..., :3]
    gains, x, weights = normal(1, (5, 4)), normal(2, (2, 9, 4)), normal(3, (2, 9, 3))

    def sparse(x, weights):
        order = sort_by_expert(jnp.asarray(experts))
        return combine(dispatch(x, order) * gains[np.sort(experts, None)], weights, order)

    def dense(x, weights):
        return jnp.einsum("btke,btk,ed,btd->btd", jax.nn.one_hot(experts, 5), weights, gains, x)

    results = (with_gradients(fn, x, weights, cotangent=x) for fn in (sparse, dense))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_both_sums_over_a_tokens_experts_are_fp32():
    order = sort_by_expert(jnp.arange(1024).reshape(1, 1, -1))
    rows = jnp.ones((1024, 1), BF16)
    assert combine(rows, jnp.ones((1, 1, 1024)), order).item() == 1024
    assert with_gradients(lambda x: dispatch(x, order), ONE, cotangent=rows)[1].item() == 1024
