"""What scanned layers move besides their own work, compiled for a GPU. Nothing here runs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxprec.optim.rounding import Noise
from jaxprec.plan.driverless import QUICK_KERNELS, without_a_driver
from jaxprec.plan.work import work_of
from jaxprec.programs.scan_outputs import Fold, call_folding
from jaxprec.sharding.gradients import add_gradient
from support.gpu import one_gpu
from support.hlo import Program

pytestmark = pytest.mark.te


def test_a_layers_gradient_is_added_in_one_pass_and_no_stack_is_filled():
    def layer(x, w):
        product = x @ w
        return jnp.tanh(checkpoint_name(product, "kept")), None

    def accumulate(total, x, weights):
        policy = jax.checkpoint_policies.save_only_these_names("kept")
        body = jax.checkpoint(layer, policy=policy, prevent_cse=False)
        gradient = jax.grad(lambda weights: lax.scan(body, x, weights)[0].sum().astype(float))
        fold = Fold(lambda g, total, at: add_gradient(total, g, Noise(at)), total, "in place")
        return call_folding(lambda: (gradient(weights), ()), fold, for_gpu=True)[0]

    mesh, shaped = one_gpu()
    stack = shaped((4, 1024, 1024))
    with without_a_driver(mesh):
        lowered = jax.jit(accumulate, donate_argnums=0).lower(stack, shaped((128, 1024)), stack)
        program = Program(lowered.compile(QUICK_KERNELS | {"xla_gpu_enable_triton_gemm": False}))
    kernels = [(x, n) for x, n in program.executed() if not x.opcode.endswith("-done")]
    works = [(work_of(program, x), x, n) for x, n in kernels if x.target != "AllocateBuffer"]
    layer_bytes = 2 * 1024 * 1024
    large = [w.bytes * n for w, _, n in works if not w.is_matmul and w.bytes >= layer_bytes / 2]
    # The layer's gradient and its sum are read, and the sum is written.
    assert sum(large) == pytest.approx(4 * 3 * layer_bytes, rel=0.01)
