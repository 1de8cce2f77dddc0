"""Each mesh axis against one device. `every_mesh.py` has the meshes that need more devices."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import models, train
from support import BF16, equations, exhaustive, relative_error
from support.meshes import BATCH, MODELS, check_against_one_device
from support.training import dna_batch, make_steps, step_gradients, tiny_llama, tiny_nemotron

pytestmark = pytest.mark.whole_steps

MIXED = {
    "llama": {"fsdp": 2, "tensor": 3},
    "esm2": {"fsdp": 3, "tensor": 2},
    "deepseek": {"expert": 2, "tensor": 3},
    "nemotron": {"data": 2, "expert": 2, "tensor": 2, "distributed_optimizer": True},
}


@pytest.mark.parametrize(
    "name", [exhaustive(name) if name in ("llama", "nemotron") else name for name in MIXED]
)
@pytest.mark.slow
def test_tensor_parallelism_beside_other_axes_gives_one_devices_fp32_gradients(name):
    check_against_one_device(name, "fp32", **MIXED[name])


@pytest.mark.parametrize("preset", ["fp8", exhaustive("fp8-block"), exhaustive("mxfp8")])
@pytest.mark.slow
def test_tensor_parallelism_in_a_format_is_as_close_to_fp32_as_one_device(preset):
    check_against_one_device("llama", preset, **MIXED["llama"], microbatches=2)


def test_tensor_parallelism_sends_tokens_and_keeps_its_share_of_each_kernel():
    steps = make_steps(MODELS["llama"]("bf16"), BF16, tensor=2)
    program = list(equations(steps.trace(steps.abstract_state, BATCH).jaxpr))
    dots = [e for e in program if e.primitive.name == "dot_general"]
    operands = {v.aval.shape for e in dots for v in e.invars}
    # Half of QKV's 144 columns, and of the 72 rows of the MLP's last kernel.
    assert {(48, 72), (36, 48)} <= operands
    assert not {(48, 144), (72, 48)} & operands
    residuals = {v.aval.shape for e in program if e.primitive.name == "rsqrt" for v in e.invars}
    assert residuals == {(36, 12, 1)}


@pytest.mark.slow
def test_offloading_changes_no_gradient():
    model = functools.partial(tiny_nemotron, pattern="--*--*", intermediate_size=96, mtp_depth=0)
    moved = model(remat="keep_matmuls", offload_above=24 * 95)
    steps = make_steps(moved, fsdp=2)
    program = equations(steps.trace(steps.abstract_state, dna_batch(0)).jaxpr)
    sent = {e.invars[0].aval.shape for e in program if e.primitive.name == "device_put"}
    assert sent == {(4, 24, 96)}
    found, expected = (step_gradients(m, dna_batch(0), fsdp=2) for m in (moved, model()))
    assert relative_error(found, expected) < 1e-6


@pytest.mark.slow
def test_a_loss_of_the_users_own_sees_whole_rows():
    class LastToken(train.CausalLM):
        def loss(self, model, batch, counts):
            logits = model(batch["input_ids"], batch["segment_ids"])
            return logits[:, -4].sum() / counts["tokens"].astype(logits.dtype), {}

    run = functools.partial(step_gradients, tiny_llama(), dna_batch(0), task=LastToken())
    assert relative_error(run(tensor=2), run()) < 1e-5
    remarks = make_steps(tiny_llama(), task=LastToken(), tensor=2).layout.remarks()
    assert "mesh.tensor acts as mesh.fsdp" in "".join(remarks)


@pytest.mark.slow
def test_a_kernel_is_padded_to_whole_blocks_and_still_travels_as_bytes():
    sizes = {"hidden_size": 80, "intermediate_size": 80, "num_layers": 1}
    model, batch = tiny_llama("mxfp8", **sizes), dna_batch(0, rows=6)
    steps = make_steps(model, BF16, fsdp=3)
    down = steps.abstract_state.params["layers"][0]["mlp"]["down"]["kernel"]
    assert (down.shape, down.sharding.shard_shape(down.shape)) == ((96, 80), (32, 80))
    gathers = equations(steps.trace(steps.abstract_state, batch).jaxpr)
    gathered = [e.outvars[0].aval for e in gathers if e.primitive.name == "all_gather"]
    assert sum(x.dtype == np.uint8 for x in gathered) == 4 * 4
    (loss, padded), (expected, whole) = (step_gradients(model, batch, fsdp=n) for n in (3, 1))
    assert loss == pytest.approx(expected, rel=1e-3)
    assert relative_error(padded, whole) < 0.05


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.slow
def test_parameters_gradients_and_moments_take_ten_bytes_across_the_shards(distributed):
    sizes = {"hidden_size": 4096, "num_experts": 512, "expert_size": 1024, "latent_size": 1024}
    config = models.NemotronHConfig(**vars(tiny_nemotron().config) | sizes)
    policy = jp.Policy.named("mxfp8")
    model = nnx.eval_shape(lambda: models.NemotronH(config, policy=policy, rngs=nnx.Rngs(0)))
    options = {"optimizer": jp.optim.adamw(1e-3), "distributed_optimizer": distributed}
    steps = make_steps(model, BF16, data=2, expert=2, fsdp=2, **options)
    state, batch = steps.abstract_state, dna_batch(0)
    gradients = jax.eval_shape(steps.gradients, state, batch, train.CausalLM().counts(batch))[0]
    leaves = jax.tree.leaves((state.params, state.optimizer, gradients))
    places = jax.tree.leaves(steps.layout.shardings((state.params, state.optimizer, gradients)))
    held = sum(
        np.prod(at.shard_shape(x.shape)) * x.dtype.itemsize
        for x, at in zip(leaves, places, strict=True)
    )
    shards = 8 if distributed else 4
    assert held * shards / sum(x.size for x in jax.tree.leaves(state.params)) == pytest.approx(
        10, abs=0.01
    )


@pytest.mark.slow
def test_a_padded_checkpoint_goes_on_under_other_meshes(tmp_path):
    def run(folder, steps, distributed=False, **axes):
        model = tiny_llama(num_layers=1, num_kv_heads=2)
        train.fit(
            model,
            train.CausalLM(),
            optax.sgd(0.1, momentum=0.9),
            functools.partial(dna_batch, rows=30),
            steps=steps,
            run_dir=tmp_path / folder,
            mesh=train.make_mesh(**{"data": 1} | axes),
            distributed_optimizer=distributed,
        )
        return jax.device_get(nnx.state(model))

    run("moved", 1, fsdp=3)
    run("moved", 2, fsdp=5)
    assert relative_error(run("moved", 3, True, data=2, tensor=2), run("still", 3)) < 1e-6


@pytest.mark.parametrize(
    ("name", "axes", "length", "message"),
    [
        ("llama", {"tensor": 4}, 24, "not divide the 6 key and value heads. The nearest .* is 3"),
        ("nemotron", {"tensor": 5}, 25, "the 6 Mamba groups or .* The nearest that works is 6"),
        ("llama", {"tensor": 3}, 25, "rows of 25 tokens. Set data.seq_len .* such as 27"),
        ("llama", {"data": 3, "fsdp": 4}, 24, "needs 12 devices.* Shrink it to mesh.fsdp=2,"),
        ("llama", {"data": None, "fsdp": 3, "tensor": 2}, 24, "Make it 4, or set mesh.data=1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_nearest(name, axes, length, message):
    with pytest.raises(ValueError, match=message):
        make_steps(MODELS[name]("fp32"), **axes).place(dna_batch(0, length=length))
