"""Meshes over racks, and the collectives of a step compiled for them. Nothing here runs."""

import collections
import json

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jaxprec import train
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.targets import TARGETS
from jaxprec.plan.traffic import bytes_sent
from jaxprec.recipe.load import load_recipe
from jaxprec.train.step import Steps
from support import BF16, F32, exhaustive
from support.cli import command
from support.gpu import calls, compile_for, compile_step
from support.hlo import Program
from support.training import tiny_llama, tiny_nemotron

pytestmark = pytest.mark.te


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
    groups = mesh.devices.swapaxes(mesh.axis_names.index("expert"), -1).reshape(4, 8)
    assert all(len(racks_of(group, 8)) == 1 for group in groups)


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


@pytest.mark.parametrize(("remat", "limit"), [("none", 4.1), exhaustive("full", 5.2)])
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
    # In both passes, rows go out into two slabs and come back. Their weights go only one way.
    assert sorted((s.dtype, s.dims) for s, _ in found["ragged-all-to-all"]) == [
        *[("bf16", (128, 16))] * 2,
        *[("bf16", (512, 16))] * 2,
        ("f32", (128, 1)),
        ("f32", (512, 1)),
    ]
    assert all(s.size % 224 for kind in ("all-gather", "all-to-all") for s, _ in found[kind])


def test_the_partitioner_adds_gradients_in_bf16_and_the_step_does_not():
    class Sum(train.Task):
        def counts(self, batch):
            return {}

        def loss(self, model, batch, counts):
            return jnp.square(model(batch).astype(F32)).sum(), {}

    mesh = train.make_mesh(data=2, devices=TARGETS["gb200"].devices(2))
    layer = nnx.Linear(256, 128, use_bias=False, dtype=BF16, rngs=nnx.Rngs(0))
    steps = Steps(layer, Sum(), optax.sgd(0.1), mesh, grad_dtype=BF16)
    x = jax.ShapeDtypeStruct((64, 256), BF16, sharding=steps.batch_sharding)

    def crossing(fn, *shapes):
        found = traffic(compile_for(mesh, "te", fn, *shapes))
        kinds = ("all-reduce", "reduce-scatter", "all-to-all")
        return {(kind, s.dtype) for kind in kinds for s, _ in found[kind] if s.size > 64}

    @jax.jit
    @jax.grad
    def stock(kernel, x):
        return jnp.square((x @ kernel.astype(BF16)).astype(F32)).sum()

    assert crossing(stock, steps.abstract_state.params["kernel"], x) == {("all-reduce", "bf16")}
    assert crossing(steps.train, steps.abstract_state, x) == {("all-to-all", "u16")}


def recipe_options(name="nemotron3-ultra-gb200"):
    recipe = load_recipe(name, ["data.path=x"])
    return {"xla_options": recipe.runtime.xla}


def overlapped(program, kind, is_work):
    """The share of such collectives' bytes that have work between their start and their end."""
    under_way, found = {}, []
    for instruction, times in program.executed():
        if instruction.opcode == f"{kind}-start":
            under_way[instruction.name] = [instruction.bytes * times, False]
        elif instruction.opcode == f"{kind}-done":
            found.append(under_way.pop(instruction.operands[0]))
        elif instruction.opcode == kind:
            found.append([instruction.bytes * times, False])
        elif instruction.opcode in ("fusion", "custom-call") and is_work(instruction):
            for entry in under_way.values():
                entry[1] = True
    return sum(size for size, hidden in found if hidden) / sum(size for size, _ in found)


def wide_llama(preset, **changes):
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_heads": 32, "num_kv_heads": 32}
    return nnx.eval_shape(lambda: tiny_llama(preset, **sizes, **changes))


@pytest.mark.exhaustive
def test_gathers_and_reductions_run_beside_matmuls():
    mesh = train.make_mesh(data=1, fsdp=8, devices=TARGETS["gb200"].devices(8))
    model = wide_llama("mxfp8", num_layers=3, remat="full")
    program = Program(compile_step(model, mesh, (8, 2048), **recipe_options("llama3-8b-gb200")))

    def is_gemm(kernel):
        # One that works on a slice of a stack is wrapped in a fusion.
        return any("gemm" in inner.target for inner in program.inside(kernel))

    for kind in ("all-gather", "all-to-all"):
        assert overlapped(program, kind, lambda kernel: True) > 0.9
        assert overlapped(program, kind, is_gemm) > 0.5


@pytest.mark.parametrize(("preset", "scan"), [("bf16", False), ("mxfp8", False), ("mxfp8", True)])
@pytest.mark.exhaustive
def test_gathered_weights_do_not_pile_up_with_depth(preset, scan):
    mesh = train.make_mesh(data=1, fsdp=64, devices=TARGETS["gb200"].devices(64))

    def temporaries(depth):
        model = wide_llama(preset, num_layers=depth, scan_layers=scan)
        return Program(compile_step(model, mesh, (64, 32), **recipe_options())).temporaries

    one_layer = 4096 * (4 * 4096 + 3 * 8192) * {"bf16": 2, "mxfp8": 1}[preset]
    growth = (temporaries(7) - temporaries(4)) / 3 / one_layer
    print(f"{preset}: a layer adds {growth:.2f} of its gathered weights")
    assert growth < 0.25


def test_nccl_ep_and_offload_compile_and_the_large_product_waits_on_the_host():
    sizes = {"latent_size": 128, "expert_size": 1024, "remat": "keep_matmuls"}
    model = tiny_nemotron("mxfp8", pattern="EE", mtp_depth=0, offload_above=500_000, **sizes)
    mesh = train.make_mesh(data=2, expert=2, tensor=2, devices=TARGETS["gb200"].devices(8))
    compiled = compile_step(model, mesh, (4, 128), exchange="nccl")
    found = calls(program := Program(compiled))
    steps = ("prepare", "dispatch", "combine", "combine_bwd", "dispatch_bwd")
    # No row is sent again for the backward pass.
    assert [found[f"te_ep_{step}_ffi"] for step in steps] == [1, 1, 1, 1, 1]
    assert not traffic(program)["ragged-all-to-all"]
    # Slots for the worst case of 4 x 64 x 2 rows, and for padding each of two experts to 128.
    assert compiled.memory_analysis().host_temp_size_in_bytes == 2 * 768 * 1024 * 2


@pytest.mark.exhaustive
def test_nccl_eps_further_rounds_compile_and_keep_nothing():
    sizes = {"latent_size": 128, "expert_size": 1024, "offload_above": 500_000}
    model = tiny_nemotron(
        "mxfp8", pattern="EE", mtp_depth=0, remat="keep_matmuls", expert_capacity=1.5, **sizes
    )
    mesh = train.make_mesh(data=1, expert=4, devices=TARGETS["gb200"].devices(4))
    compiled = compile_step(model, mesh, (4, 128), exchange="nccl", general=True)
    found = calls(Program(compiled))
    steps = ("prepare", "dispatch", "combine", "combine_bwd", "dispatch_bwd")
    # The first round's, then a further round's. Its backward pass needs no sums.
    assert [found[f"te_ep_{step}_ffi"] for step in steps] == [1 + 2, 1 + 2, 1 + 1, 1 + 1, 1 + 1]
    # One round's slots: 1.5 x 128 x 2 rows, and padding for two experts.
    assert compiled.memory_analysis().host_temp_size_in_bytes == 2 * 640 * 1024 * 2


def test_a_plan_counts_nccl_ep_as_the_all_to_all_that_it_replaces():
    model = tiny_nemotron("bf16", pattern="E", mtp_depth=0, latent_size=1024, expert_capacity=2)
    mesh = train.make_mesh(data=1, expert=4, devices=TARGETS["gb200"].devices(4))
    traced = (
        compile_step(model, mesh, (4, 4096), exchange=kind, trace_only=True)
        for kind in ("nccl", "xla")
    )
    nccl, xla = (bytes_sent(t.jaxpr, mesh.shape, ("expert",))["expert",] for t in traced)
    # Out and back, forward and backward: two rows a token, of which three quarters leave.
    assert [nccl, xla] == pytest.approx([4 * 4096 * 2 * 1024 * 2 * 0.75] * 2, rel=0.01)


@pytest.mark.parametrize("hardware", ["gb300", "vrnvl72"])
def test_our_own_kernel_lowers_for_the_later_gpus(hardware):
    mesh = train.make_mesh(devices=TARGETS[hardware].devices(1)[:1])
    model = tiny_llama("mxfp8", num_layers=1, hidden_size=128, intermediate_size=128)
    traced = compile_step(model, mesh, (1, 128), trace_only=True)
    with without_a_driver(mesh):
        assert "jaxprec_mxfp8_quantize" in traced.lower().as_text()


@pytest.mark.slow
def test_a_plan_uses_the_gpu_compiler_and_the_recipes_hardware():
    small = ["model.num_layers=1", "precision.preset=bf16", "train.batch_size=128"]
    output = command(
        "plan", "quickstart", *small, "hardware=gb300", "mesh.fsdp=64", "mesh.data=2", "--json"
    )
    plan = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    assert (plan["hardware"], plan["devices"], plan["fits"]) == ("GB300", 128, True)
    assert plan["compiler"].endswith("XLA:GPU")
    assert {"fsdp", "data"} <= set(plan["wire_bytes"])
