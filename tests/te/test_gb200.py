"""Programs compiled for GB200 with no device. Nothing here runs."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec import models, train
from jaxprec.plan.targets import TARGETS
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from support import AXIS_TYPES, BF16, equations, exhaustive
from support.gpu import calls, collectives, compile_for, compile_step, native_gemms, one_gpu
from support.hlo import Program
from support.linen_model import Transformer, users_step
from support.training import tiny_deepseek, tiny_llama, tiny_nemotron

pytestmark = pytest.mark.te


@pytest.mark.exhaustive
def test_the_whole_og2_step_compiles_for_72_gb200s():
    # At its full width. Depth adds only to the optimizer, and to the time that this takes.
    overrides = ["data.path=unused", "model.num_layers=4", "model.remat=full"]
    recipe = load_recipe("og2-7b", overrides)
    experiment = Experiment(recipe)
    mesh = train.make_mesh(**recipe.mesh.model_dump(), devices=TARGETS["gb200"].devices(72))
    assert dict(mesh.shape) == {"data": 9, "fsdp": 8, "expert": 1, "tensor": 1}
    model = nnx.eval_shape(experiment.build_model)
    compiled = compile_step(model, mesh, (576, 8192), experiment.optimizer, microbatches=4)
    program = Program(compiled)

    # Two layers are one scan over four kernels: each has a forward GEMM and two backward, and all
    # but the last, whose result no gradient needs, are computed again.
    assert calls(program)["te_gemm_v2_ffi"] == 4 * 3 + 3
    # Its quantizer takes each weight once, and ours each x twice and each dy once.
    assert calls(program)["te_dbias_quantize_ffi"] == 4
    assert calls(program)["mosaic_gpu_v2"] == 2 * 4 + 4
    assert "u8" in {shape.dtype for shape in collectives(program, "all-gather")}
    assert {shape.dtype for shape in collectives(program, "all-to-all")} == {"u16"}
    # Scalars are all-reduced, but no gradient: together they are less than the smallest leaf.
    assert sum(shape.size for shape in collectives(program, "all-reduce")) < 4096
    assert not collectives(program, "reduce-scatter")
    size = sum(x.size for x in jax.tree.leaves(nnx.state(model)))
    assert compiled.memory_analysis().argument_size_in_bytes == pytest.approx(size, rel=0.01)


def tiny_esm2(policy):
    config = models.Esm2Config(hidden_size=32, intermediate_size=64, num_layers=1, num_heads=2)
    return nnx.eval_shape(
        lambda: models.Esm2(config, policy=jp.Policy.named(policy), rngs=nnx.Rngs(0))
    )


MODELS = {
    "llama": lambda: tiny_llama("mxfp8", num_layers=1),
    "esm2": lambda: tiny_esm2("mxfp8"),
    "deepseek": lambda: tiny_deepseek(
        "mxfp8", num_layers=1, dense_layers=0, mtp_depth=0, rotary_head_dim=8, value_head_dim=8
    ),
    "nemotron": lambda: tiny_nemotron("mxfp8", mtp_depth=0, mamba_head_dim=8, state_size=8),
}


def every_step():
    """CI compiles DeepSeek on `te` at full width, for its bound. The others take minutes."""
    for name in MODELS:
        case = name, "gb200", "te", {"attention": "te", "norm": "cudnn"}
        marks = [pytest.mark.exhaustive] if name == "deepseek" else []
        yield pytest.param(*case, id=f"te-{name}", marks=marks)
        for target, backend in [("gb200", "xla"), ("h100", "portable")]:
            marks = [] if (name, backend) == ("llama", "xla") else [pytest.mark.exhaustive]
            case = name, target, backend, {"attention": "tiled"}
            yield pytest.param(*case, id=f"{backend}-{name}", marks=marks)


@pytest.mark.parametrize(("name", "target", "backend", "kernels"), list(every_step()))
@pytest.mark.filterwarnings("ignore:MXFP8 is emulated")
def test_every_step_compiles_and_every_mxfp8_matmul_is_native(name, target, backend, kernels):
    model, mesh = MODELS[name](), train.make_mesh(devices=TARGETS[target].devices(1)[:1])
    program = Program(compile_step(model, mesh, (2, 64), backend=backend, **kernels))
    quantized = [m for _, m in nnx.iter_modules(model) if getattr(m, "matmul", "") == "mxfp8"]
    assert len(quantized) >= 4
    assert native_gemms(program) == (3 * len(quantized) if target == "gb200" else 0)
    if backend == "te":
        norms = sum(
            isinstance(m, jp.nn.RMSNorm | jp.nn.LayerNorm) for _, m in nnx.iter_modules(model)
        )
        experts = sum(isinstance(layer, jp.nn.GroupedLinear) for layer in quantized)
        found = calls(program)
        assert found["te_fused_attn_forward_ffi"] == found["te_fused_attn_backward_ffi"] == 1
        assert found["te_norm_forward_ffi"] == found["te_norm_backward_ffi"] == norms
        assert found["te_grouped_gemm_v2_ffi"] == 3 * experts


def test_xlas_gemms_become_the_block_scaled_instruction(tmp_path):
    def loss(x, w):
        return jnp.square(jp.mxfp8.dot_general(x, w, (((1,), (0,)), ((), ())))).sum()

    dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "llvm|ptx"}
    mesh, shaped = one_gpu()
    shapes = shaped((100, 200)), shaped((200, 70))
    compile_for(mesh, "xla", jax.jit(jax.grad(loss, (0, 1)), compiler_options=dump), *shapes)
    text = "".join(path.read_text() for path in tmp_path.rglob("*.ptx"))
    products = [word for word in text.split() if "mma" in word and "." in word]
    assert products
    assert all(word.startswith("tcgen05.mma") and "block_scale" in word for word in products)


@pytest.mark.parametrize(("remat", "again"), [("keep_matmuls", 0), ("full", 3)])
def test_remat_keeps_transformer_engines_products(remat, again):
    model, mesh = tiny_llama("mxfp8", num_layers=1, remat=remat), one_gpu()[0]
    traced = compile_step(model, mesh, (2, 64), trace_only=True)
    gemms = [e for e in equations(traced.jaxpr) if e.primitive.name.startswith("te_gemm")]
    assert len(gemms) == 4 * 3 + again


def test_a_row_with_too_many_documents_for_the_fused_kernel_has_a_way_out():
    mesh, shaped = one_gpu()
    q, segments = shaped((1, 256, 2, 64)), shaped((1, 256), jnp.int32)
    attend = jax.jit(jax.grad(lambda q, s: jp.nn.AttentionCore()(q, q, q, s).sum().astype(float)))
    program = compile_for(mesh, "te", attend, q, segments, max_documents=16)
    assert calls(program)["te_fused_attn_backward_ffi"] == 1
    assert "conditional" not in {instruction.opcode for instruction in program.named.values()}


@pytest.mark.exhaustive
def test_cuda_graphs_reach_the_compiler_with_a_grouped_gemm_that_they_can_capture():
    mesh, graphs = one_gpu()[0], {"cuda_graphs": ["fusion", "custom_call"]}
    model = tiny_nemotron("mxfp8", pattern="E", mtp_depth=0)
    assert calls(Program(compile_step(model, mesh, (2, 64), **graphs)))["te_grouped_gemm_v2_ffi"]


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_layer_of_any_shape_compiles_in_a_users_mesh_and_gathers_no_tokens(axis_type):
    mesh = Mesh(np.array(TARGETS["gb200"].devices(72)), ("batch",), axis_types=(axis_type,))

    def loss(x, w):
        y = jp.mxfp8.dot_general(x.astype(BF16), w, (((2,), (0,)), ((), ())), None, BF16)
        return jnp.square(y.astype(jnp.float32)).sum()

    x = jax.ShapeDtypeStruct((72, 50, 200), BF16, sharding=NamedSharding(mesh, P("batch")))
    w = jax.ShapeDtypeStruct((200, 70), jnp.float32, sharding=NamedSharding(mesh, P()))
    program = compile_for(mesh, "auto", jax.jit(jax.grad(loss, (0, 1))), x, w)
    assert native_gemms(program) == 3
    # With no back end forced, a Blackwell gets Transformer Engine.
    assert calls(program)["te_dbias_quantize_ffi"] == 3
    assert not collectives(program, "all-gather")
    assert {shape.dtype for shape in collectives(program, "all-reduce")} == {"f32"}


def test_on_several_gpus_xla_and_attention_lower_to_cudnn(monkeypatch):
    """With no driver XLA cannot build the cuDNN kernels, so this stops a stage short."""
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 92000
    )
    mesh = train.make_mesh(data=1, fsdp=2, devices=TARGETS["gb200"].devices(2))
    options = {"backend": "xla", "attention": "cudnn", "trace_only": True}
    traced = compile_step(tiny_llama("mxfp8", num_layers=1), mesh, (2, 64), **options)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "xla.scaled_dot" not in text
    names = collections.Counter(equation.primitive.name for equation in equations(traced.jaxpr))
    assert names["scaled_matmul_wrapper"] == 4 * 3
    assert (
        names["dot_product_attention_fwd_wrapper"]
        == names["dot_product_attention_bwd_wrapper"]
        == 1
    )


@pytest.mark.parametrize("axis_type", [exhaustive(AXIS_TYPES[0]), AXIS_TYPES[1]])
def test_a_converted_linen_model_compiles_and_gathers_no_tokens(axis_type):
    devices = np.array(TARGETS["gb200"].devices(8)[:8]).reshape(4, 2)
    mesh = Mesh(devices, ("rows", "model"), axis_types=(axis_type,) * 2)
    model = jp.linen.apply_policy(Transformer(), jp.Policy.named("mxfp8"))
    # With no driver, XLA cannot build cuDNN's attention.
    program = compile_for(mesh, "te", *users_step(model, mesh, (8, 160)), attention="tiled")
    # Six kernels, each forward and backward. All but the last are computed again.
    assert native_gemms(program) == 6 * 3 + 5
    # No weight has a dimension that 5 divides, and a row of tokens does.
    assert all(shape.size % 5 for shape in collectives(program, "all-gather"))
