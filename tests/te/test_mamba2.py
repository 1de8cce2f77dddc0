"""A Mamba-2 mixer at Nemotron 3 Ultra's widths, compiled for Blackwell with cuDNN's scan."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.hardware import cudnn_frontend
from jaxprec.models.mamba2 import Mamba2Config, StateSpace
from jaxprec.ops.assumptions import noting_assumptions
from jaxprec.plan.driverless import QUICK_KERNELS
from jaxprec.plan.work import work_of
from support import require
from support.gpu import one_gpu
from support.hlo import Program

pytestmark = pytest.mark.te
TOKENS, INNER = 8192, 16384
CONFIG = Mamba2Config(hidden_size=8192, num_heads=64, mamba_heads=256, mamba_groups=8)


def kernels_of_both_passes(compile_kernels):
    mesh, shaped = one_gpu()
    graphdef, state = nnx.split(nnx.eval_shape(lambda: StateSpace(CONFIG, nnx.Rngs(0))))
    state = jax.tree.map(lambda x: shaped(x.shape, x.dtype), state)
    projected = [shaped((1, TOKENS, width)) for width in (INNER, INNER, 2048, 256)]

    def both_passes(state, projected, segment_ids, dy):
        def mix(state, projected):
            with noting_assumptions(True):
                return nnx.merge(graphdef, state)(projected, segment_ids)

        y, pullback = jax.vjp(mix, state, projected)
        return y, pullback(dy)

    device, shapes = mesh.devices.flat[0], (state, projected, shaped((1, TOKENS), jnp.int32))
    with (
        cudnn_frontend.mocked_driver(device, compile_kernels=compile_kernels),
        jp.use_kernels(attention="tiled", scan="cudnn", device=device),
    ):
        lowered = (
            jax.jit(both_passes).trace(*shapes, projected[0]).lower(lowering_platforms=("cuda",))
        )
        assert (len(lowered.as_text()) > 500_000) == compile_kernels
        return Program(lowered.compile(QUICK_KERNELS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "compile_kernels", [False, pytest.param(True, marks=pytest.mark.exhaustive)]
)
def test_the_mixer_is_two_fused_calls_and_a_few_passes_over_bf16(request, compile_kernels):
    require(request, "cutlass", "te")
    program = kernels_of_both_passes(compile_kernels)
    kernels = [i for i, _ in program.executed() if i.opcode in ("fusion", "custom-call")]
    work = [work_of(program, kernel) for kernel in kernels]
    assert [w.name for w in work if w.is_matmul] == ["cudnn_mamba2", "cudnn_mamba2_backward"]
    wide = [s for kernel in kernels for s in kernel.shapes if s.dtype == "f32"]
    assert max(s.size for s in wide) < TOKENS * INNER / 8
    # In passes over one BF16 array of x's size.
    assert sum(w.bytes for w in work if not w.is_matmul) / (2 * TOKENS * INNER) < 26
