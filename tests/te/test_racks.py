"""Meshes over racks, and the collectives of a step compiled for them. Nothing here runs."""

import collections
import json

import pytest

from jaxprec import train
from jaxprec.plan.hlo import Program
from jaxprec.plan.targets import TARGETS
from support.cli import command
from support.gpu import compile_step
from support.training import tiny_llama, tiny_nemotron

pytestmark = [pytest.mark.te, pytest.mark.usefixtures("quick_compilation")]


def racks_of(devices, size=72):
    return {device.id // size for device in devices.flat}


@pytest.mark.parametrize(
    ("target", "count", "axes", "data"),
    [("gb200", 288, {"fsdp": 2, "expert": 32}, 4), ("gb200", 144, {"fsdp": 24}, 6)],
)
def test_weights_and_experts_stay_in_a_rack_and_data_crosses(target, count, axes, data):
    mesh = train.make_mesh(**axes, devices=TARGETS[target].devices(count)[::-1])
    assert mesh.shape["data"] == data
    assert all(len(racks_of(replica)) == 1 for replica in mesh.devices)
    assert len(racks_of(mesh.devices)) == count // 72


def test_experts_stay_in_a_node_when_the_weights_cannot():
    mesh = train.make_mesh(fsdp=4, expert=8, devices=TARGETS["h100"].devices(32))
    assert all(len(racks_of(group, 8)) == 1 for group in mesh.devices[0])


def test_a_mesh_that_would_straddle_racks_is_refused_with_the_nearest():
    with pytest.raises(ValueError, match=r"straddle .* mesh.data=2"):
        train.make_mesh(data=3, expert=48, devices=TARGETS["gb200"].devices(144))


def traffic(program):
    """For each kind of collective, its results' shapes with how often each is made."""
    found = collections.defaultdict(list)
    for instruction, times in program.executed():
        if not instruction.opcode.endswith("-done"):
            for inner in program.inside(instruction):
                # An asynchronous one's result lists its operands first.
                shapes = (
                    inner.shapes[len(inner.operands) :]
                    if "-start" in inner.opcode
                    else inner.shapes
                )
                found[inner.opcode.removesuffix("-start")] += [(shape, times) for shape in shapes]
    return found


@pytest.mark.parametrize(
    ("remat", "limit"), [("none", 4.1), pytest.param("full", 5.2, marks=pytest.mark.exhaustive)]
)
def test_an_mxfp8_weight_travels_as_bytes_and_its_gradient_in_bf16(remat, limit):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_kv_heads": 2, "vocab_size": 2}
    model = tiny_llama("mxfp8", **sizes, num_layers=2, remat=remat)
    mesh = train.make_mesh(data=1, fsdp=4, devices=TARGETS["gb200"].devices(4))
    found = traffic(Program(compile_step(model, mesh, (8, 120), microbatches=2)))
    moved = sum(
        s.bytes * times for kind in ("all-gather", "all-to-all") for s, times in found[kind]
    )
    elements = 2 * 256 * (768 + 256 + 512 + 256)
    print(f"{remat}: {moved / elements / 2:.3f} bytes an element")
    assert 4 < moved / elements / 2 < limit
    # No weight has a dimension that 5 divides, and a row of tokens does.
    assert all(shape.size % 5 for shape, _ in found["all-gather"])


def test_tokens_go_to_their_experts_and_no_expert_moves():
    model = tiny_nemotron("mxfp8", pattern="E", mtp_depth=0, expert_size=224, expert_capacity=2)
    mesh = train.make_mesh(data=1, expert=4, devices=TARGETS["gb200"].devices(4))
    found = traffic(Program(compile_step(model, mesh, (4, 64))))
    assert [(s.dtype, s.dims) for s, _ in found["ragged-all-to-all"]] == [
        ("bf16", (n, 16)) for n in (256, 128) * 2
    ]
    assert all(s.size % 224 for kind in ("all-gather", "all-to-all") for s, _ in found[kind])


def test_a_plan_uses_the_gpu_compiler_and_the_recipes_hardware():
    small = ["model.num_layers=1", "precision.preset=bf16", "train.batch_size=128"]
    output = command(
        "plan", "quickstart", *small, "hardware=gb300", "mesh.fsdp=64", "mesh.data=2", "--json"
    )
    plan = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    assert (plan["hardware"], plan["devices"], plan["fits"]) == ("GB300", 128, True)
    assert plan["compiler"].endswith("XLA:GPU")
    assert {"fsdp", "data"} <= set(plan["wire_bytes"])
