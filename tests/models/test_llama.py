import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jaxprec.configs import find_recipe
from jaxprec.models import _BUILT_IN, from_pretrained
from jaxprec.train import CausalLM
from jaxprec.train.recipe import load_recipe
from jaxprec.train.run import Parts
from support import AXIS_TYPES, BF16, F32, GOLDEN, relative_error, user_mesh
from support.checkpoints import logits_of
from support.training import dna_batch, tiny_llama

PRESETS = ["fp32", "bf16", "mxfp8"]


@nnx.jit
def loss_and_gradients(model, batch):
    task = CausalLM()
    return nnx.value_and_grad(lambda model: task.loss(model, batch, task.counts(batch))[0])(model)


def test_logits_loss_and_gradients_match_transformers():
    model, expected = from_pretrained(GOLDEN / "llama"), np.load(GOLDEN / "llama" / "expected.npz")
    ids = expected["input_ids"]
    np.testing.assert_allclose(logits_of(model, ids), expected["logits"], atol=1e-4)
    labels = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    batch = {"input_ids": ids, "segment_ids": np.ones_like(ids), "labels": labels}
    loss, gradients = loss_and_gradients(model, batch)
    np.testing.assert_allclose(loss, expected["loss"], atol=1e-5)
    for name, gradient in {
        "embed_tokens": gradients.embed.embedding[...],
        "layers.0.self_attn.k_proj": gradients.layers[0].attention.qkv.kernel[:, 64:96].T,
        "layers.1.post_attention_layernorm": gradients.layers[1].mlp_norm.scale[...],
    }.items():
        assert relative_error(gradient, expected[f"grad/model.{name}.weight"]) < 1e-4


@pytest.mark.parametrize(("preset", "tolerance"), [("fp32", 1e-5), ("bf16", 0.01), ("mxfp8", 0.01)])
def test_a_packed_document_gives_the_logits_it_gives_alone(preset, tolerance):
    model, ids = tiny_llama(preset), dna_batch(0, rows=1, length=40)["input_ids"]
    packed = logits_of(model, ids, np.array([[1] * 13 + [2] * 22 + [0] * 5]))
    chex.assert_type(packed, F32)
    assert relative_error(packed[:, 13:35], logits_of(model, ids[:, 13:35])) < tolerance
    assert relative_error(logits_of(model, ids)[:, 13:35], packed[:, 13:35]) > 0.1


@pytest.mark.parametrize("preset", PRESETS)
def test_later_tokens_never_change_earlier_logits(preset):
    model, ids = tiny_llama(preset), dna_batch(0, rows=2, length=64)["input_ids"]
    # A token whose huge activations would move any scale that it shared with its neighbours.
    model.embed.embedding[7] = jnp.zeros(64).at[0].set(1e4)
    before = logits_of(model, ids)
    for position in (1, 31, 32, 63):
        after = logits_of(model, np.where(np.arange(64) == position, 7, ids).astype(np.int32))
        np.testing.assert_array_equal(before[:, :position], after[:, :position])
        assert not np.allclose(before[:, position], after[:, position])


@pytest.mark.parametrize("preset", PRESETS)
def test_what_padding_holds_changes_no_loss_or_gradient(preset):
    model, batch = tiny_llama(preset), dna_batch(0)
    padding = batch["segment_ids"] == 0
    other = batch | {name: np.where(padding, 200, batch[name]) for name in ("input_ids", "labels")}
    chex.assert_trees_all_equal(loss_and_gradients(model, batch), loss_and_gradients(model, other))


def test_the_embeddings_gradient_on_dna_is_accurate_in_bf16():
    batch = dna_batch(0, rows=64, length=128)
    narrow, wide = (loss_and_gradients(tiny_llama(p), batch)[1].embed for p in ("bf16", "fp32"))
    assert relative_error(narrow, wide) < 0.02


def test_casting_the_whole_model_cannot_reach_rope():
    model = tiny_llama("bf16")
    nnx.update(model, jax.tree.map(lambda x: x.astype(BF16), nnx.state(model)))
    ids = dna_batch(0, rows=1, length=2048)["input_ids"]
    assert (
        relative_error(logits_of(model, ids)[:, -256:], logits_of(tiny_llama(), ids)[:, -256:])
        < 0.02
    )


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_the_model_works_under_a_users_mesh(axis_type):
    expected = loss_and_gradients(tiny_llama(), dna_batch(0))
    with jax.set_mesh(user_mesh(axis_type)):
        actual = loss_and_gradients(tiny_llama(), jax.device_put(dna_batch(0), P("rows")))
    assert relative_error(actual, expected) < 1e-5


def test_opengenome2_has_its_published_size():
    parts = Parts(load_recipe(find_recipe("og2-7b"), ["data.path=unused"]), _BUILT_IN)
    shapes = nnx.state(nnx.eval_shape(parts.build_model))
    assert sum(x.size for x in jax.tree.leaves(shapes)) == 6_981_685_248


def test_opengenome2s_initialisation():
    narrower = ["model.hidden_size=128", "model.intermediate_size=128", "data.path=unused"]
    model = Parts(load_recipe(find_recipe("og2-7b"), narrower), _BUILT_IN).build_model()
    block = model.layers[5]
    kernels = [
        block.attention.qkv,
        block.mlp.gate_up,
        model.head,
        block.attention.out,
        block.mlp.down,
    ]
    stds = [np.std(model.embed.embedding[...])] + [np.std(layer.kernel[...]) for layer in kernels]
    np.testing.assert_allclose(stds, [1, 0.02, 0.02, 0.02, 0.0025, 0.0025], rtol=0.03)
    np.testing.assert_array_equal(block.mlp_norm.scale[...], 1)
