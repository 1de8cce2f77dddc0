"""transformers as the judge of what we read and write, with options that the goldens lack."""

import importlib

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxprec as jp
from jaxprec import models
from support import normal, require
from support.checkpoints import edited_copy, logits_of
from support.training import tiny_deepseek, tiny_nemotron

pytestmark = pytest.mark.parity

IDS = np.random.default_rng(0).integers(4, 33, (2, 40))
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_layers": 2,
    "num_heads": 6,
    "vocab_size": 40,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def their_logits(request):
    require(request, "transformers", "parity")
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))

    def their_logits(folder, auto="AutoModelForCausalLM"):
        model, report = getattr(transformers, auto).from_pretrained(
            folder, output_loading_info=True
        )
        assert not report["unexpected_keys"]
        assert not report["mismatched_keys"]
        # A model made here has no contact head, which the logits do not use.
        assert all("contact_head" in key for key in report["missing_keys"])
        return model(torch.tensor(IDS), torch.ones(IDS.shape)).logits.detach().numpy()

    return their_logits


def randomised(cls, config):
    model = nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))
    leaves, structure = jax.tree.flatten(nnx.state(model))
    nnx.update(model, structure.unflatten(normal(i, x.shape) / 4 for i, x in enumerate(leaves)))
    return model


@pytest.mark.parametrize(
    "options",
    [
        {
            "tie_embeddings": True,
            "head_dim": 12,
            "num_kv_heads": 2,
            "norm_eps": 0.01,
            "rope_theta": 50,
        },
        {
            "attention_bias": True,
            "rope_scaling": jp.YarnScaling(factor=8, original_max_positions=512, beta_fast=9),
        },
        {
            "mlp_bias": True,
            "rope_scaling": jp.Llama3Scaling(
                factor=4, original_max_positions=16, high_freq_factor=2
            ),
        },
    ],
)
def test_transformers_gives_our_llamas_logits(options, their_logits, tmp_path):
    model = randomised(models.Llama, models.LlamaConfig(**SIZES, **options))
    models.save_pretrained(model, tmp_path, shard_bytes=40_000)
    np.testing.assert_allclose(their_logits(tmp_path), logits_of(model, IDS), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"mask_token_id": 9, "rope_theta": 50.0},
        {"tie_embeddings": False, "token_dropout": False, "norm_eps": 0.01},
    ],
)
def test_transformers_gives_our_esm2s_logits(options, their_logits, tmp_path):
    model = randomised(models.Esm2, models.Esm2Config(**SIZES, **options))
    models.save_pretrained(model, tmp_path)
    np.testing.assert_allclose(
        their_logits(tmp_path, "AutoModelForMaskedLM"), logits_of(model, IDS), atol=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"rope_parameters": YARN | {"rope_theta": 300.0, "mscale": 1.5, "mscale_all_dim": 0.5}},
        {
            "rope_parameters": YARN
            | {"rope_theta": 300.0, "truncate": False, "attention_factor": 0.8}
        },
        {
            "rope_parameters": None,
            "rope_theta": 300.0,
            "rope_scaling": {"type": "yarn", "factor": 2.0},
        },
        {"rope_parameters": None, "rms_norm_eps": 0.1},
    ],
)
def test_we_read_options_as_transformers_does(options, their_logits, tmp_path):
    folder = edited_copy("llama", tmp_path, options)
    np.testing.assert_allclose(
        logits_of(models.from_pretrained(folder), IDS), their_logits(folder), atol=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"query_rank": None, "normalize_weights": False, "shared_experts": 3, "dense_layers": 0},
        {"rope_interleaved": False, "attention_bias": True, "tie_embeddings": True},
        {
            "rope_scaling": jp.YarnScaling(factor=8, original_max_positions=16),
            "mscale": 1.7,
            "mscale_all_dim": 0.6,
            "norm_eps": 0.01,
            "routed_scale": 3,
            "experts_per_token": 4,
        },
        {
            "rope_scaling": jp.YarnScaling(factor=8, original_max_positions=16),
            "mscale_all_dim": 2,
            "expert_groups": 1,
            "groups_per_token": 1,
        },
    ],
)
def test_transformers_gives_our_deepseeks_logits(options, their_logits, tmp_path):
    model = tiny_deepseek(mtp_depth=0, **options)
    # Ranks below zero tell a dropped group's minus infinity from a zero.
    model.layers[1].mlp.router.bias[...] -= 2
    models.save_pretrained(model, tmp_path, shard_bytes=40_000)
    np.testing.assert_allclose(their_logits(tmp_path), logits_of(model, IDS), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"time_step_limit": (0.6, 0.8), "latent_size": None, "conv_bias": False, "conv_taps": 3},
        {"mamba_bias": True, "mlp_bias": True, "pattern": "*-EM", "intermediate_size": 24},
        {
            "time_step_limit": (0.7, None),
            "expert_groups": 4,
            "groups_per_token": 2,
            "normalize_weights": False,
            "routed_scale": 5,
            "norm_eps": 0.01,
            "mamba_groups": 1,
        },
    ],
)
def test_transformers_gives_our_nemotrons_logits(options, their_logits, tmp_path):
    model = tiny_nemotron(**options)
    models.save_pretrained(model, tmp_path)
    np.testing.assert_allclose(their_logits(tmp_path), logits_of(model, IDS), atol=1e-4)


def test_multi_token_prediction_matches_transformers_layer(request, tmp_path):
    require(request, "transformers", "parity")
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    ours = tiny_deepseek(mtp_depth=2)
    models.save_pretrained(ours, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model
    # With two more layers in the config, it loads the predictors' blocks as ordinary ones.
    longer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, num_hidden_layers=4).model
    tensors = {k: torch.tensor(x) for k, x in load_file(tmp_path / "model.safetensors").items()}
    ids = torch.tensor(IDS)
    hidden = theirs(ids).last_hidden_state
    _, side = nnx.jit(lambda model: model.features(IDS))(ours)
    for depth, state in enumerate(side["mtp_hidden"], 1):
        layer = importlib.import_module("transformers.modeling_layers").MtpLayer(
            theirs.config, type(theirs.layers[0]), type(theirs.norm), 1
        )
        layer.mtp_block = longer.layers[1 + depth]
        for part in ("enorm", "hnorm", "eh_proj", "post_norm"):
            name = "shared_head.norm" if part == "post_norm" else part
            getattr(layer, part).weight.data = tensors[f"model.layers.{1 + depth}.{name}.weight"]
        tokens, length = theirs.embed_tokens(ids[:, depth:]), IDS.shape[1] - depth
        positions = torch.arange(depth, depth + length)[None]
        future = torch.full((1, 1, length, length), -torch.inf).triu(1)
        rope = theirs.rotary_emb(tokens, positions)
        hidden = layer(tokens, hidden[:, :length], rope, future, positions, None)
        np.testing.assert_allclose(state[:, :length], hidden.detach().numpy(), atol=1e-4)
