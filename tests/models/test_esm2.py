import chex
import jax
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models
from support import GOLDEN, exhaustive, relative_error
from support.checkpoints import logits_of

EXPECTED = dict(np.load(GOLDEN / "esm2" / "expected.npz"))
MASK = 32


def golden(preset="fp32"):
    return models.from_pretrained(GOLDEN / "esm2", policy=jp.Policy.named(preset))


@nnx.jit
@nnx.value_and_grad
def loss_and_gradients(model, ids):
    labels = EXPECTED["labels"]
    total = jp.cross_entropy(model(ids, EXPECTED["attention_mask"]), labels).sum()
    return total / float((labels >= 0).sum())


def test_logits_loss_and_gradients_match_transformers():
    model, ids, real = golden(), EXPECTED["input_ids"], EXPECTED["attention_mask"]
    logits = logits_of(model, ids, real)
    np.testing.assert_allclose(logits[real == 1], EXPECTED["logits"][real == 1], atol=1e-4)
    loss, gradients = loss_and_gradients(model, ids)
    np.testing.assert_allclose(loss, EXPECTED["loss"], atol=1e-5)
    for name, gradient in {
        "embeddings.word_embeddings.weight": gradients.embed.embedding[...],
        "encoder.layer.0.attention.self.query.weight": gradients.layers[0]
        .attention.qkv.kernel[:, :64]
        .T,
        "encoder.layer.1.output.dense.bias": gradients.layers[1].mlp.down.bias[...],
    }.items():
        assert relative_error(gradient, EXPECTED[f"grad/esm.{name}"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "tolerance"), [("fp32", 1e-5), exhaustive("mxfp8", 0.01)])
def test_token_dropout_counts_each_protein_alone_padded_or_packed(preset, tolerance):
    model = golden(preset)
    light, heavy, padding = (
        [0, 5, 6, MASK, 7, 8, 9, 2],
        [0, MASK, MASK, 11, MASK, MASK, MASK, 2],
        [MASK] * 8,
    )
    alone = logits_of(model, np.array([light, heavy]))
    rows = np.array([light + heavy + padding, heavy + padding + padding])
    together = logits_of(model, rows, np.array([[1, 2, 0], [1, 0, 0]]).repeat(8, axis=1))
    for actual, expected in [
        (together[0, :8], alone[0]),
        (together[0, 8:16], alone[1]),
        (together[1, :8], alone[1]),
    ]:
        assert relative_error(actual, expected) < tolerance
    chex.assert_tree_all_finite(together)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["fp32", exhaustive("mxfp8")])
def test_what_padding_holds_changes_no_loss_or_gradient(preset):
    model, ids, padding = golden(preset), EXPECTED["input_ids"], EXPECTED["attention_mask"] == 0
    assert padding.any()
    for filler in (MASK, 7):
        other = np.where(padding, filler, ids).astype(np.int32)
        chex.assert_trees_all_equal(
            loss_and_gradients(model, other), loss_and_gradients(model, ids)
        )


def test_the_head_is_never_quantized():
    model = golden("mxfp8")
    assert (model.head.dense.matmul, model.layers[0].mlp.up.matmul) == ("native", "mxfp8")
    assert jax.eval_shape(model, EXPECTED["input_ids"]).dtype == np.float32
