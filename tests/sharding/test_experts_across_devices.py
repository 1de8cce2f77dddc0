import functools

import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jaxprec import train
from support import exhaustive, relative_error
from support.training import dna_batch, make_steps, step_gradients, tiny_nemotron


def experts_only(policy="fp32", **changes):
    return tiny_nemotron(policy, **{"pattern": "E", "mtp_depth": 0, "num_experts": 6} | changes)


@pytest.mark.whole_steps
@pytest.mark.parametrize(
    "preset",
    [
        "fp32",
        exhaustive("fp8"),
        exhaustive("fp8-block"),
        pytest.param("mxfp8", marks=pytest.mark.slow),
    ],
)
def test_three_owners_each_sharded_in_two_give_one_devices_gradients(preset):
    batch, mesh = dna_batch(0, rows=6), {"expert": 3, "fsdp": 2}

    def gradients(preset, **axes):
        model = experts_only(preset, expert_capacity=1)
        model.layers[0].mixer.router.bias.set_value(jnp.array([9.0, 0, 0, 0, 0, 0]))
        return step_gradients(model, batch, "float32" if preset == "fp32" else "bfloat16", **axes)

    exact = gradients("fp32")
    limit = 1e-5 if preset == "fp32" else 2 * relative_error(gradients(preset), exact)
    assert relative_error(gradients(preset, **mesh), exact) < limit
    kernel = make_steps(experts_only(), **mesh).abstract_state.params["layers"][0]["mixer"][
        "experts"
    ]["up"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (2, 8, 32)


@pytest.mark.whole_steps
@pytest.mark.parametrize(
    "remat",
    [pytest.param("keep_matmuls", marks=pytest.mark.slow), exhaustive("none"), exhaustive("full")],
)
def test_rows_beyond_the_capacity_are_trained_and_evaluated_in_further_rounds(tmp_path, remat):
    def run(name, **options):
        model = experts_only(pattern="EE", **options.pop("changes", {}))
        for layer in model.layers:
            layer.mixer.router.bias.set_value(jnp.array([9.0, 9, 0, 0, 0, 0]))
        options |= {"steps": 2, "run_dir": tmp_path / name, "eval_batches": [dna_batch(9, rows=6)]}
        batches = functools.partial(dna_batch, rows=6)
        records = train.fit(model, train.CausalLM(), optax.sgd(1), batches, save=False, **options)
        return nnx.state(model), records[-1]

    exact, alone = run("alone", mesh=train.make_mesh(data=1))
    changes = {"expert_capacity": 1.25, "remat": remat}
    found, spread = run("spread", mesh=train.make_mesh(data=1, expert=3), changes=changes)
    assert relative_error(found, exact) < 1e-6
    for name in ("loss", "grad_norm", "eval_loss"):
        assert spread[name] == pytest.approx(alone[name], rel=1e-5)
    # In each layer 126 tokens choose the same two experts, whose device takes 120 rows a round.
    assert (spread["expert_overflow"], spread["skipped_steps"]) == (2 * 132, 0)
    assert [spread["expert_rounds"], alone["expert_rounds"]] == pytest.approx([3, 1])


def test_experts_that_the_axis_does_not_divide_are_refused_with_the_nearest_size():
    with pytest.raises(ValueError, match=r"does not divide the 6 experts.* is 3"):
        make_steps(experts_only(), expert=4)
