"""Autocast on other people's models, beside a plain cast and Qwix."""

import functools

import jax
import numpy as np
import optax
import pytest

import jaxprec as jp
from support import other_models, relative_error
from support.jaxpr_matmuls import matmuls, precisions
from support.other_models import linen_moe, nnx_mamba

pytestmark = pytest.mark.whole_steps


@pytest.fixture(autouse=True)
def _as_they_are_written():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@functools.cache
def small(make):
    return make(width=32, layers=1, rows=8, length=16)


def cases(in_ci):
    return pytest.mark.parametrize(
        ("make", "preset"),
        [
            pytest.param(make, preset, marks=in_ci.get((make, preset), pytest.mark.exhaustive))
            for make in other_models.CASES
            for preset in ("bf16", "fp8")
        ],
    )


@cases({(make, "fp8"): () for make in other_models.CASES} | {(linen_moe, "bf16"): ()})
def test_every_weight_matmul_is_narrowed_but_the_head_and_the_routers(make, preset):
    case = small(make)
    args = jax.eval_shape(case.init, jax.random.key(0)), case.batch(0)
    loss, plain = jp.autocast(case.loss, jp.Policy.named(preset)), matmuls(case.loss, *args)
    against_weights = [x for x in plain if x.weight]
    expected = {
        x.weight: {
            case.exemption(x.weight)
            or ("fp8" if preset == "fp8" and not x.is_convolution else "bfloat16")
        }
        for x in against_weights
    }
    assert len(expected) > 2
    assert precisions(matmuls(loss, *args)) == expected
    both_passes = [x.precision for x in matmuls(jax.grad(loss), *args)]
    assert both_passes.count("fp8") == 3 * sum(
        expected[x.weight] == {"fp8"} for x in against_weights
    )
    if make is not nnx_mamba:  # Its products with the decays are FP32.
        routers = sum(expected[x.weight] == {"float32"} for x in against_weights)
        assert len(both_passes) - sum(map(both_passes.count, ("fp8", "bfloat16"))) == 3 * routers


@functools.cache
def in_fp32(make):
    """Draws of parameters and a batch, with gradients. One flipped ReLU or expert spoils a draw."""
    case = small(make)
    init, gradient = jax.jit(case.init), jax.jit(jax.grad(case.loss))
    draws = [(init(jax.random.key(seed)), case.batch(seed)) for seed in range(16)]
    return [(args, gradient(*args)) for args in draws]


@cases({(nnx_mamba, "fp8"): pytest.mark.slow})
def test_it_trains_with_gradients_as_good_as_its_rivals(make, preset):
    case = small(make)
    rival = (
        other_models.with_qwix(case) if preset == "fp8" else other_models.plainly_cast(case.loss)
    )
    ours, theirs = (
        jax.jit(jax.value_and_grad(loss))
        for loss in (jp.autocast(case.loss, jp.Policy.named(preset)), rival)
    )
    error, bound = (
        np.mean([relative_error(step(*args)[1], exact) for args, exact in in_fp32(make)])
        for step in (ours, theirs)
    )
    print(f"{make.__name__} in {preset}: gradient error {error:.4f}, the rival's {bound:.4f}")
    assert 1e-4 < error <= 1.1 * bound

    (params, _), optimizer, losses = in_fp32(make)[0][0], optax.adam(1e-2), []
    state = optimizer.init(params)

    @jax.jit
    def update(gradients, state, params):
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    for step in range(60):
        loss, gradients = ours(params, case.batch(step))
        params, state = update(gradients, state, params)
        losses.append(loss)
    assert losses[-1] < losses[0] / 3
