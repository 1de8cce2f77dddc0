"""A search's arithmetic, and a pipeline's plan, against programs that are compiled for GPUs."""

import json
import shlex

import pytest
from pytest import approx  # noqa: PT013

from jaxprec.plan.report import describe_search
from jaxprec.plan.search import search
from support.cli import command

pytestmark = [pytest.mark.te, pytest.mark.exhaustive]

LLAMA = "llama3-8b precision.preset=bf16 model.num_layers=8 train.batch_size=32"
PIPELINE = (
    f"{LLAMA} model.vocab_size=256 mesh.pipeline=2 mesh.data=2 mesh.fsdp=1 mesh.tensor=1"
    " pipeline.stages_per_device=2 train.microbatches=16 model.remat=full"
)


def searched(line, devices):
    """With time for one finalist, which the command plans from the overrides that it is given."""
    (name, *overrides), asked = line.split(), []

    def planner(arguments, _):
        asked.append(arguments)
        output = command("plan", *arguments, "--json")
        return json.JSONDecoder().raw_decode(output, output.index("{"))[0]

    options = {"seconds": 1, "planner": planner, "clock": asked.__len__}
    found = search(name, overrides, devices=devices, for_gpu=True, **options)
    pasted = shlex.split(describe_search(found).splitlines()[3])
    assert asked == [[name, *pasted]]
    return found.best[0]


@pytest.fixture(scope="module")
def pipeline():
    return searched(PIPELINE, 4)


def check_guess(finalist):
    plan = finalist.plan
    assert finalist.guessed_bytes == approx(plan["peak_bytes_per_device"], rel=0.25)
    rate = plan["tokens_per_second_per_device_at_most"]
    assert finalist.guessed_tokens_per_second_per_device == approx(rate, rel=0.25)


def test_a_printed_line_plans_and_the_arithmetic_is_near_the_compiler(pipeline):
    assert (pipeline.plan["devices"], pipeline.plan["fits"]) == (4, True)
    check_guess(pipeline)


@pytest.mark.parametrize("keys", ["mesh.tensor=2", "mesh.context=4"])
def test_the_arithmetic_is_near_the_compiler_with_sequence_shards(keys):
    check_guess(searched(f"{LLAMA} {keys}", 8))


def test_a_compiled_pipeline_idles_at_most_3_points_more_than_the_formula(pipeline):
    bound, even = pipeline.plan["bound"], (2 - 1) / (16 * 2 + 2 - 1)
    assert even - 0.005 < bound["bubble"]["idle_share"] < even + 0.03
    assert bound["open_loops"] == []
    parts = bound["kernel_seconds"], bound["exposed_seconds"], bound["bubble"]["idle_seconds"]
    assert pipeline.plan["step_seconds_at_least"] == approx(sum(parts))


def test_a_pipelines_kernels_do_the_models_arithmetic(pipeline):
    plan = pipeline.plan
    ideal = plan["model_flops_per_step"] / 4 / 989e12
    # With all but each layer's last matmul done again, and attention's scores a third time.
    assert 1.2 < plan["bound"]["matmul_seconds"] / ideal < 1.4


def test_a_plan_counts_a_pipelines_sends_and_each_devices_memory(pipeline):
    plan, stream = pipeline.plan, 8192 * 4096 * 2
    layer = 4096 * (6144 + 4096 + 3 * 14336)
    # Two sends in each of 36 ticks. Half of 4 layers' BF16 weights arrive, and gradients go back.
    shards = 2 if "optimizer.distributed=true" in pipeline.overrides else 1
    routed = 2 * 4 * layer * 2 / 2 / shards
    assert plan["wire_bytes"]["pipeline"] == approx(2 * 36 * stream + routed, rel=0.01)
    first, second = plan["stages"]
    assert first["layers"] == second["layers"] == [2, 2]
    assert first["weights"] == second["weights"] == approx(4 * layer * (2 + 2), rel=0.01)
    # Megatron's warm-up is 2 (P - 1 - device) + (V - 1) P turns. A layer keeps only its input.
    kept = [first["activations"], second["activations"]]
    assert kept == approx([5 * 2 * stream, 3 * 2 * stream], rel=0.01)
