"""Both FP8 formats, compiled with no device. Nothing here runs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import train
from jaxprec.plan.targets import TARGETS
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from support import BF16, MATRIX_PRODUCT, exhaustive
from support.gpu import collectives, compile_for, compile_step
from support.hlo import Program

pytestmark = pytest.mark.te

FP8 = ["fp8", "fp8-block"]
CUBLAS_FP8 = "__cublas$lt$matmul$f8"


def matmuls(program):
    """The kernels that multiply FP8 operands, and all other matmuls."""
    narrow, wide = [], []
    for instruction in program.named.values():
        is_library = any(word in instruction.target for word in ("cublas", "gemm", "mosaic"))
        if is_library or instruction.opcode in ("dot", "scaled-dot"):
            dtypes = [shape.dtype for shape in program.operand_shapes(instruction)]
            # A plain dot may widen its operands inside the kernel.
            if (
                sum(dtype in ("f8e4m3fn", "f8e5m2") for dtype in dtypes) >= 2
                and instruction.opcode != "dot"
            ):
                narrow.append(instruction)
            elif "quantize" not in instruction.attributes or "mosaic" not in instruction.target:
                wide.append(instruction)
    return narrow, wide


def assert_scaled_inside(program, kernels):
    """Otherwise a BF16 result would be multiplied afterwards, by a scale rounded to BF16."""
    for kernel in kernels:
        if kernel.target == CUBLAS_FP8 and kernel.shapes[0].dtype == "bf16":
            scales = [program.named[name].opcode for name in kernel.operands[-2:]]
            assert scales != ["constant"] * 2, (kernel.result, kernel.scope)


FEW_LAYERS = {
    "llama": ("llama3-8b", ["model.num_layers=2"], {"fsdp": 8}),
    "deepseek": (
        "deepseek-v3",
        ["model.num_layers=2", "model.dense_layers=1", "model.mtp_depth=0"],
        {"expert": 8},
    ),
}
IN_CI = [("deepseek", "h100", "fp8"), ("llama", "gb200", "fp8-block")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "preset"),
    [
        case if case in IN_CI else exhaustive(*case)
        for case in itertools.product(FEW_LAYERS, ("h100", "gb200"), FP8)
    ],
)
def test_every_dense_and_expert_matmul_of_a_full_size_step_is_in_fp8(name, target, preset):
    recipe, layers, axes = FEW_LAYERS[name]
    overrides = ["data.path=unused", f"precision={{preset: {preset}}}", "model.remat=none", *layers]
    overrides += ["precision.exempt_first_layers=0", "precision.exempt_last_layers=0"]
    model = Experiment(load_recipe(recipe, overrides)).abstract_model
    mesh = train.make_mesh(data=1, **axes, devices=TARGETS[target].devices(8)[:8])
    program = Program(compile_step(model, mesh, (8, 4096), backend="auto", attention="te"))

    narrow, wide = matmuls(program)
    quantized = sum(getattr(layer, "matmul", "") == preset for _, layer in nnx.iter_modules(model))
    # The Llama's two layers are one scan.
    assert len(narrow) >= 3 * (quantized // 2 if name == "llama" else quantized) >= 12
    assert_scaled_inside(program, narrow)
    for matmul in wide:
        sizes = {
            size
            for shape in (*matmul.shapes, *program.operand_shapes(matmul))
            for size in shape.dims
        }
        files = [file for file, *_ in program.frames(matmul)]
        is_head = model.config.vocab_size in sizes
        assert is_head or any("attention.py" in file or "rout" in file for file in files), matmul
    assert "u8" in {shape.dtype for shape in collectives(program, "all-gather")}


class Block(nnx.Module):
    """Two layers that share an input, which tempts XLA to merge them, and experts after them."""

    def __init__(self):
        self.gate, self.up = (nnx.Linear(1000, 3000, rngs=nnx.Rngs(n)) for n in range(2))
        self.experts = jp.nn.GroupedLinear(4, 3000, 200, rngs=nnx.Rngs(2))

    def __call__(self, x, sizes):
        return self.experts(jax.nn.relu(self.gate(x)) * self.up(x), sizes)


@pytest.mark.parametrize("preset", FP8)
def test_our_layers_in_a_plain_jit_need_no_flag(preset):
    def build():
        jp.apply_policy(block := Block(), jp.Policy.named(preset))
        return block

    graphdef, state = nnx.split(nnx.eval_shape(build))

    def loss(state, x, sizes):
        return jnp.square(nnx.merge(graphdef, state)(x, sizes).astype(jnp.float32)).sum()

    mesh = train.make_mesh(devices=TARGETS["h100"].devices(1)[:1])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P())),
        (state, jax.ShapeDtypeStruct((4000, 1000), BF16), jax.ShapeDtypeStruct((4,), jnp.int32)),
    )
    program = compile_for(mesh, "auto", jax.jit(jax.grad(loss, (0, 1))), *shapes)
    narrow, wide = matmuls(program)
    assert (len(narrow), wide) == (9, [])
    assert {kernel.target for kernel in narrow} == {
        CUBLAS_FP8 if preset == "fp8" else "mosaic_gpu_v2"
    }
    assert_scaled_inside(program, narrow)


@pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("face", [jp.fp8, exhaustive(jp.fp8_block)], ids=FP8)
def test_under_a_users_mesh_sums_across_devices_are_fp32(face, axis_type):
    def products(x, w, dy):
        y, pullback = jax.vjp(lambda x, w: face.dot_general(x, w, MATRIX_PRODUCT), x, w)
        return y, pullback(dy)

    devices = np.reshape(TARGETS["h100"].devices(8), (4, 2))
    mesh = Mesh(devices, ("rows", "model"), axis_types=(axis_type,) * 2)
    shapes = (
        jax.ShapeDtypeStruct(
            (8192, 4096) if index != 1 else (4096, 4096), BF16, sharding=NamedSharding(mesh, spec)
        )
        for index, spec in enumerate([P("rows", "model"), P("model"), P("rows")])
    )
    program = compile_for(mesh, "auto", jax.jit(products), *shapes)
    narrow, wide = matmuls(program)
    assert (len(narrow), wide) == (3, [])
    sums = collectives(program, "all-reduce") + collectives(program, "reduce-scatter")
    assert {shape.dtype for shape in sums if shape.size > 8} == {"f32"}
