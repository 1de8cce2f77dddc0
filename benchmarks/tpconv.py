"""The tensor-product convolution in FP32, forward and backward, beside e3nn-jax and PyTorch e3nn.

Needs the `graph` and `parity` extras. Peak memory is measured in a new process for each rival.
"""

import resource
import subprocess
import sys
from collections.abc import Callable

import e3nn_jax
import jax
import numpy as np
import torch
from e3nn import o3
from e3nn_jax.legacy import FunctionalFullyConnectedTensorProduct
from flax import nnx
from timing import describe_machine, race, report_ratio

from jaxprec.models.tpconv import FullyConnectedTensorProductConv

EDGES, NODES, SH = 50_000, 2_000, "1x0e+1x1o+1x2e"
CASES = [("10x0e+10x1o", "20x0e+10x1o"), ("32x0e+16x1o+8x2e", "32x0e+16x1o+8x2e")]
SRC, DST = np.random.default_rng(0).integers(0, NODES, (2, EDGES), np.int32)


def in_jax(conv: Callable, inputs: list[np.ndarray]) -> Callable:
    @jax.jit
    def run(edges, *inputs):
        y, pullback = jax.vjp(lambda *inputs: conv(edges, *inputs), *inputs)
        return y, *pullback(y)

    arguments = jax.device_put(((SRC, DST), *inputs))
    return lambda: run(*arguments)


def ours(irreps_in: str, irreps_out: str, inputs: list[np.ndarray]) -> Callable:
    conv = FullyConnectedTensorProductConv(irreps_in, SH, irreps_out, False, rngs=nnx.Rngs(0))
    return in_jax(lambda edges, *x: conv(*x, (edges, (NODES, NODES)), reduce="sum"), inputs)


def with_e3nn_jax(irreps_in: str, irreps_out: str, inputs: list[np.ndarray]) -> Callable:
    product = FunctionalFullyConnectedTensorProduct(irreps_in, SH, irreps_out)

    def message(x, sh, weights):
        x, sh = e3nn_jax.IrrepsArray(irreps_in, x), e3nn_jax.IrrepsArray(SH, sh)
        return product.left_right(weights, x, sh).array

    def conv(edges, x, sh, weights):
        return jax.ops.segment_sum(jax.vmap(message)(x[edges[0]], sh, weights), edges[1], NODES)

    return in_jax(conv, inputs)


def with_torch(irreps_in: str, irreps_out: str, inputs: list[np.ndarray]) -> Callable:
    product = o3.FullyConnectedTensorProduct(irreps_in, SH, irreps_out, shared_weights=False)
    x, sh, weights = (torch.from_numpy(values).requires_grad_() for values in inputs)
    src, dst = torch.from_numpy(SRC).long(), torch.from_numpy(DST).long()

    def run():
        messages = product(x[src], sh, weights)
        y = torch.zeros(NODES, messages.shape[1]).index_add(0, dst, messages)
        return y.detach(), *torch.autograd.grad(y, (x, sh, weights), y.detach())

    return run


RIVALS = {"jaxprec": ours, "e3nn-jax": with_e3nn_jax, "PyTorch e3nn": with_torch}


def make_inputs(irreps_in: str, irreps_out: str) -> list[np.ndarray]:
    conv = FullyConnectedTensorProductConv(irreps_in, SH, irreps_out, rngs=nnx.Rngs(0))
    shapes = (NODES, conv.in_irreps.dim), (EDGES, 9), (EDGES, conv.weight_numel)
    return [np.random.default_rng(1).standard_normal(shape, np.float32) for shape in shapes]


def print_peak_memory(name: str, *irreps: str) -> None:
    """What one call adds to the process's peak, its results included."""
    run = RIVALS[name](*irreps, inputs := make_inputs(*irreps))
    jax.block_until_ready(jax.live_arrays())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    jax.block_until_ready(run())
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
    print(f"  {name:<34}{added:8.0f} MB at peak, beside {inputs[2].nbytes / 1e6:.0f} of weights")


def main() -> None:
    print(f"{EDGES} edges; {describe_machine()}", flush=True)
    # First, since a child starts with its parent's peak.
    for irreps in CASES:
        print(f" {' to '.join(irreps)}", flush=True)
        for name in RIVALS:
            subprocess.run([sys.executable, __file__, name, *irreps], check=True)
    for irreps in CASES:
        inputs = make_inputs(*irreps)
        print(f" {' to '.join(irreps)}: {inputs[2].shape[1]} weights an edge")
        rivals = {name: make(*irreps, inputs) for name, make in RIVALS.items()}
        for run in rivals.values():
            np.testing.assert_allclose(run()[0], rivals["jaxprec"]()[0], atol=1e-3)
        own, other_jax, pytorch = race(rivals, rounds=7).values()
        report_ratio("speed over e3nn-jax", other_jax, own, "1 or more")
        report_ratio("speed over PyTorch e3nn", pytorch, own, "1.5 or more")


if __name__ == "__main__":
    print_peak_memory(*sys.argv[1:]) if sys.argv[1:] else main()
