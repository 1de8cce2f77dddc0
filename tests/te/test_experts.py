"""The experts on Transformer Engine's grouped GEMM, traced and compiled. Nothing here runs."""

import jax
import jax.numpy as jnp
import pytest

from jaxprec import train
from jaxprec.formats.te_grouped_gemm import grouped_gemm
from jaxprec.hardware import te
from jaxprec.matmul.slabs import Slabs
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.targets import TARGETS
from jaxprec.plan.work import work_of
from support import BF16, equations
from support.gpu import compile_step
from support.hlo import Program
from support.training import tiny_deepseek

pytestmark = pytest.mark.te


@pytest.mark.parametrize(("target", "is_mxfp8"), [("h100", False), ("gb200", True)])
@pytest.mark.parametrize("contract", [(1, 0), (1, 1), (0, 0)])
def test_the_kernel_is_called_as_its_public_function_calls_it(contract, target, is_mxfp8):
    theirs, quantize = te.load("cpp_extensions"), te.load("quantize")
    b_shape = {(1, 0): (3, 256, 384), (1, 1): (3, 384, 256), (0, 0): (640, 384)}[contract]
    dims = (contract[0],), (contract[1] + (len(b_shape) == 3),)

    def operand(x, dim, sizes):
        layouts, mode = quantize.QuantizeLayout, quantize.ScalingMode.MXFP8_1D_SCALING
        options = {"q_layout": layouts.ROWWISE if dim else layouts.COLWISE, "n_groups": 3}
        quantizer = quantize.QuantizerFactory.create(
            scaling_mode=mode, q_dtype=jnp.float8_e4m3fn, **options
        )
        return theirs.grouped_quantize(x, quantizer if is_mxfp8 else None, sizes)

    def both(a, b, sizes):
        left = operand(a, contract[0], sizes)
        right = operand(b, contract[1], sizes if b.ndim == 2 else None)
        scales = (left.scale_inv, right.scale_inv) if is_mxfp8 else None
        data = left.data.reshape(a.shape), right.data.reshape(b.shape)
        ours = grouped_gemm(*data, Slabs(sizes, 640, 384), contract, BF16, scales)
        return ours, theirs.grouped_gemm(left, right, dims)

    inputs = map(jax.ShapeDtypeStruct, [(640, 256), b_shape, (3,)], [BF16, BF16, "int32"])
    te.load("cpp_extensions.gemm")._v2_grouped_gemm_supports_per_group_alpha_beta.cache_clear()
    with without_a_driver(train.make_mesh(devices=TARGETS[target].devices(1)[:1])):
        program = jax.make_jaxpr(both)(*inputs)
    ours, public = (
        (e.params, [(x.aval.size, x.aval.dtype) for x in e.invars])
        for e in equations(program)
        if "grouped_gemm" in e.primitive.name
    )
    assert ours == public


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("preset", "experts", "passes"),
    [
        ("mxfp8", "auto", 0),
        ("mxfp8", "cudnn", 0),
        # XLA computes the activation, its gradient, and the activation again.
        ("bf16", "auto", 4),
    ],
)
def test_a_layer_multiplies_an_even_load_six_times_in_no_loop(preset, experts, passes):
    sizes = {"hidden_size": 256, "expert_size": 256, "num_layers": 1, "dense_layers": 0}
    model = tiny_deepseek(preset, **sizes, mtp_depth=0, expert_capacity=2, remat="keep_matmuls")
    mesh = train.make_mesh(data=1, expert=4, devices=TARGETS["gb200"].devices(4))
    program = Program(compile_step(model, mesh, (4, 1024), exchange="nccl", experts=experts))
    calls = [i for i in program.named.values() if i.opcode == "custom-call"]
    gemms = [(i, work) for i in calls if "grouped" in (work := work_of(program, i)).name]
    rows = 1024 * model.config.experts_per_token
    assert len(gemms) == 6
    assert sum("cudnn" in work.name for _, work in gemms) == 2 * (experts == "cudnn")
    # The useful work exactly, though the buffers hold twice as many rows.
    assert sum(sum(work.flops.values()) for _, work in gemms) == 3 * 2 * rows * 3 * 256 * 256
    assert not [i for i in program.named.values() if i.opcode == "while" and "/moe/" in i.scope]
    slots = program.operand_shapes(gemms[0][0])[0].dims[0]
    own = [i for i in program.named.values() if i.opcode in ("fusion", "copy")]
    large = [i for i in own if any(s.size >= slots * 128 and slots in s.dims for s in i.shapes)]
    assert len(large) <= passes, large
