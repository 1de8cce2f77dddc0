"""Routers, experts and multi-token prediction, inside whole models and whole training steps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file
from scipy.special import log_softmax

import jaxprec as jp
from jaxprec import models, train
from jaxprec.sharding.trees import split_model
from support import BF16, F32, exhaustive, f64, relative_error
from support.checkpoints import logits_of
from support.training import (
    dna_batch,
    loss_and_gradients,
    make_steps,
    read_metrics,
    step_gradients,
    tiny_deepseek,
    tiny_nemotron,
)

pytestmark = pytest.mark.whole_steps
both_models = pytest.mark.parametrize("build", [tiny_deepseek, tiny_nemotron])
one_model = pytest.mark.parametrize("build", [exhaustive(tiny_deepseek), tiny_nemotron])
# Values near 7 that BF16 cannot tell apart.
CLOSE = (7 + np.arange(8) / 1000).astype(np.float32)


def moe(model):
    layer = model.layers[1]
    return layer.mlp if hasattr(layer, "mlp") else layer.mixer


@pytest.mark.parametrize("build", [tiny_deepseek, tiny_nemotron])
@pytest.mark.parametrize("preset", ["bf16", "mxfp8"])
@pytest.mark.exhaustive
def test_an_expert_with_no_tokens_gets_a_gradient_of_exactly_zero(build, preset):
    model = build(preset)
    moe(model).router.bias.set_value(jnp.array([0, 0, 9.0, 9, 0, 0, 0, 0]))
    # Twice, so that the second finds used buffers.
    for step in (0, 1):
        _, gradients = loss_and_gradients(model, dna_batch(step))
        for gradient in jax.tree.leaves(moe(gradients).experts):
            assert np.asarray(gradient).any((1, 2)).nonzero()[0].tolist() == [2, 3]


@pytest.mark.slow
def test_no_token_is_dropped_when_all_choose_the_same_experts():
    model, batch = tiny_deepseek(), dna_batch(0)
    moe(model).router.bias.set_value(jnp.array([9.0, 9, 0, 0, 0, 0, 0, 0]))
    features = nnx.jit(lambda model, *inputs: model.features(*inputs))
    ids, segments = batch["input_ids"], batch["segment_ids"]
    hidden, side = features(model, ids, segments)
    assert side["expert_load"]["layers/1"].tolist() == [(segments != 0).sum()] * 2 + [0] * 6
    assert relative_error(features(model, ids[-1:], segments[-1:])[0], hidden[-1:]) < 1e-5


@both_models
def test_a_policy_quantizes_experts_and_leaves_routers_and_decay_in_fp32(build):
    model = build()
    jp.apply_policy(model, jp.Policy.named("mxfp8", param_dtype="bf16"))
    assert moe(model).experts.down.matmul == "mxfp8"
    wide = {path[-2:] for path, x in nnx.to_flat_state(nnx.state(model)) if x.dtype == F32}
    assert {("router", "kernel"), ("router", "bias")} <= wide
    assert (("core", "a_log") in wide) == (("core", "dt_bias") in wide) == (build is tiny_nemotron)
    assert {owner for owner, _ in wide} <= {"router", "core"}


@pytest.mark.parametrize(
    ("build", "message"), [(tiny_deepseek, "balancing bias"), (tiny_nemotron, "a_log")]
)
def test_a_blanket_cast_is_refused_where_it_would_do_harm(build, message):
    model = build("bf16")
    nnx.update(model, jax.tree.map(lambda x: x.astype(BF16), nnx.state(model)))
    with pytest.raises(jp.JaxprecError, match=f"{message} must be FP32"):
        logits_of(model, dna_batch(0)["input_ids"])


def test_the_bias_and_the_decay_survive_a_bf16_export_and_import(tmp_path):
    model = tiny_nemotron()
    moe(model).router.bias.set_value(jnp.asarray(CLOSE))
    models.save_pretrained(model, tmp_path, dtype=BF16)
    assert load_file(tmp_path / "model.safetensors")["lm_head.weight"].dtype == BF16
    again = models.from_pretrained(tmp_path, policy=jp.Policy.named("bf16", param_dtype="bf16"))
    np.testing.assert_array_equal(moe(again).router.bias[...], CLOSE)
    for name in ("a_log", "dt_bias"):
        np.testing.assert_array_equal(
            *(getattr(m.layers[0].mixer.core, name) for m in (model, again))
        )


@pytest.mark.slow
@one_model
def test_the_loss_adds_each_depths_loss_within_documents(build):
    model, batch = build(mtp_depth=2), dna_batch(0)
    ids, segments, labels = batch.values()
    task = train.CausalLM(mtp_weight=0.3, balance_weight=0.5)

    @nnx.jit
    def outputs(model):
        hidden, side = model.features(ids, segments)
        logits = [model.logits(state) for state in (hidden, *side["mtp_hidden"])]
        counts = task.counts(batch)
        losses = task.loss(model, batch, counts)[0], task.evaluate(model, batch, counts)["loss"]
        return logits, side["balance_loss"], *losses

    logits, balance, loss, eval_loss = outputs(model)
    totals = np.zeros(3)
    for row, at in zip(*((labels >= 0) & (segments != 0)).nonzero(), strict=True):
        for depth in range(min(at, 2) + 1):
            if segments[row, at - depth] == segments[row, at]:
                totals[depth] -= log_softmax(f64(logits[depth])[row, at - depth])[labels[row, at]]
    means = totals / ((labels >= 0) & (segments != 0)).sum()
    expected = means[0] + 0.3 * means[1:].mean() + 0.5 * float(balance) / (segments != 0).sum()
    np.testing.assert_allclose([loss, eval_loss], [expected, means[0]], rtol=1e-5)


@one_model
@pytest.mark.slow
def test_a_depth_sees_as_far_as_its_own_token_and_no_further(build):
    model, ids = build("mxfp8", mtp_depth=2), dna_batch(0, rows=1)["input_ids"]
    states = nnx.jit(lambda model, ids: model.features(ids)[1]["mtp_hidden"])
    changed = np.where(np.arange(24) == 10, 7, ids).astype(np.int32)
    for depth, (a, b) in enumerate(zip(states(model, ids), states(model, changed), strict=True), 1):
        assert (np.asarray(a) != np.asarray(b)).any(-1).argmax() == 10 - depth


@pytest.mark.parametrize("build", [exhaustive(tiny_deepseek), tiny_nemotron])
@pytest.mark.slow
def test_meshes_microbatches_scanning_and_remat_change_no_gradient(build):
    deeper = {"num_layers": 3} if build is tiny_deepseek else {"pattern": "MEME"}
    batch = dna_batch(0, rows=16)
    loss, gradients = loss_and_gradients(build(**deeper), batch)
    mesh = {"data": 2, "fsdp": 2, "expert": 2, "microbatches": 2}
    actual = step_gradients(build(**deeper, remat="keep_matmuls"), batch, **mesh)
    assert relative_error(actual, (loss, nnx.to_pure_dict(gradients))) < 1e-5


@pytest.mark.slow
def test_the_bias_follows_the_whole_batchs_load_and_a_skipped_step_leaves_it():
    model, batch = tiny_deepseek(), dna_batch(0, rows=16)
    side = nnx.jit(lambda m: m.features(batch["input_ids"], batch["segment_ids"])[1])(model)
    steps = make_steps(model, task=train.CausalLM(bias_rate=0.25), data=2, expert=2, microbatches=2)
    state, metrics = steps.train(steps.start(model), steps.place(batch))
    before, after = split_model(model)[1], jax.device_get(state.variables)
    loads = [side["expert_load"][path] for path in ("layers/1", "mtp/0/layers/0")]
    for old, new, load in zip(*map(jax.tree.leaves, (before, after)), map(f64, loads), strict=True):
        np.testing.assert_allclose(new - old, 0.25 * np.sign(load.mean() - load), atol=1e-6)
    load = f64(loads[0])
    assert metrics["expert_load_max/layers/1"] == pytest.approx(load.max() / load.mean())
    assert metrics["expert_load_min/layers/1"] == pytest.approx(load.min() / load.mean())

    broken = batch | {"labels": np.full_like(batch["labels"], 999)}
    state, metrics = steps.train(state, steps.place(broken))
    assert metrics["skipped_steps"] == 1
    chex.assert_trees_all_equal(jax.device_get(state.variables), after)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_mxfp8_run_resumes_bit_for_bit_with_its_bias_in_fp32(tmp_path):
    def run(name, steps):
        model = tiny_nemotron("mxfp8", mtp_depth=0, pattern="ME")
        moe(model).router.bias.set_value(jnp.asarray(CLOSE))
        options = {"policy": jp.Policy.named("mxfp8"), "mesh": train.make_mesh(data=1, expert=2)}
        optimizer = optax.chain(optax.clip_by_global_norm(1), jp.optim.adamw(1e-2))
        folder = tmp_path / name
        train.fit(
            model, train.CausalLM(), optimizer, dna_batch, steps=steps, run_dir=folder, **options
        )
        return jax.device_get(split_model(model))

    run("broken", 1)
    resumed = run("broken", 3)
    chex.assert_trees_all_equal(resumed, run("unbroken", 3))
    (bias,) = jax.tree.leaves(resumed[1])
    assert 0 < np.abs(bias - CLOSE).max() < 3.1e-3
    assert read_metrics(tmp_path / "broken")[-1]["expert_load_max/layers/1"] >= 1


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (tiny_deepseek, {"experts_per_token": 5}, "groups hold only 4 experts"),
        (tiny_deepseek, {"groups_per_token": 5}, "cannot exceed expert_groups"),
        (tiny_deepseek, {"expert_groups": 8}, "groups of two or more"),
        (tiny_deepseek, {"mtp_depth": -1}, "mtp_depth must be 0 or more"),
        (tiny_nemotron, {"pattern": "MXE"}, "must be made of M"),
        (tiny_nemotron, {"pattern": "M-"}, "intermediate_size must be set"),
        (tiny_nemotron, {"mamba_groups": 3}, "mamba_groups must divide mamba_heads"),
        (tiny_nemotron, {"time_step_limit": (1, 0.5)}, "time_step_limit must rise"),
    ],
)
def test_a_bad_config_is_named(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)
