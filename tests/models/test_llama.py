import jax
import numpy as np
import pytest
from flax import nnx

from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from support import BF16, relative_error
from support.checkpoints import logits_of
from support.training import dna_batch, loss_and_gradients, tiny_llama


@pytest.mark.slow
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


def test_opengenome2s_initialisation():
    narrower = ["model.hidden_size=128", "model.intermediate_size=128", "data.path=unused"]
    model = Experiment(load_recipe("og2-7b", narrower)).build_model()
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
