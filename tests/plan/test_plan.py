"""`plan`, with the CPU compiler, and the figures that a run logs."""

import json

import pytest

from jaxprec.plan.estimate import count_devices_for
from jaxprec.plan.targets import TARGETS
from jaxprec.recipe.load import load_recipe
from support import exhaustive
from support.cli import SHORT, command
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps

# The quickstart's kernels: two layers of QKV, its output, and the MLP's two; then the head.
LAYER, HEAD = 64 * 128 + 64 * 64 + 64 * 256 + 128 * 64, 64 * 256


def megatrons_flops(rows, length):
    attention = 2 * 2 * 64 * length / 2
    return 3 * rows * length * (2 * (2 * LAYER + HEAD) + 2 * attention)


@pytest.mark.slow
def test_a_plan_counts_memory_traffic_and_flops(monkeypatch):
    monkeypatch.setattr("jaxprec.hardware.startup.has_cuda_plugin", lambda: False)
    arguments = ["plan", "quickstart", "mesh.data=1", "mesh.fsdp=2", "train.microbatches=2"]
    output = command(*arguments, "--json")
    plan = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    size, norms = 2 * LAYER + 2 * HEAD, 5 * 64
    assert (plan["parameters"], plan["devices"], plan["fits"]) == (size + norms, 2, None)
    assert plan["compiler"].endswith("XLA:CPU")
    state = sum(plan["memory"][kind] for kind in ("parameters", "optimizer", "gradients"))
    assert state == pytest.approx(10 * (size / 2 + norms), abs=64)
    assert plan["peak_bytes_per_device"] > plan["memory"]["temporaries"] + 8 * size / 2
    saved = plan["checkpoint"]
    assert saved["bytes"] == pytest.approx(8 * (size + norms), abs=64)
    assert saved["bytes_per_device"] == pytest.approx(8 * (size / 2 + norms), abs=64)
    assert plan["peak_bytes_per_host"] == 2 * saved["host_bytes_per_device"] > saved["bytes"]
    assert plan["model_flops_per_step"] == megatrons_flops(8, 96)
    # Half of each weight is the other device's. MXFP8 ones come twice, and each gradient goes once.
    each_microbatch = (2 * LAYER * (2 * 33 / 32 + 2) + HEAD * (2 + 2 + 2) + HEAD * (2 + 2)) / 2
    assert plan["wire_bytes"] == {"fsdp": pytest.approx(2 * each_microbatch, rel=0.01)}

    report = command(
        *arguments, "model.hidden_size=131072", "precision.preset=fp32", "model.num_layers=1"
    )
    assert "No verdict without the GPU compiler. The limit is 90% of 186 GB" in report
    assert "a checkpoint in flight" in report
    assert "XLA:CPU. A GPU's memory will differ" in report


@pytest.mark.parametrize("preset", ["fp8", exhaustive("fp8-block")])
@pytest.mark.slow
def test_a_plan_counts_one_layout_of_bytes_for_an_fp8_weight(preset, monkeypatch):
    monkeypatch.setattr("jaxprec.hardware.startup.has_cuda_plugin", lambda: False)
    options = [f"precision.preset={preset}", "mesh.data=1", "mesh.fsdp=2"]
    output = command("plan", "quickstart", *options, "--json")
    plan = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    assert plan["memory"]["working_copy"] == pytest.approx((2 * LAYER + 2 * HEAD) / 2, rel=0.001)
    sent = (2 * LAYER * (1 + 1 + 2) + HEAD * (2 + 2 + 2) + HEAD * (2 + 2)) / 2
    assert plan["wire_bytes"] == {"fsdp": pytest.approx(sent, rel=0.01)}


@pytest.mark.slow
def test_a_benchmark_logs_flops_writes_a_trace_and_saves_nothing(tmp_path):
    options = ["benchmark=true", "data.path=null", "log.profile_steps=[2, 3]", "mesh.data=2"]
    command("train", "quickstart", *SHORT, *options, "precision.preset=fp32", "run_dir=run")
    last = read_metrics(tmp_path / "run")[-1]
    flops = last["tflops_per_device"] * 1e12 * 2 * last["seconds_per_step"]
    assert flops == pytest.approx(megatrons_flops(8, 32))
    assert last["tokens_per_second_per_device"] == last["tokens_per_second"] / 2
    assert list((tmp_path / "run" / "profile").rglob("*.xplane.pb"))
    assert not list((tmp_path / "run" / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_benchmark_loads_experts_evenly(tmp_path):
    options = ["benchmark=true", "model.pattern=E", "model.mtp_depth=0", "precision.preset=fp32"]
    command("train", "nemotron-h-tiny", *SHORT, *options, "run_dir=run")
    assert {record["expert_load_max/layers/0"] for record in read_metrics(tmp_path / "run")} == {1}


def test_a_plan_fills_a_rack_as_far_as_the_batch_divides():
    recipe = load_recipe("og2-7b")
    assert count_devices_for(recipe, TARGETS["gb200"]) == 48
