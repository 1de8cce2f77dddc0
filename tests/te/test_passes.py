"""What runs beside the GEMMs, in programs compiled for GB200 at the real widths."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec import matmul, train
from jaxprec.checks.harness import QUICK_MATMULS
from jaxprec.formats.mxfp8 import MXFP8, fused
from jaxprec.matmul.activations import SWIGLU
from jaxprec.matmul.mlp import mlp
from jaxprec.ops.routing import route
from jaxprec.plan.targets import TARGETS
from support import BF16, F32
from support.gpu import calls, compile_for, one_gpu

pytestmark = pytest.mark.te

TOKENS = 4096


@pytest.mark.skipif(bool(fused.obstacle()), reason=str(fused.obstacle()))
def test_a_sharded_mlp_makes_one_pass_for_each_operand_and_none_over_a_weight():
    """DeepSeek-V3's shared expert, whose first kernel is sharded by columns."""
    mesh = train.make_mesh(data=1, fsdp=4, devices=TARGETS["gb200"].devices(4)[:4])
    backend, shards = MXFP8.backends["te"], [matmul.Shard(d, ("fsdp",), BF16) for d in (-1, -2)]

    def passes(x, *values):
        ahead = [backend.quantize_weight(*own) for own in zip(values, shards, strict=True)]

        def layer(x, *values):
            return mlp(x, list(map(matmul.Weight, values, ahead, shards)), SWIGLU, backend, "kept")

        policy = jax.checkpoint_policies.save_only_these_names("kept")
        y, pullback = jax.vjp(jax.checkpoint(layer, policy=policy), x, *values)
        return pullback(y)

    specs = P("fsdp"), P(None, "fsdp"), P("fsdp")
    sizes = (4 * TOKENS, 7168), (7168, 4096 * 3), (2048 * 3, 7168)
    shapes = [
        jax.ShapeDtypeStruct(size, BF16, sharding=NamedSharding(mesh, spec))
        for size, spec in zip(sizes, specs, strict=True)
    ]
    sharded = jax.shard_map(passes, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    program = compile_for(mesh, "te", jax.jit(sharded), *shapes)

    assert calls(program)["te_gemm_v2_ffi"] == 6
    # x and the activation give one layout to each pass. dy and the activation's gradient give both.
    quantizers = [i for i in program.named.values() if i.target == "mosaic_gpu_v2"]
    assert sorted(len(i.shapes) // 2 for i in quantizers) == [1, 1, 1, 1, 2, 2]
    written = [s for k, _ in program.executed() if k.opcode in ("fusion", "copy") for s in k.shapes]
    # Nothing as large as an activation, and no activation's scales.
    assert max(s.size for s in written) <= 7168 * 4096 * 3 // 4
    assert not {s.size for s in written} & {TOKENS * width // 32 for width in (7168, 6144, 12288)}


def test_the_router_runs_on_tensor_cores_with_no_wide_copy_and_no_one_hot():
    hidden, experts, top_k = 8192, 512, 22
    mesh, shaped = one_gpu()

    def total(x, kernel, bias, real):
        options = {"groups": 1, "top_groups": 1, "normalize": True, "scale": 1.0}
        routing = route(x, kernel, bias, real, top_k=top_k, **options)
        return jnp.square(routing.weights).sum() + routing.balance_loss

    shapes = shaped((1, TOKENS, hidden)), shaped((hidden, experts), F32), shaped((experts,), F32)
    gradients = jax.jit(jax.grad(total, (0, 1)), compiler_options=QUICK_MATMULS)
    program = compile_for(mesh, "te", gradients, *shapes, shaped((1, TOKENS), bool))

    kernels = [k for k, _ in program.executed()]
    gemms = [program.operand_shapes(k)[:2] for k in kernels if "cublas" in k.target]
    assert [{s.dtype for s in own} for own in gemms] == [{"bf16"}] * 3
    large = [s for k in kernels for s in k.shapes if s.size >= TOKENS * hidden]
    assert [(s.dtype, s.size) for s in large] == [("bf16", TOKENS * hidden)]
    # XLA has kept the roundings that split the kernel and the logits' gradient.
    assert sum(i.opcode == "reduce-precision" for i in program.named.values()) >= 6
