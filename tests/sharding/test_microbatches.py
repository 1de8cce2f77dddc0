"""Micro-batches give what JAX gives for the whole batch, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.errors import InputError
from support import normal, relative_error

FP32 = jp.Policy.named("fp32")
W, X = np.asarray(normal(0, (5, 3))), np.asarray(normal(1, (12, 5)))
MASK = np.array([1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 0, 0], bool)
"""Of three micro-batches, one has four labels, one has one, and one has none."""


def each(w, x):
    return jnp.square(x @ w).sum(1)


def looped(w, x, _):
    return jax.lax.scan(lambda total, k: (total + k * each(w, x).mean(), None), 1.0, W[0])[0]


@jax.custom_vjp
def normalized_backwards(y):
    return y


normalized_backwards.defvjp(lambda y: (y, None), lambda _, dy: (dy / jnp.linalg.norm(dy),))

SOUND = {
    "mean": lambda w, x, _: each(w, x).mean(),
    "sum, and a penalty": lambda w, x, _: each(w, x).sum() + jnp.square(w).sum() + 1,
    "masked mean": lambda w, x, mask: each(w, x).mean(where=mask),
    "two counts": lambda w, x, mask: (
        jnp.where(mask, each(w, x), 0).sum() / jnp.maximum(mask.sum(), 1).astype(float)
        + (x @ w).sum() / len(x)
    ),
    "weights that add to one": lambda w, x, _: each(w, x) @ jax.nn.softmax(x[:, 0]),
    "centred inputs": lambda w, x, _: each(w, x - x.mean(0, keepdims=True)).mean(),
    "a mean in a loop": looped,
    "a mean under remat": jax.checkpoint(lambda w, x, _: each(w, x).mean()),
    "a row at a time": lambda w, x, _: jax.lax.map(lambda r: (r @ w).max() / len(x), x).sum(),
    "own rows' labels": lambda w, x, mask: (x @ w)[jnp.arange(len(x)), mask.astype(int)].mean(),
    "mixup": lambda w, x, _: each(w, x + x[::-1]).mean(),
    "the first half": lambda w, x, _: jnp.where(jnp.arange(len(x)) < 6, each(w, x), 0).sum(),
    "noise": lambda w, x, _: each(w, x + jax.random.normal(jax.random.key(0), x.shape)).mean(),
}
MIXED = {
    "contrastive": lambda w, x, _: jax.nn.logsumexp((x @ w) @ (x @ w).T, 1).mean(),
    "batch norm": lambda w, x, _: jnp.square(x @ w - (x @ w).mean(0, keepdims=True)).mean(),
    "a root of a mean": lambda w, x, _: jnp.sqrt(each(w, x).mean()),
    "the worst row": lambda w, x, _: each(w, x).max(),
    "neighbours": lambda w, x, _: (jnp.roll(each(w, x), 1) * x[:, 0]).mean(),
    "neighbours by index": lambda w, x, _: (
        each(w, x)[(jnp.arange(len(x)) + 1) % len(x)] * x[:, 0]
    ).mean(),
    "a count under remat": jax.checkpoint(lambda w, x, mask: each(w, x).mean(where=mask)),
    "a gradient that mixes": lambda w, x, _: jnp.square(normalized_backwards(x @ w)).sum(),
}


def test_sound_losses_are_the_whole_batchs():
    def of_each(transform):
        return {name: transform(loss)(W, X, MASK) for name, loss in SOUND.items()}

    ours = jax.jit(lambda: of_each(lambda loss: jp.value_and_grad(loss, FP32, microbatches=3)))()
    for name, expected in jax.jit(lambda: of_each(jax.value_and_grad))().items():
        assert relative_error(ours[name][0], expected[0]) < 1e-5, name
        assert relative_error(ours[name][1], expected[1]) < 1e-5, name


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("name", MIXED)
def test_a_loss_that_they_would_change_is_refused(name, count):
    with pytest.raises(InputError, match="Set microbatches to 1"):
        jax.eval_shape(jp.value_and_grad(MIXED[name], FP32, microbatches=count), W, X, MASK)


def test_aux_and_state_are_the_whole_batchs():
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.dropout = nnx.Param(jnp.asarray(W)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            self.seen = nnx.metrics.Average()

    def loss(model, x, *, labels, name):
        logits = model.dropout(x) @ model.w[...]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        model.seen.update(values=losses)
        aux = {"right": (logits.argmax(1) == labels).sum(), "logits": logits, "rows": len(x)}
        aux["any"] = jax.checkpoint(lambda y: (y > 0).any())(logits)
        aux |= {"perplexity": jnp.exp(losses.mean()), name: losses.max(), "flat": logits.ravel()}
        return losses.mean(), aux

    def run(transform):
        def step(model):
            return transform(model, X, labels=MASK.astype(np.int32), name="worst")

        with jax.numpy_dtype_promotion("standard"):
            return nnx.jit(step)(model := Model()), nnx.state(model, nnx.Not(nnx.RngKey))

    ours = run(jp.value_and_grad(loss, FP32, has_aux=True, microbatches=4))
    expected = run(lambda *args, **options: nnx.value_and_grad(
        lambda model: loss(model, args[1], **options), has_aux=True
    )(args[0]))  # fmt: skip
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), ours, expected)


def test_many_small_gradients_add_up_in_bf16():
    """Rounded to nearest, a sum of equal addends would stop at the 256th."""

    def loss(w, x):
        return (w[None] * x).sum()

    policy = jp.Policy.named("fp32", grad_dtype="bf16")
    _, total = jp.value_and_grad(loss, policy, microbatches=1024)(jnp.ones(64), jnp.ones((1024, 1)))
    assert total.dtype == jnp.bfloat16
    assert abs(np.asarray(total, float).mean() - 1024) < 30


@pytest.mark.parametrize(
    ("loss", "arguments", "count", "message"),
    [
        (SOUND["mean"], (X, MASK), 5, "12 rows do not divide into 5.*microbatches=4"),
        (lambda w: each(w, X).mean(), (), 2, "must be an argument"),
        (lambda w, x: each(w, x) @ X[:, 0], (X,), 2, "must take 6 rows for its 12"),
    ],
)
def test_a_batch_that_cannot_be_split_is_refused(loss, arguments, count, message):
    with pytest.raises(InputError, match=message):
        jp.value_and_grad(loss, FP32, microbatches=count)(W, *arguments)


def test_frozen_parameters_are_not_taken_for_the_batch():
    def loss(w, frozen, x):
        return each(w, x @ frozen["up"] @ frozen["down"]).mean()

    frozen = {"up": np.ones((5, 40), "f"), "down": np.ones((40, 5), "f")}
    ours = jp.value_and_grad(loss, FP32, microbatches=3)(W, frozen, X)
    assert relative_error(ours, jax.jit(jax.value_and_grad(loss))(W, frozen, X)) < 1e-5
