"""A pipeline's bound, on a program that is written by hand so that its times are known."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from jaxprec.parallel.schedule import Stages, ticks
from jaxprec.plan.bound import bound_of
from jaxprec.plan.links import Fabric
from jaxprec.plan.pipeline import Schedule
from jaxprec.plan.targets import TARGETS
from jaxprec.programs.hlo import Program

N = 10**6
UNIT = 2 * 4 * N / 3.35e12
"""The seconds of one kernel, which reads and writes N floats on an H100."""
X = f"f32[{N}]{{0}}"


def program(schedule, *, sent=0, loss=0, overlapped=True):
    """A layer of kind k takes k + 1 units forward, and twice that backward."""
    devices, computations = schedule.stages.devices, []

    def loop(scope, lines, known=""):
        parameter = f"%{scope}.x = {X} parameter(0)"
        body = "\n  ".join([parameter, *(x.replace("%x", f"%{scope}.x") for x in lines)])
        computations.append(f"%{scope} (x: {X}) -> {X} {{\n  {body}\n}}")
        name = f'metadata={{op_name="jit(step)/{scope}/while"}}'
        return f"%{scope}.loop = {X} while(%x), body=%{scope}, {name}{known}"

    def kernels(scope, count):
        return loop(scope, [f"%{scope}.{n} = {X} negate(%x)" for n in range(count)])

    def half(way, units, shift):
        pairs = ",".join(f"{{{at},{(at + shift) % devices}}}" for at in range(devices))
        start = [
            f"%{way}.sent = f32[{sent}]{{0}} bitcast(%x)",
            f"%{way} = {X} collective-permute-start(%{way}.sent), source_target_pairs={{{pairs}}}, "
            'metadata={op_name="jit(step)/pipeline/while/body/ppermute"}',
        ]
        done = [f"%{way}.done = {X} collective-permute-done(%{way})"]
        work = [kernels(f"stage_{way}_{k}", units * (k + 1)) for k in set(schedule.stages.kinds)]
        work = [kernels("stage_last", loss), *work] if way == "backward" else work
        return [*start, *work, *done] if overlapped else [*start, *done, *work]

    known = f', backend_config={{"known_trip_count":{{"n":"{schedule.order.shape[1]}"}}}}'
    step = loop("pipeline", [*half("forward", 1, -1), *half("backward", 2, 1)], known)
    entry = f"ENTRY %main (x: {X}) -> {X} {{\n  %x = {X} parameter(0)\n  {step}\n}}"
    return Program("\n".join([*computations, entry]))


def bound(devices, split, microbatches, kinds=None, **options):
    schedule = Schedule(Stages(devices, split, kinds or (0,) * sum(split)), microbatches)
    return bound_of(program(schedule, **options), TARGETS["h100"], Fabric([0] * devices), schedule)


@pytest.mark.parametrize(("p", "v", "m"), [(2, 1, 1), (2, 4, 8), (3, 1, 5), (4, 2, 8), (8, 2, 32)])
def test_equal_stages_idle_as_megatrons_formula_says(p, v, m):
    found = bound(p, (2,) * (p * v), m)
    assert found.kernel_seconds == approx(m * v * 2 * 3 * UNIT)
    assert found.seconds == approx((m * v + p - 1) * 2 * 3 * UNIT)
    assert found.bubble.idle_share == approx((p - 1) / (m * v + p - 1))
    assert (found.exposed_seconds, found.open_loops) == (0, [])


def test_the_slowest_stage_sets_the_pace():
    found = bound(2, (2, 2), 64, kinds=(0, 0, 0, 1), loss=3)
    assert found.bubble.stage_seconds == approx([6 * UNIT, 12 * UNIT])
    assert found.kernel_seconds == approx(64 * 9 * UNIT)
    # The last stage works throughout, but for the first stage's first pass and its last.
    assert found.seconds == approx((64 * 12 + 6) * UNIT)


def test_waiting_at_every_send_is_no_faster_than_waiting_only_for_inputs():
    split = (3, 1, 1, 2, 1, 3, 2, 1)
    free = ticks(4, 2, 16).duration(np.outer([UNIT, 2 * UNIT], split))
    assert free < bound(4, split, 16).seconds < (16 * 2 + 3) * 3 * 3 * UNIT


def test_a_send_costs_only_what_the_other_half_does_not_hide():
    send, turns = 4 * 1000 / 450e9, 64 + 2
    hidden, exposed = (bound(2, (1, 1), 64, sent=1000, overlapped=x) for x in (True, False))
    assert hidden.exposed_seconds < 8 * send
    assert exposed.seconds_by_layer["pipeline's sends"]["exposed"] == approx(2 * turns * send)
    slow = bound(2, (1, 1), 64, sent=N)
    assert slow.seconds == approx(2 * turns * 4 * N / 450e9)
