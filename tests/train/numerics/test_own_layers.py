"""A survey of models that were not written for jaxprec."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.train.numerics.report import by_measure
from jaxprec.train.numerics.survey import Survey
from support.training import make_steps

pytestmark = [pytest.mark.whole_steps, pytest.mark.exhaustive]

X = np.random.default_rng(0).normal(size=(4, 6, 32)).astype(np.float32)


class Squares(train.Task):
    def counts(self, batch):
        return {"tokens": jnp.int32(batch.size)}

    def loss(self, model, batch, counts):
        return jnp.square(model(batch).astype(jnp.float32)).sum() / counts["tokens"], {}


@pytest.fixture(autouse=True)
def _as_users_have_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def survey(model, task=None, **mesh):
    steps = make_steps(model, task=task or Squares(), optimizer=optax.sgd(0.1), **mesh)
    own, state = Survey(steps, 1.0), steps.start(model)
    findings = own.after(own.before(state, steps.place(X)), state)
    return by_measure(own.read(findings, np.zeros(len(jax.tree.leaves(state.params)))))


class Raw(nnx.Module):
    def __init__(self, outlier, matmul=jnp.matmul):
        kernel = np.random.default_rng(1).normal(0, 0.2, (32, 32)).astype(np.float32)
        kernel[0, 0] = outlier
        self.kernel, self.matmul_of = nnx.Param(kernel), matmul

    def __call__(self, x):
        return x + jnp.tanh(self.matmul_of(x, self.kernel[...]))


class Listed(nnx.Module):
    def __init__(self, *blocks):
        self.blocks = nnx.List(blocks)

    def __call__(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks, x)


def test_matmuls_that_autocast_or_a_jitted_helper_quantizes_are_told_apart():
    helper = jax.jit(lambda x, w: jp.fp8.dot_general(x, w, (((2,), (0,)), ((), ()))))
    converted = Listed(Raw(1), Raw(1e6), Raw(1))
    jp.apply_policy(converted, jp.Policy.named("fp8"))
    for model in (converted, Listed(Raw(1, helper), Raw(1e6, helper), Raw(1, helper))):
        flushed = survey(model)["flushed"]
        assert flushed["blocks/0/w"] < 0.01 < 0.9 < flushed["blocks/1/w"]


def test_flaxs_attention_with_dropout_and_batch_norm_on_two_devices():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(self.attention(x, mask=np.tri(6, dtype=bool))))

    model = Net(nnx.Rngs(0))
    scores = np.einsum("bqhd,bkhd->bhqk", model.attention.query(X), model.attention.key(X)) / 4
    jp.apply_policy(model, jp.Policy.named("fp8"))
    found = survey(model, data=2)
    assert found["attention_logit"] == {"attention": pytest.approx(np.tril(scores).max(), 0.1)}
    assert found["activation_rms"]["norm"] == pytest.approx(1, 0.02)
    assert 20 < found["snr_db"]["attention/query/dy"] < 30


def test_layers_that_nnx_scans_count_as_one_and_a_loss_may_be_a_gradient():
    class Scanned(nnx.Module):
        def __init__(self):
            self.blocks = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0), 3)
            )

        def __call__(self, x):
            each = nnx.remat(lambda x, block: jnp.tanh(block(x)))
            return nnx.scan(each, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)

    class Forces(Squares):
        def loss(self, model, batch, counts):
            graph, state = nnx.split(model)
            energy = lambda x: nnx.merge(graph, state, copy=True)(x).sum()  # noqa: E731
            return jnp.square(jax.grad(energy)(batch)).sum(), {}

    x, outputs, model = X, [], Scanned()
    for kernel in model.blocks.kernel[...]:
        outputs.append(x @ np.asarray(kernel))
        x = np.tanh(outputs[-1])
    expected = {"blocks": pytest.approx(np.sqrt(np.square(outputs).mean()), 1e-3)}
    for task in (Squares(), Forces()):
        assert survey(model, task)["activation_rms"] == expected
