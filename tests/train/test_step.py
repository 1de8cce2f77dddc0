import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec.optim.rounding import Noise
from jaxprec.parallel.collectives import all_reduce
from jaxprec.sharding.gradients import add_gradient
from jaxprec.train import CausalLM, init_sharded, make_mesh
from support import BF16, F32, equations, exhaustive, f64, normal, relative_error
from support.training import dna_batch, make_steps, step_gradients, tiny_llama

pytestmark = pytest.mark.whole_steps

BATCH = dna_batch(0, rows=24)


@functools.cache
def plain_gradients(preset="fp32", **changes):
    """By ordinary autodiff of the model, with no working copy, mesh or micro-batch."""

    def loss(model):
        logits = model(BATCH["input_ids"], BATCH["segment_ids"])
        scored = (BATCH["labels"] >= 0) & (BATCH["segment_ids"] > 0)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits[scored], BATCH["labels"][scored]
        ).mean()

    value, gradients = nnx.jit(nnx.value_and_grad(loss))(tiny_llama(preset, **changes))
    return value, nnx.to_pure_dict(gradients)


def traced_step(model, **options):
    steps = make_steps(model, BF16, **options)
    return list(equations(steps.train.trace(steps.abstract_state, BATCH).jaxpr))


def named(program, *names):
    return [equation for equation in program if equation.primitive.name in names]


@pytest.mark.parametrize(
    "options",
    [
        {},
        exhaustive({"microbatches": 4}),
        exhaustive({"data": 8}),
        exhaustive({"fsdp": 8}),
        pytest.param({"fsdp": 3}, marks=pytest.mark.slow),
        {"data": 2, "fsdp": 2, "expert": 2, "microbatches": 3},
    ],
    ids=str,
)
def test_meshes_and_microbatches_give_the_plain_fp32_gradients(options):
    chex.assert_trees_all_close(
        step_gradients(tiny_llama(), BATCH, **options), plain_gradients(), atol=1e-5
    )


@pytest.mark.parametrize(
    "changes",
    [
        exhaustive({"remat": "full"}),
        {"remat": "keep_matmuls"},
        {"remat": "full", "scan_layers": False},
        {"tie_embeddings": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_model_options_give_the_plain_gradients_on_a_mesh(changes):
    expected = (
        plain_gradients(tie_embeddings=True) if "tie_embeddings" in changes else plain_gradients()
    )
    chex.assert_trees_all_close(
        step_gradients(tiny_llama(**changes), BATCH, fsdp=2), expected, atol=1e-5
    )


@pytest.mark.parametrize("preset", ["bf16", "mxfp8"])
@pytest.mark.parametrize(
    "options",
    [exhaustive({}), {"data": 3, "fsdp": 2, "microbatches": 2}, exhaustive({"fsdp": 8})],
    ids=str,
)
@pytest.mark.slow
def test_narrow_steps_are_as_close_to_fp32_as_the_plain_narrow_model(preset, options):
    _, gradients = step_gradients(tiny_llama(preset), BATCH, BF16, **options)
    chex.assert_type(jax.tree.leaves(gradients), BF16)
    exact = plain_gradients()[1]
    errors, plain = (
        jax.tree.map(relative_error, g, exact) for g in (gradients, plain_gradients(preset)[1])
    )
    assert max(jax.tree.leaves(jax.tree.map(np.divide, errors, plain))) < 2
    assert relative_error(gradients, exact) < {"bf16": 0.03, "mxfp8": 0.2}[preset]


@pytest.mark.slow
def test_fp32_gradients_of_a_bf16_model_are_never_rounded():
    _, gradients = step_gradients(tiny_llama("bf16"), BATCH, F32)
    kernel = gradients["head"]["kernel"]
    assert kernel.dtype == F32
    assert (kernel != kernel.astype(BF16).astype(F32)).mean() > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"microbatches": 2}, marks=pytest.mark.slow),
        pytest.param({"data": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_batch_with_no_labels_has_zero_loss_and_gradient(options):
    batch = BATCH | {"labels": np.full_like(BATCH["labels"], -100)}
    results = step_gradients(tiny_llama(), batch, **options)
    assert not any(np.any(x) for x in jax.tree.leaves(results))


def test_runs_of_equal_layers_are_scanned():
    policy = jp.Policy.named(
        "bf16", exempt_dtype="fp32", exempt_first_layers=1, exempt_last_layers=2
    )
    scans = named(traced_step(tiny_llama(policy, num_layers=6)), "scan")
    assert sorted(equation.params["length"] for equation in scans) == [2, 2, 3, 3]
    assert not named(traced_step(tiny_llama(scan_layers=False)), "scan")


@pytest.mark.exhaustive
def test_remat_trades_matmuls_for_memory():
    def cost(remat):
        steps = make_steps(tiny_llama("bf16", num_layers=8, remat=remat), BF16)
        traced = steps.train.trace(steps.abstract_state, dna_batch(0, rows=16, length=256))
        memory = traced.lower().compile().memory_analysis().temp_size_in_bytes
        return len(named(equations(traced.jaxpr), "dot_general")), memory

    matmuls, memory = zip(*map(cost, ("none", "keep_matmuls", "full")), strict=True)
    assert matmuls[0] < matmuls[1] < matmuls[2]
    assert memory[0] > memory[1] > memory[2]


def test_weights_are_quantized_outside_the_microbatch_loop_and_travel_as_bytes():
    policy = jp.Policy.named("mxfp8", overrides={"head": "mxfp8"})
    program = traced_step(tiny_llama(policy), fsdp=2, microbatches=3)
    (loop,) = (e for e in named(program, "scan") if e.params["length"] == 3)
    inside = list(equations(loop.params["jaxpr"]))
    assert jnp.float8_e4m3fn in [operand.aval.dtype for operand in loop.invars]
    gathered = [equation.outvars[0].aval for equation in named(inside, "all_gather")]
    # Elements and scales of five kernels, forward and backward; and the BF16 embedding.
    assert sorted(aval.dtype.name for aval in gathered) == ["uint16"] + ["uint8"] * 20


def test_gradients_cross_devices_in_bf16_and_are_never_summed_by_a_collective():
    program = traced_step(model := tiny_llama("bf16"), data=2, fsdp=2)
    assert {e.invars[0].aval.dtype.name for e in named(program, "all_to_all")} == {"uint16"}
    sums = named(program, "psum", "psum_invariant", "reduce_scatter")
    # Besides scalars, one squared norm for each parameter.
    shapes = {operand.aval.shape for equation in sums for operand in equation.invars}
    assert shapes == {(), (len(jax.tree.leaves(nnx.state(model, nnx.Param))),)}


def test_a_bf16_sum_across_devices_is_rounded_once():
    addends = normal(0, (8, 5, 7), BF16)
    mesh = make_mesh(data=4, fsdp=2)
    add = functools.partial(all_reduce, axes=("data", "fsdp"))
    total = jax.shard_map(
        add, mesh=mesh, in_specs=P(("data", "fsdp")), out_specs=P(), check_vma=False
    )
    np.testing.assert_array_equal(f64(total(addends)[0]), f64(f64(addends).sum(0).astype(BF16)))


def test_the_bf16_accumulator_does_not_stall():
    def add_one(index, total):
        return add_gradient(total, jnp.ones_like(total), Noise(index))

    total = lax.fori_loop(0, 1000, add_one, jnp.zeros(512, BF16))
    assert f64(total).mean() == pytest.approx(1000, rel=0.01)


@pytest.mark.slow
def test_parameters_and_moments_are_born_sharded_and_stay_so():
    model = init_sharded(lambda: tiny_llama("mxfp8"), make_mesh(data=2, fsdp=4))
    chex.assert_trees_all_close(
        *jax.device_get([nnx.state(m) for m in (model, tiny_llama())]), atol=1e-6
    )
    assert model.head.kernel[...].addressable_shards[0].data.shape == (16, 256)
    steps = make_steps(model, BF16, optimizer=jp.optim.adamw(1e-3), data=2, fsdp=4)
    state, _ = steps.train(steps.start(model), steps.place(BATCH))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, steps.abstract_state)
    on_one_device = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    assert on_one_device == pytest.approx(8 * optax.tree.size(state.params) / 4, rel=0.02)


@pytest.mark.slow
def test_clipping_sees_an_fp32_norm():
    model = tiny_llama("bf16")
    steps = make_steps(
        model, BF16, optimizer=optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(1.0))
    )
    state = steps.start(model)
    before = jax.tree.map(f64, state.params)
    gradients = jax.jit(steps.gradients)(state, BATCH, CausalLM().counts(BATCH))[0]
    state, metrics = steps.train(state, BATCH)

    def norm(tree):
        return np.sqrt(sum(np.square(f64(x)).sum() for x in jax.tree.leaves(tree)))

    assert metrics["grad_norm"] == pytest.approx(norm(gradients), rel=3e-4)
    assert norm(jax.tree.map(lambda a, b: f64(a) - b, state.params, before)) == pytest.approx(
        0.3, rel=1e-4
    )
