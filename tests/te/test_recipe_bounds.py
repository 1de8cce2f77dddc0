"""A few layers of the recipes that NVIDIA has measured, at full width and on their own meshes."""

import pytest

from jaxprec.plan import estimate
from jaxprec.plan.links import Fabric
from jaxprec.plan.targets import TARGETS
from jaxprec.plan.timeline import play
from jaxprec.recipe.load import load_recipe

pytestmark = [pytest.mark.te, pytest.mark.slow]

# Milliseconds of kernels, and with the exposed waits. Lower a figure when a change improves it.
FEW_LAYERS = {
    "nemotron3-ultra-gb300 model.pattern=ME*ME* model.mtp_depth=0": (67.5, 84.5),
    "deepseek-v3-gb300 model.num_layers=2 model.dense_layers=0 model.mtp_depth=0"
    " train.microbatches=1 train.batch_size=256": (19.8, 38.0),
    "llama3-8b-h100 model.num_layers=2 train.microbatches=2 train.batch_size=16": (110.4, 120.7),
    "og2-7b-h100 precision.preset=bf16 model.num_layers=4"
    " train.microbatches=1 train.batch_size=48": (58.7, 72.1),
}


@pytest.fixture(scope="module", params=FEW_LAYERS, ids=lambda command: command.split()[0])
def planned(request):
    """The plan, the program that it read, and the recorded bounds."""
    name, *overrides = request.param.split()
    recipe, programs, bound_of = load_recipe(name, overrides), [], estimate.bound_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimate, "bound_of", lambda *x: programs.append(x[0]) or bound_of(*x))
        plan = estimate.make_plan(recipe, TARGETS[recipe.hardware], for_gpu=True, quick=True)
    return plan, programs[0], FEW_LAYERS[request.param]


def test_the_bound_gets_no_worse(planned):
    plan, _, recorded = planned
    found = 1e3 * plan.kernel_seconds_at_least, 1e3 * plan.step_seconds_at_least
    # Not much lower either: a cost that went missing would look like a gain.
    assert found == pytest.approx(recorded, rel=0.05)
    assert (plan.bound.host_reads, plan.bound.open_loops, plan.bound.unknown_kernels) == (0, [], [])


def test_the_kernels_do_at_least_the_models_arithmetic_and_move_their_own_arrays(planned):
    plan, program, _ = planned
    events = play(program, TARGETS[plan.hardware.lower()], Fabric([0] * plan.devices)).events
    matmuls = [event for event in events if event.work and event.work.is_matmul]
    done = sum(event.times * sum(event.work.flops.values()) for event in matmuls)
    assert 1 <= done / (plan.model_flops_per_step / plan.devices) < 1.3
    custom = [event for event in events if event.work and event.instruction.target]
    assert custom
    for event in custom:
        call = event.instruction
        arrays = [program.named[name].bytes for name in set(call.operands)]
        # A library's results of plain bytes are its scratch memory.
        is_ours = call.target.startswith("mosaic")
        arrays += [x.bytes for x in call.shapes if is_ours or x.dtype not in ("u8", "s8")]
        assert event.work.bytes >= 0.999 * sum(arrays), call.name
