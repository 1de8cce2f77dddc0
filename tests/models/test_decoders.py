"""What holds for every next-token model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jaxprec import models
from jaxprec.convert import path_name
from jaxprec.models.hf.description import describe
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from jaxprec.train import CausalLM
from support import AXIS_TYPES, F32, GOLDEN, exhaustive, relative_error, user_mesh
from support.checkpoints import logits_of
from support.training import (
    dna_batch,
    loss_and_gradients,
    tiny_deepseek,
    tiny_llama,
    tiny_nemotron,
)

every_model = pytest.mark.parametrize("build", [tiny_llama, tiny_deepseek, tiny_nemotron])
one_model = pytest.mark.parametrize(
    "build", [exhaustive(tiny_llama), exhaustive(tiny_deepseek), tiny_nemotron]
)
every_preset = pytest.mark.parametrize("preset", [exhaustive("fp32"), exhaustive("bf16"), "mxfp8"])


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "nemotron_h"])
def test_logits_loss_gradients_and_experts_match_transformers(name):
    model, expected = models.from_pretrained(GOLDEN / name), np.load(GOLDEN / name / "expected.npz")
    ids = expected["input_ids"]
    labels = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    batch = {"input_ids": ids, "segment_ids": np.ones_like(ids), "labels": labels}
    task = CausalLM(balance_weight=0)

    @nnx.jit
    def outputs(model):
        loss = nnx.value_and_grad(lambda model: task.loss(model, batch, task.counts(batch))[0])
        return model(ids), model.features(ids)[1], *loss(model)

    logits, side, loss, gradients = outputs(model)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(loss, expected["loss"], atol=1e-5, rtol=0)
    if name != "llama":
        np.testing.assert_array_equal(
            np.sort(side["experts"]["layers/1"]), expected["experts/layer1"]
        )
    ours = {path_name(path): x[...] for path, x in nnx.to_flat_state(gradients)}
    stored = describe(GOLDEN / name / "config.json").architecture.tensors(model.config)
    on_disk = {key: x for s in stored if s.path in ours for key, x in s.split(ours[s.path])}
    keys = [key for key in expected if key.startswith("grad/")]
    assert len(keys) == 3
    for key in keys:
        assert relative_error(on_disk[key.removeprefix("grad/")], expected[key]) < 1e-4


@pytest.mark.whole_steps
@every_model
@pytest.mark.parametrize(
    ("preset", "tolerance"), [("fp32", 1e-5), exhaustive("bf16", 0.01), exhaustive("mxfp8", 0.01)]
)
@pytest.mark.slow
def test_a_packed_document_gives_the_logits_it_gives_alone(build, preset, tolerance):
    model, ids = build(preset), dna_batch(0, rows=1, length=40)["input_ids"]
    segments = np.array([[1] * 13 + [2] * 22 + [0] * 5], np.int32)
    packed = logits_of(model, ids, segments)
    chex.assert_type(packed, F32)
    assert relative_error(packed[:, 13:35], logits_of(model, ids[:, 13:35])) < tolerance
    unpacked = logits_of(model, ids, np.ones_like(ids))
    assert relative_error(unpacked[:, 13:35], packed[:, 13:35]) > 0.1
    # Not even the rounding depends on the neighbours.
    other = logits_of(model, np.where(segments == 2, ids, ids + 1), segments)
    np.testing.assert_array_equal(other[:, 13:35], packed[:, 13:35])


@pytest.mark.whole_steps
@every_model
@every_preset
@pytest.mark.slow
def test_later_tokens_never_change_earlier_logits(build, preset):
    model, ids = build(preset), dna_batch(0, rows=2, length=64)["input_ids"]
    # A token whose huge activations would move any scale that it shared with its neighbours.
    model.embed.embedding[7] = jnp.zeros(model.config.hidden_size).at[0].set(1e4)
    before = logits_of(model, ids)
    for position in (1, 31, 32, 63):
        after = logits_of(model, np.where(np.arange(64) == position, 7, ids).astype(np.int32))
        np.testing.assert_array_equal(before[:, :position], after[:, :position])
        assert not np.allclose(before[:, position], after[:, position])


@pytest.mark.whole_steps
@pytest.mark.parametrize(
    ("build", "preset"),
    [
        *((tiny_llama, "fp32"), exhaustive(tiny_deepseek, "fp32"), (tiny_nemotron, "fp32")),
        *((tiny_llama, "mxfp8"), (tiny_deepseek, "mxfp8"), exhaustive(tiny_nemotron, "mxfp8")),
    ],
)
@pytest.mark.slow
def test_what_padding_holds_changes_no_loss_or_gradient(build, preset):
    model, batch = build(preset), dna_batch(0)
    padding = batch["segment_ids"] == 0
    other = batch | {name: np.where(padding, 200, batch[name]) for name in ("input_ids", "labels")}
    results = loss_and_gradients(model, batch)
    chex.assert_tree_all_finite(results)
    chex.assert_trees_all_equal(results, loss_and_gradients(model, other))


@pytest.mark.whole_steps
@one_model
@pytest.mark.slow
def test_the_amount_of_padding_changes_no_loss_or_gradient(build):
    model, batch = build(), dna_batch(0)
    longer = {name: np.pad(x, ((0, 3), (0, 11))) for name, x in batch.items()}
    assert (
        relative_error(loss_and_gradients(model, longer), loss_and_gradients(model, batch)) < 1e-5
    )


@pytest.mark.whole_steps
@one_model
@pytest.mark.parametrize("axis_type", [exhaustive(AXIS_TYPES[0]), AXIS_TYPES[1]])
@pytest.mark.slow
def test_the_model_works_under_a_users_mesh(build, axis_type):
    expected = loss_and_gradients(build(), dna_batch(0))
    with jax.set_mesh(user_mesh(axis_type)):
        actual = loss_and_gradients(build(), jax.device_put(dna_batch(0), P("rows")))
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "size", "predictors"),
    [
        ("og2-7b", 6_981_685_248, 0),
        ("deepseek-v3", pytest.approx(671.03e9, abs=5e6), 11.6e9),
        ("nemotron-3-ultra", pytest.approx(549.31e9, abs=5e6), 11.2e9),
    ],
)
@pytest.mark.whole_steps
@pytest.mark.slow
def test_the_published_sizes(recipe, size, predictors):
    experiment = Experiment(load_recipe(recipe, ["data.path=unused"]))
    params = nnx.to_pure_dict(nnx.state(nnx.eval_shape(experiment.build_model), nnx.Param))
    extra = sum(x.size for x in jax.tree.leaves(params.pop("mtp", {})))
    assert sum(x.size for x in jax.tree.leaves(params)) == size
    assert extra == pytest.approx(predictors, abs=5e7)


def test_only_the_distances_between_given_positions_matter():
    model, ids = tiny_llama(num_layers=1), dna_batch(0, rows=1)["input_ids"]
    logits = nnx.jit(lambda model, at: model(ids, positions=at))
    default, order = logits_of(model, ids), np.arange(ids.shape[1], dtype=np.int32)[None]
    assert relative_error(logits(model, order + 100), default) < 1e-4
    assert relative_error(logits(model, order * 3), default) > 1e-2
    with pytest.raises(ValueError, match=r"positions must have shape \(1, 24\), not \(1, 23\)"):
        model(ids, positions=order[:, 1:])


def test_fp32_residual_keeps_what_bf16_rounds_away():
    def hidden(preset, **options):
        """Each layer adds 2.4e-3 to a stream of about 1, which is under BF16's half step."""
        model = tiny_nemotron(preset, pattern="-" * 24, intermediate_size=8, mtp_depth=0, **options)
        model.embed.embedding[...] = jnp.ones_like(model.embed.embedding[...])
        for layer in model.layers:
            layer.mixer.up.kernel[...] = jnp.full((32, 8), 1 / 32)
            layer.mixer.down.kernel[...] = jnp.zeros((8, 32)).at[:, 0].set(3e-4)
            layer.norm.scale[...] = jnp.ones(32)
        model.norm.scale[...] = jnp.ones(32)
        features = nnx.jit(lambda model: model.features(np.zeros((1, 1), np.int32))[0])(model)
        return float(features[0, 0, 0] / features[0, 0, 1])

    assert hidden("bf16", fp32_residual=True) == pytest.approx(1 + 24 * 8 * 3e-4, abs=8e-3)
    assert hidden("bf16") == 1
