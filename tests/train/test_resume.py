import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.train import CausalLM, make_mesh
from support import BF16, F32, ROOT, own_optimizer
from support.shared_steps import fit_sharing_steps
from support.training import dna_batch, read_metrics, tiny_llama

pytestmark = pytest.mark.whole_steps


def train(run_dir, steps, preset="bf16", batches=dna_batch, model=None, mesh=None):
    policy, model = jp.Policy.named(preset), model or tiny_llama()
    optimizer = jp.optim.adamw(1e-2, moment_dtype=policy.moment_dtype)
    options = {"policy": policy, "mesh": mesh or make_mesh(data=2, fsdp=2), "microbatches": 2}
    options |= {"log_every": 1, "checkpoint_every": 3}
    options |= {"steps": steps, "run_dir": run_dir}
    fit_sharing_steps((model.config, preset), model, CausalLM(), optimizer, batches, **options)
    return jax.device_get(nnx.state(model))


def losses(run_dir):
    return {record["step"]: record["loss"] for record in read_metrics(run_dir)}


def stored(run_dir, step):
    return jax.device_get(ocp.StandardCheckpointer().restore(run_dir / f"checkpoints/{step}"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, 7)
    return folder


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize(
    "preset",
    ["bf16", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("mxfp8", "nvfp4"))],
)
@pytest.mark.slow
def test_a_crashed_run_resumes_bit_for_bit(unbroken, tmp_path, preset):
    def failing(step):
        if step == 5:
            raise OSError("the data went away")
        return dna_batch(step)

    if preset != "bf16":
        train(unbroken := tmp_path / "unbroken", 7, preset)
    run = tmp_path / "run"
    with pytest.raises(OSError, match="went away"):
        train(run, 7, preset, failing)
    assert max(losses(run)) > 3
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    model = train(run, 7, preset)

    assert [record["step"] for record in read_metrics(run)] == list(range(1, 8))
    assert losses(run) == losses(unbroken)
    chex.assert_trees_all_equal(stored(run, 7), expected := stored(unbroken, 7), strict=True)
    np.testing.assert_array_equal(model.head.kernel[...], expected["params"]["head"]["kernel"])


@pytest.mark.slow
def test_a_checkpoint_has_fp32_parameters_per_layer_and_bf16_moments(unbroken):
    state = stored(unbroken, 7)
    assert state["params"]["layers"]["1"]["mlp"]["down"]["kernel"].shape == (64, 64)
    chex.assert_type(jax.tree.leaves(state["params"]), F32)
    chex.assert_type(
        jax.tree.leaves([state["optimizer"]["0"][name] for name in ("mu", "nu")]), BF16
    )


@pytest.mark.slow
def test_a_checkpoint_outlives_its_mesh_and_policy_but_is_never_cast_silently(run, capsys):
    before = stored(run, 7)["params"]["head"]["kernel"]
    restored = train(run, 7, "fp32", mesh=make_mesh(data=1, fsdp=4))
    np.testing.assert_array_equal(restored.head.kernel[...], before)
    assert "from bfloat16 to float32" in capsys.readouterr().err
    train(run, 8, "fp32", mesh=make_mesh(data=1, fsdp=4))
    assert losses(run)[8] < losses(run)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 3}, "layers/2/.* is absent there"),
        ({"intermediate_size": 32}, r"\(64, 64\) there"),
    ],
)
@pytest.mark.slow
def test_another_models_checkpoint_is_refused(run, changes, message):
    with pytest.raises(ValueError, match=message):
        train(run, 8, model=tiny_llama(**changes))
    assert list(losses(run)) == list(range(1, 8))


@pytest.mark.slow
def test_a_scripts_run_of_format_1_resumes_with_its_padded_statistics_and_its_seed(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1/script-run", tmp_path / "run")
    old = stored(run, 2)
    assert (
        old["optimizer"]["0"]["v_col"]["kernel"].size
        + old["optimizer"]["0"]["v_row"]["kernel"].size
        == 13
    )
    assert "seed" in old["optimizer"]["1"]["hyperparams"]
    model, records = own_optimizer.train(run, 3)
    assert [record["step"] for record in records] == [3]
    assert stored(run, 3)["optimizer"]["0"]["count"] == 3
    assert 0 < np.abs(model.kernel[...] - old["params"]["kernel"][:5, :5]).max() < 0.02
