"""The BF16 grouped GEMM for Hopper: interpreted against NumPy, and compiled for an H100.

A process compiles Mosaic kernels for one architecture only, so this file runs itself in another.
"""

import itertools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("needs jax 0.11.2", allow_module_level=True)

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxprec.formats.bf16_grouped import Mosaic
from jaxprec.formats.bf16_hopper import Tiles, grouped_gemm
from jaxprec.hardware.startup import has_cuda_plugin
from jaxprec.matmul.grouped import grouped_matmul
from jaxprec.matmul.slabs import Slabs
from jaxprec.plan.targets import TARGETS
from jaxprec.programs.declared import declaration
from jaxprec.programs.hlo import Program

SIZES = [256, 0, 128]


@pytest.mark.parametrize(
    ("contract", "dtype", "tiles"),
    [
        ((1, 0), "bfloat16", Tiles(stages=3, band=2)),
        pytest.param((1, 1), "bfloat16", Tiles(), marks=pytest.mark.slow),
        pytest.param((0, 0), "float32", Tiles(stages=3), marks=pytest.mark.slow),
    ],
)
def test_each_pass_equals_numpy_and_reads_nothing_after_the_last_slab(contract, dtype, tiles):
    rng = np.random.default_rng(0)
    x, dy, w = (
        rng.integers(-3, 4, s).astype(float) for s in [(512, 128), (512, 256), (3, 128, 256)]
    )
    x[384:] = dy[384:] = np.nan
    rows = [slice(*edges) for edges in itertools.pairwise(np.cumsum([0, *SIZES]))]
    operands, expected = {
        (1, 0): ((x, w), np.concatenate([x[own] @ k for own, k in zip(rows, w, strict=True)])),
        (1, 1): ((dy, w), np.concatenate([dy[own] @ k.T for own, k in zip(rows, w, strict=True)])),
        (0, 0): ((x, dy), np.stack([x[own].T @ dy[own] for own in rows])),
    }[contract]
    a, b = (jnp.asarray(operand, jnp.bfloat16) for operand in operands)
    slabs = Slabs(jnp.array(SIZES), 512, 384)
    found = grouped_gemm(a, b, slabs, contract, jnp.dtype(dtype), tiles=tiles, interpret=True)
    np.testing.assert_array_equal(found[: len(expected)], expected.astype(found.dtype))


def test_tiles_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="256 and 2 to 4"):
        Tiles(stages=5)


@pytest.mark.te
@pytest.mark.slow
def test_all_passes_compile_to_wgmma_within_the_registers(request, tmp_path):
    if not has_cuda_plugin():
        give_up = pytest.fail if "te" in request.config.getoption("--require") else pytest.skip
        give_up("JAX's CUDA plugin is not installed; it comes with the `te` extra")
    dump = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS")}
    dump |= {"MOSAIC_GPU_DUMP_TO": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | dump, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-3:] == [str(2 * 32768 * 7168 * 4096)] * 3
    reports = list(tmp_path.glob("*.ptxas"))
    assert reports
    for path in reports:
        report, ptx = path.read_text(), path.with_suffix(".ptx").read_text()
        assert "0 bytes stack frame, 0 bytes spill stores" in report, report
        # That is how ptxas says that it serialized `wgmma`, or ignored `setmaxnreg`. C7519 only
        # says that it began a step with a fence, as every GEMM does.
        assert not re.search("warning|C75(?!19)|Performance Loss", report), report
        assert "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16" in ptx
        # With fewer at launch, the consumers would wait for their 232 for ever.
        assert "Used 168 registers" in report


def declared_flops():
    """Of each kernel, for DeepSeek-V3's first layer of experts."""

    def passes(x, w, sizes, dy):
        y, pullback = jax.vjp(lambda x, w: grouped_matmul(x, w, sizes, Mosaic(), x.dtype), x, w)
        return y, pullback(dy)

    h100 = NamedSharding(Mesh(TARGETS["h100"].devices(1)[:1], ("data",)), PartitionSpec())
    shapes = [(32768, 7168), (8, 7168, 4096), (8,), (32768, 4096)]
    dtypes = ["bfloat16", "float32", "int32", "bfloat16"]
    inputs = (jax.ShapeDtypeStruct(*own, sharding=h100) for own in zip(shapes, dtypes, strict=True))
    program = Program(jax.jit(passes).trace(*inputs).lower(lowering_platforms=("cuda",)).compile())
    assert not any(i.opcode in ("while", "dot") for i in program.named.values())
    kernels = [i for i in program.named.values() if i.target == "mosaic_gpu_v2"]
    return [int(declaration(i.find(r'op_name="([^"]*)'))[1]["bf16"]) for i in kernels]


if __name__ == "__main__":
    print(*declared_flops())
