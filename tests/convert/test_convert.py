"""`apply_policy` on stock NNX models, and `cast_moments` on stock optax states."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import audit
from support import BF16, F32, exhaustive, normal, relative_error

IDS = jnp.arange(64).reshape(2, 32) % 5


@pytest.fixture(autouse=True)
def _as_flax_needs():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class Scaled(nnx.Linear):
    def twice(self, x):
        return 2 * self(x)


class Stock(nnx.Module):
    def __init__(self, dtype=None, dropout=0.0):
        options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        biased = options | {"bias_init": nnx.initializers.normal(1)}
        self.embed = nnx.Embed(5, 32, **options)
        self.norm = nnx.LayerNorm(32, **options)
        self.attention = nnx.MultiHeadAttention(
            2, 32, decode=False, dropout_rate=dropout, deterministic=False, **biased
        )
        self.mix = nnx.Einsum("btd,dhk->bthk", (32, 4, 8), (4, 8), **biased)
        self.per_token = nnx.RMSNorm(32, reduction_axes=(2, 3), feature_axes=1, **options)
        self.general = nnx.LinearGeneral((4, 8), 32, axis=(-2, -1), precision="highest", **biased)
        self.groups = nnx.GroupNorm(32, num_groups=4, **options)
        self.head = Scaled(32, 5, **biased)

    def __call__(self, ids):
        x = self.attention(self.norm(self.embed(ids)))
        return self.head.twice(self.groups(self.general(self.per_token(self.mix(x)))))


def loss(model):
    return jnp.square(model(IDS).astype(F32) - 1).mean()


@pytest.mark.whole_steps
@pytest.mark.parametrize(
    ("preset", "least", "most"),
    [("fp32", 0, 1e-5), exhaustive("bf16", 1e-4, 0.03), exhaustive("fp8", 0.03, 0.25)],
)
def test_a_converted_model_computes_flaxs_function_with_flaxs_parameters(preset, least, most):
    stock, model = Stock(), Stock(BF16)
    jp.apply_policy(model, jp.Policy.named(preset))
    chex.assert_trees_all_equal(nnx.state(model, nnx.Param), nnx.state(stock, nnx.Param))
    found, expected = (nnx.jit(nnx.grad(loss))(m) for m in (model, stock))
    assert least <= relative_error(found, expected) < most


@pytest.mark.parametrize("dropout", [exhaustive(0.0), 0.1])
def test_a_converted_model_audits_clean(dropout):
    def rules(model):
        return {f.rule for f in audit.check(nnx.grad(loss), model, measure=False).findings}

    model = Stock(BF16, dropout)
    assert rules(model) == {"narrow-scatter", *["narrow-softmax"] * bool(dropout)}
    jp.apply_policy(model, jp.Policy.named("mxfp8"))
    assert not rules(model)


def test_it_reports_what_it_changed_and_what_it_could_not():
    class Own(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...]

    model, rngs = Stock(), nnx.Rngs(0)
    model.extra = nnx.List(
        [
            Own(2, 2, rngs=rngs),
            nnx.Conv(2, 2, 3, rngs=rngs),
            nnx.Linear(2, 2, dot_general=jnp.dot, rngs=rngs),
        ]
    )
    policy = jp.Policy.named("mxfp8", overrides={"attention/out": "fp32"})
    with pytest.warns(UserWarning, match="does not reach 1 layer"):
        report = jp.apply_policy(model, policy)
    assert report.changed["attention/query"] == "LinearGeneral, bfloat16 with MXFP8 matmuls"
    assert report.changed["attention/out"] == "LinearGeneral, float32"
    assert report.changed["head"] == "Scaled, bfloat16, through autocast"
    assert isinstance(model.head, Scaled)
    assert isinstance(model.head, jp.nn.Linear)
    assert report.changed["extra/0"] == "Own, bfloat16 with MXFP8 matmuls, through autocast"
    assert report.changed["extra/1"] == "Conv, bfloat16, through autocast"
    assert str(report).endswith("Not changed:\n  extra/2: Linear, which has its own dot_general")


def nested(adamw):
    labels = {"a": "adam", "b": "sgd", "c": "adam"}
    inner = optax.partition({"adam": adamw(1e-2), "sgd": optax.sgd(0.1, 0.9)}, labels)
    return optax.MultiSteps(optax.apply_if_finite(optax.chain(optax.clip(1), inner), 3), 2)


def test_a_run_switches_to_bf16_moments_and_back():
    def run(optimizer, params, state, steps):
        update = jax.jit(optimizer.update)
        for step in steps:
            updates, state = update(
                jax.tree.map(lambda x, step=step: normal(step, x.shape, F32), params), state, params
            )
            params = optax.apply_updates(params, updates)
        return params, state

    theirs, ours = nested(optax.adamw), nested(jp.optim.adamw)
    params = {name: jnp.zeros(64) for name in "abc"}
    params, state = run(theirs, params, theirs.init(params), range(4))
    narrow = jp.optim.cast_moments(state)
    chex.assert_trees_all_equal_shapes_and_dtypes(narrow, ours.init(params))
    assert sum(x.dtype == BF16 for x in jax.tree.leaves(narrow)) == 4
    switched, narrow = run(ours, params, narrow, range(4, 8))
    switched, _ = run(theirs, switched, jp.optim.cast_moments(narrow, F32), range(8, 12))
    assert 0 < relative_error(switched, run(theirs, params, state, range(4, 12))[0]) < 1e-3
    with pytest.raises(ValueError, match=r"holds no optax\.ScaleByAdamState"):
        jp.optim.cast_moments(optax.sgd(0.1).init(params))


def test_an_nnx_optimizers_state_is_converted_too():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    old, new = (nnx.Optimizer(model, f(0.1), wrt=nnx.Param) for f in (optax.adamw, jp.optim.adamw))
    old.update(model, gradients := jax.tree.map(jnp.ones_like, nnx.state(model)))
    new.opt_state = nnx.data(jp.optim.cast_moments(old.opt_state))
    new.update(model, gradients)
    mu = new.opt_state[0].mu["bias"][...]
    assert mu.dtype == BF16
    np.testing.assert_allclose(mu.astype(F32), 0.19, rtol=0.01)
