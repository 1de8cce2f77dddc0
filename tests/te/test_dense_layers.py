"""BF16 GEMMs and fused attention, compiled with no device. Nothing here runs."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding

import jaxprec as jp
from jaxprec import train
from jaxprec.ops.linear import linear
from jaxprec.plan.driverless import compile_quickly, without_a_driver
from jaxprec.plan.targets import TARGETS
from support import BF16, F32, equations
from support.gpu import calls, compile_for, compile_step, one_gpu
from support.hlo import Program
from support.training import tiny_llama

pytestmark = pytest.mark.te


@pytest.mark.parametrize(("rows", "written"), [(4096, "bf16"), (256, "f32")])
def test_a_bf16_gemm_writes_bf16_unless_its_sum_may_be_split(rows, written):
    mesh, shaped = one_gpu()
    product = jax.jit(
        lambda x, w: linear(x, w, dtype=BF16),
        compiler_options={"xla_gpu_enable_triton_gemm": False},
    )
    program = compile_for(mesh, "te", product, shaped((rows, 512)), shaped((512, 2048)))
    (gemm,) = (x for x in program.named.values() if "cublas" in x.target)
    assert gemm.shapes[0].dtype == written


@pytest.mark.parametrize(("remat", "forward"), [("keep_matmuls", 1), ("full", 2)])
def test_a_step_has_no_second_call_for_full_rows_and_can_keep_attention(remat, forward):
    model, mesh = tiny_llama("bf16", num_layers=1, remat=remat), one_gpu()[0]
    traced = compile_step(model, mesh, (2, 256), trace_only=True, max_documents=4)
    found = list(equations(traced.jaxpr))
    assert sum(e.primitive.name.startswith("te_fused_attn_forward") for e in found) == forward
    products = [e for e in found if e.primitive.name == "dot_general"]
    assert all(e.outvars[0].aval.ndim == 2 for e in products)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Older versions get the mask.")
def test_cudnn_compiles_with_offsets_and_no_mask_of_the_row():
    mesh = train.make_mesh(devices=TARGETS["h100"].devices(1)[:1])
    q, k, ids = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, jax.P()))
        for shape, dtype in [((2, 1024, 4, 64), BF16), ((2, 1024, 2, 64), BF16), ((2, 1024), "i4")]
    )

    def loss(q, k, ids):
        return jnp.sum(jp.nn.AttentionCore()(q, k, k, ids), dtype=F32)

    with without_a_driver(mesh), jp.use_kernels(attention="cudnn", device=mesh.devices.flat[0]):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(q, k, ids)
        program = Program(compile_quickly(traced.lower(lowering_platforms=("cuda",))))
    assert sum(count for target, count in calls(program).items() if "fmha" in target) == 4
    for instruction in program.named.values():
        assert instruction.opcode != "conditional"
        assert all(shape.dims.count(1024) < 2 for shape in instruction.shapes)
