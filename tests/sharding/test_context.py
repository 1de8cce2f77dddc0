"""Context parallelism in whole steps. `ops/test_across_shards.py` has its parts."""

import functools
import runpy

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models, train
from jaxprec.errors import InputError
from support import ROOT, equations, exhaustive
from support.meshes import MODELS, check_against_one_device
from support.training import (
    TINY,
    dna_batch,
    loss_and_gradients,
    make_steps,
    step_gradients,
    tiny_deepseek,
    tiny_llama,
    tiny_nemotron,
)

pytestmark = pytest.mark.whole_steps

OwnModel = runpy.run_path(str(ROOT / "examples" / "own_layer.py"))["Model"]
STAGES = {"pipeline": 2, "microbatches": 2}


@pytest.mark.parametrize(
    ("name", "preset", "axes"),
    [
        # The three heads of a tensor shard do not divide, so these stripe their queries.
        ("nemotron", "fp32", {"expert": 2, "context": 2, "tensor": 2}),
        exhaustive("llama", "fp32", {"context": 2, "tensor": 2, **STAGES}),
        ("esm2", "fp32", {"context": 3, **STAGES}),
        exhaustive("deepseek", "fp32", {"expert": 2, "context": 3}),
        exhaustive("llama", "fp8", {"fsdp": 2, "context": 3}),
        exhaustive("nemotron", "bf16", {"context": 3}),
    ],
)
@pytest.mark.slow
def test_it_gives_one_devices_gradients(name, preset, axes):
    check_against_one_device(name, preset, **axes)


def long_rows(length):
    ids = jax.ShapeDtypeStruct((1, length), np.int32)
    return dict.fromkeys(["input_ids", "segment_ids", "labels"], ids)


def largest_array(model, length, **axes):
    steps = make_steps(model, **axes)
    program = equations(steps.trace(steps.abstract_state, long_rows(length)).jaxpr)
    return max(v.aval.size for e in program for v in e.outvars)


@pytest.mark.parametrize("name", ["nemotron", *map(exhaustive, ["llama", "esm2", "deepseek"])])
@pytest.mark.slow
def test_no_array_holds_a_whole_sequences_features(name):
    length = 3 * 2**20  # Enough that the head's chunk, whose size is fixed, is not the largest.
    model = MODELS[name]("fp32")
    assert largest_array(model, length, context=6) <= 1.25 / 6 * largest_array(model, length)


@pytest.mark.parametrize(("name", "shards"), [("llama", 3), ("llama", 4), ("nemotron", 3)])
@pytest.mark.exhaustive
def test_activations_take_a_shards_part_of_the_memory(name, shards):
    """Three shards divide the six heads, and four do not."""
    assert temporaries(name, shards) <= 1.25 / shards * temporaries(name, 1)


@functools.cache
def temporaries(name, shards):
    steps = make_steps(MODELS[name]("bf16"), context=shards)
    traced = steps.trace(steps.abstract_state, long_rows(3 * 2**13))
    return traced.lower().compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "build", [tiny_llama, exhaustive(tiny_deepseek), exhaustive(tiny_nemotron)]
)
def test_no_layer_waits_for_the_other_stages_of_a_pipeline(build):
    steps = make_steps(build(), context=3)
    program = equations(steps.trace(steps.abstract_state, dna_batch(0)).jaxpr)
    names = {e.primitive.name for e in program}
    assert "all_to_all" in names
    assert "ppermute" not in names


@pytest.mark.exhaustive
def test_a_layer_of_ones_own_gives_plain_jaxs_gradients():
    model, batch, axes = OwnModel(rngs=nnx.Rngs(0)), dna_batch(0), {"context": 3, "tensor": 2}
    assert make_steps(model, **axes).layout.context_axes == ("context",)
    loss, gradients = loss_and_gradients(model, batch)
    expected = jax.device_get((loss, nnx.to_pure_dict(gradients)))
    chex.assert_trees_all_close(step_gradients(model, batch, **axes), expected, atol=1e-5)


class Centred(models.Llama):
    """Written for tensor parallelism alone: it takes what `tp_group` gathers for whole rows."""

    sequence_parallel = True

    def logits(self, hidden):
        whole = self.tp_group.gather_sequence(hidden)
        return super().logits(hidden - whole.mean(1, keepdims=True))


class Halved(models.Llama):
    sequence_parallel = context_parallel = True

    def logits(self, hidden):
        return super().logits(hidden) / 2


class HalvedAndCentred(Halved):
    sequence_parallel = True
    logits = Centred.logits


class Undeclared(models.Llama):
    logits = Centred.logits


def of_class(cls, **changes):
    return cls(models.LlamaConfig(**TINY | changes), rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("cls", "remark"),
    [
        (models.Llama, ""),
        (Halved, ""),
        (Centred, "mesh.context acts as mesh.tensor does, since Centred is not declared"),
        (HalvedAndCentred, "mesh.context acts as mesh.tensor does, since HalvedAndCentred is not"),
        (Undeclared, "mesh.context acts as mesh.fsdp does, since Undeclared is not declared"),
    ],
)
def test_a_run_names_the_class_that_keeps_it_from_context_parallelism(cls, remark):
    layout = make_steps(nnx.eval_shape(lambda: of_class(cls)), context=2).layout
    assert "".join(layout.remarks()).startswith(remark)
    assert bool(layout.context_axes) == (not remark)


@pytest.mark.exhaustive
def test_a_model_that_was_promised_whole_sequences_still_gets_them():
    run = functools.partial(step_gradients, of_class(Centred, num_heads=4), dna_batch(0))
    chex.assert_trees_all_close(run(context=2, tensor=2), run(), atol=1e-5)


def test_a_layout_that_cannot_work_is_refused_with_the_nearest():
    steps = make_steps(nnx.eval_shape(lambda: tiny_llama(num_kv_heads=2)), context=3, tensor=2)
    with pytest.raises(
        InputError, match=r"context x mesh.tensor is 6, .* such as 30, or make it 7"
    ):
        steps.place(dna_batch(0, length=28))
    with pytest.raises(InputError, match=r"mesh.context is 3, .* The nearest that works is 2"):
        make_steps(nnx.eval_shape(lambda: of_class(Centred)), context=3)
    own = make_steps(nnx.eval_shape(lambda: OwnModel(width=8, rngs=nnx.Rngs(0))), context=3)
    with pytest.raises(InputError, match=r"mesh.context is 3, .* 8 heads .* works is 2"):
        own.trace(own.abstract_state, dna_batch(0))


@pytest.mark.exhaustive
def test_a_checkpoint_moves_between_layouts_and_the_numerics_are_one_devices(tmp_path):
    def run(folder, steps, **axes):
        model, mesh = tiny_llama(num_layers=1, num_heads=4), train.make_mesh(data=1, **axes)
        options = {"mesh": mesh, "numerics_every": 1, "numerics_fraction": 1, "log_every": 1}
        options |= {"steps": steps, "run_dir": tmp_path / folder, "eval_batches": [dna_batch(9)]}
        return train.fit(model, train.CausalLM(), jp.optim.adamw(1e-3), dna_batch, **options)[-1]

    run("moved", 1, context=2, fsdp=2)
    found, expected = run("moved", 2, context=3), run("alone", 2)
    names = [
        x for x in expected if x.startswith(("attention_logit", "activation_rms", "grad_norm"))
    ]
    assert "attention_logit/layers/0" in names
    for name in ("loss", "eval_loss", *names):
        assert found[name] == pytest.approx(expected[name], rel=1e-3), name
