"""The Hopper kernels, compiled for an H100, and what the assembler says of them.

A process compiles Mosaic kernels for one architecture only, so this file runs itself in another.
"""

import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec.formats.fp8_block import FP8_BLOCK
from jaxprec.hardware.startup import has_cuda_plugin
from jaxprec.matmul import matmul
from jaxprec.matmul.grouped import grouped_matmul
from jaxprec.plan.targets import TARGETS
from jaxprec.programs.hlo import Program

pytestmark = [
    pytest.mark.te,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2"),
]

# The devices, each one's tokens, the weight's shape and the dtype of its gradient.
CASES = {
    "Llama 3 8B, gate and up": (1, 8192, (4096, 28672), "float32"),
    "DeepSeek-V3, experts down": (2, 32768, (8, 2048, 7168), "bfloat16"),
    "Llama 3 8B, down": (2, 8192, (14336, 4096), "bfloat16"),
    "DeepSeek-V3, experts up": (1, 32768, (8, 7168, 4096), "float32"),
    "DeepSeek-V3, keys and values down": (1, 4096, (7168, 576), "bfloat16"),
    "one block": (1, 5, (7, 3), "float32"),
    "one block of experts": (1, 5, (2, 7, 3), "float32"),
}
MARKS = [pytest.mark.exhaustive, (), *[pytest.mark.exhaustive] * 5]


def compile_case(devices, tokens, w_shape, w_dtype):
    """All three passes, under `shard_map`, `scan` and `checkpoint`."""
    backend, (k, n) = FP8_BLOCK.backends["mosaic"], w_shape[-2:]
    mesh = Mesh(TARGETS["h100"].devices(devices)[:devices], ("data",))

    @jax.checkpoint
    def product(x, w, sizes):
        if w.ndim == 3:
            return grouped_matmul(x, w, sizes, backend, x.dtype)
        return matmul(x, w, backend, x.dtype)

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "data"), P(), P()), out_specs=P(None, "data"))
    def layers(xs, w, sizes):
        return jax.lax.map(lambda x: product(x, w, sizes), xs)

    def passes(xs, w, sizes, dys):
        ys, pullback = jax.vjp(lambda xs, w: layers(xs, w, sizes), xs, w)
        return ys, pullback(dys)

    def shaped(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*axes)))

    xs, dys = (shaped((2, devices * tokens, d), jnp.bfloat16, None, "data") for d in (k, n))
    traced = jax.jit(passes).trace(xs, shaped(w_shape, w_dtype), shaped(w_shape[:1], "int32"), dys)
    return Program(traced.lower(lowering_platforms=("cuda",)).compile())


def describe(program):
    instructions = program.named.values()
    kernels = [i for i in instructions if i.target == "mosaic_gpu_v2"]
    return {
        "kernels": [i.find(r'op_name="[^"]*jaxprec_fp8_block_(\w+)') for i in kernels],
        "flops": [int(i.find(r"flops\W+?(?:22)?: (\d+)") or 0) for i in kernels],
        "others": [i.name for i in instructions if i.opcode == "dot" or "cublas" in i.target],
    }


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=marks) for case, marks in zip(CASES, MARKS, strict=True)]
)
def test_all_passes_compile_to_fp8_wgmma_within_the_registers(case, request, tmp_path):
    if not has_cuda_plugin():
        give_up = pytest.fail if "te" in request.config.getoption("--require") else pytest.skip
        give_up("JAX's CUDA plugin is not installed; it comes with the `te` extra")
    dump = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS")}
    dump |= {"MOSAIC_GPU_DUMP_TO": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, __file__, case]
    done = subprocess.run(command, env=os.environ | dump, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, (_, tokens, w_shape, _) = json.loads(done.stdout.splitlines()[-1]), CASES[case]

    gemm = "grouped_gemm" if len(w_shape) == 3 else "gemm"
    # `checkpoint` quantizes x a second time, but nothing needs its y.
    assert sorted(found["kernels"]) == [gemm, gemm, f"{gemm}_dw", *["quantize"] * 3]
    assert not found["others"]
    if jax.__version_info__ >= (0, 12, 1):
        m, k, n = (-(-size // 128) * 128 for size in (tokens, *w_shape[-2:]))
        assert found["flops"].count(2 * m * k * n) == 3

    reports = list(tmp_path.glob("*.ptxas"))
    assert len(reports) >= 3
    for path in reports:
        report, ptx = path.read_text(), path.with_suffix(".ptx").read_text()
        assert "0 bytes stack frame, 0 bytes spill stores" in report, report
        # That is how ptxas says that it serialized `wgmma`, or ignored `setmaxnreg`.
        assert not re.search("warning|C75|Performance Loss", report), report
        if "gemm" in path.name:
            assert "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3" in ptx
            # With fewer at launch, the consumers would wait for their 240 for ever.
            assert "Used 168 registers" in report
        else:
            assert "cvt.rn.satfinite.e4m3x2.f32" in ptx


if __name__ == "__main__":
    print(json.dumps(describe(compile_case(*CASES[sys.argv[1]]))))
