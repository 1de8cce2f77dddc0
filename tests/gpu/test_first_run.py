"""What a first run on GPUs meets: every kernel, whole steps on all of them, and checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.checks import suite
from jaxprec.checks.before_training import check_calls
from jaxprec.checks.harness import Harness, both_passes
from jaxprec.doctor.training import training_checks
from jaxprec.formats import FORMATS
from jaxprec.hardware import host, nccl_ep
from jaxprec.programs.kernel_calls import noting_calls
from jaxprec.recipe.registry import MODELS
from jaxprec.train import make_mesh
from support import BF16, GOLDEN, f64, normal, raw_bytes, relative_error
from support.cli import command, in_a_process
from support.training import dna_batch, read_metrics, step_gradients, tiny_deepseek

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_or_rehearsal")]


@pytest.fixture(autouse=True)
def _as_users_compile():
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")


def assert_passed(checks, prefix):
    outcomes = [check.run()[0] for check in checks if check.name.startswith(prefix)]
    assert outcomes
    assert not [outcome for outcome in outcomes if outcome.status == "failed"]
    if all(outcome.status == "skipped" for outcome in outcomes):
        pytest.skip(outcomes[0].detail)


@pytest.mark.parametrize(
    "prefix",
    [
        *(f"format/{name}/" for name in FORMATS),
        "attention",
        "norm",
        "scan",
        "experts",
        "exchange/xla",
        "exchange/nccl",
    ],
)
def test_kernels_agree_with_their_twins(prefix):
    assert_passed(suite.kernel_checks(), prefix)


def test_kernels_agree_with_bf16_at_a_layers_size():
    assert_passed(suite.timing_checks(), "speed")


@pytest.mark.parametrize("prefix", [*(f"model/{name}" for name in MODELS), "checkpoint"])
def test_whole_steps_on_every_device(prefix, tmp_path):
    assert_passed(training_checks(tmp_path), prefix)


@pytest.mark.parametrize(
    ("name", "role", "case"),
    [
        ("fp8", "x", "current_e4m3_ties"),
        ("fp8", "dy", "current_e5m2"),
        ("fp8-block", "x", "blockwise_1x128_pow2"),
        ("fp8-block", "w", "blockwise_128x128_pow2_partial"),
    ],
)
def test_quantize_gives_transformer_engines_bytes(name, role, case):
    golden = np.load(GOLDEN / "te_formats.npz")
    q = jax.jit(lambda x: FORMATS[name].quantize(x, role=role))(golden[f"{case}/x"].view(BF16))
    np.testing.assert_array_equal(raw_bytes(q.data), golden[f"{case}/data"])
    np.testing.assert_array_equal(q.scale, golden[f"{case}/scale"])


@pytest.mark.parametrize("widths", [(16, 16), (128, 64), (192, 128), (160, 160), (256, 256)])
def test_the_attention_that_auto_picks_is_one_that_the_card_accepts(widths):
    def passes(q, v):
        return both_passes(lambda q, v: jp.nn.AttentionCore()(q, q, v, segments), v, q=q, v=v)

    harness, segments = Harness(make_mesh(data=1)), jnp.repeat(jnp.array([[1, 2]]), 64, axis=1)
    with noting_calls() as calls:
        (results,) = harness.run(passes, *(normal(0, (1, 128, 2, n), BF16) for n in widths))
    assert all(np.isfinite(f64(x)).all() for x in results.values())
    check_calls(harness, calls)


@pytest.mark.parametrize(
    ("exchange", "preset", "rtol"), [("xla", "fp32", 1e-3), ("nccl", "bf16", 0.03)]
)
def test_real_data_overflows_a_devices_capacity_and_trains_as_with_the_worst_cases(
    tmp_path, exchange, preset, rtol
):
    if (count := jax.device_count()) == 1:
        pytest.skip("needs two devices or more")
    if exchange == "nccl" and (
        reason := nccl_ep.obstacle(jax.devices()[0]) or nccl_ep.needs_processes()
    ):
        pytest.skip(reason)

    def records(name, *overrides):
        recipe = ["deepseek-v3-tiny", f"precision.preset={preset}", "model.num_layers=2"]
        recipe += [f"mesh.expert={count}", f"model.num_experts={4 * count}", "model.mtp_depth=0"]
        recipe += [f"train.batch_size={count}", "train.steps=12", "log.every=1", "eval.batches=1"]
        command("train", *recipe, f"run_dir={tmp_path / name}", *overrides)
        return read_metrics(tmp_path / name)

    limited = records("limited", "model.expert_capacity=1", f"kernels.exchange={exchange}")
    assert limited[-1]["skipped_steps"] == 0
    assert max(record["expert_rounds"] for record in limited) > 1
    losses = ([record["loss"] for record in run] for run in (limited, records("worst")))
    np.testing.assert_allclose(*losses, rtol=rtol)


@pytest.mark.parametrize("remat", ["keep_matmuls", "full"])
def test_a_layer_that_is_computed_again_keeps_its_experts(remat):
    """Among 8,192 tokens some are near-ties. One that fell the other way would cost over half."""

    def gradients(remat):
        model = tiny_deepseek("bf16", remat=remat, mtp_depth=0)
        return step_gradients(model, dna_batch(0, rows=64, length=128), "bfloat16")[1]

    found, expected = (gradients(x)["layers"][1]["mlp"]["experts"] for x in (remat, "none"))
    assert relative_error(found, expected) < 0.1


def test_a_state_larger_than_the_pinned_pool_is_saved_and_resumed(tmp_path, monkeypatch):
    # 2 GB and a pool of 1 GiB. A CPU has no pool, so a small state rehearses it.
    width, pool = (2048, 1) if jax.default_backend() == "gpu" else (32, 0)
    monkeypatch.setenv(host.PINNED_POOL, str(pool))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # This process holds the rest.
    recipe = ["text-tiny", "precision.preset=bf16", f"run_dir={tmp_path}", "mesh.data=1"]
    recipe += [f"model.hidden_size={width}", f"model.intermediate_size={4 * width}"]
    recipe += ["model.num_layers=4", "model.num_heads=16", "eval.batches=1"]
    for steps, said in [(1, "written in batches"), (2, "resuming from step 1")]:
        result = in_a_process("-m", "jaxprec.cli", "train", *recipe, f"train.steps={steps}")
        assert result.returncode == 0, result.stderr
        assert said in result.stderr
