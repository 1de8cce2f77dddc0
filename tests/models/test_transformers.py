"""transformers as the judge of what we read and write, with options that the goldens lack."""

import importlib

import jax
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models
from support import normal, require
from support.checkpoints import edited_copy, logits_of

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
