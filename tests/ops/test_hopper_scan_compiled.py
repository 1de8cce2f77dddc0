"""The Hopper scan, compiled for an H100, and what the assembler says of it.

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

from jaxprec.hardware.startup import has_cuda_plugin
from jaxprec.ops import hopper_scan
from jaxprec.ops.hopper_scan.tiles import OLDEST_JAX, Tiles
from jaxprec.plan.targets import TARGETS
from jaxprec.programs.declared import declaration
from jaxprec.programs.hlo import Program

pytestmark = [
    pytest.mark.te,
    pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="needs jax 0.11.2"),
]

# A device's rows, tokens, heads, groups and state size, and the tiles.
CASES = {
    "Nemotron 3 Ultra": (1, 8192, 256, 8, 128, Tiles()),
    "one head an SM": (2, 1000, 16, 2, 128, Tiles(heads=1, stages=4, gradient_stages=2)),
    "one token of one head": (1, 1, 1, 1, 64, Tiles()),
    "a small state": (3, 130, 4, 1, 64, Tiles(stages=1, gradient_stages=1)),
}
MARKS = [pytest.mark.slow, *[pytest.mark.exhaustive] * 3]


def compile_case(rows, tokens, heads, groups, size, tiles):
    """Both passes, under `shard_map` and `checkpoint`."""
    mesh = Mesh(TARGETS["h100"].devices(2)[:2], ("data",))
    by_token, by_head = ((2 * rows, tokens), P("data")), ((), P())
    operands = [
        (by_token, (heads, 64), jnp.bfloat16),
        (by_token, (heads,), jnp.float32),
        (by_head, (heads,), jnp.float32),
        *[(by_token, (groups, size), jnp.bfloat16)] * 2,
        (by_head, (heads,), jnp.float32),
        (by_token, (), jnp.int32),
    ]
    shapes = [
        jax.ShapeDtypeStruct(first + last, dtype, sharding=NamedSharding(mesh, spec))
        for (first, spec), last, dtype in operands
    ]

    @jax.shard_map(mesh=mesh, in_specs=tuple(x.sharding.spec for x in shapes), out_specs=P("data"))
    @jax.checkpoint
    def scan(*operands):
        return hopper_scan.scan(*operands, tiles=tiles)

    def passes(dy, *operands):
        y, pullback = jax.vjp(lambda *floats: scan(*floats, operands[-1]), *operands[:-1])
        return y, pullback(dy)

    return jax.jit(passes).trace(shapes[0], *shapes).lower(lowering_platforms=("cuda",)).compile()


def describe(program):
    kernels = [i for i in program.named.values() if i.target == "mosaic_gpu_v2"]
    declared = [declaration(i.find(r'op_name="([^"]*)')) for i in kernels]
    return sorted(
        (name, len(i.shapes), flops["bf16"])
        for i, (name, flops) in zip(kernels, declared, strict=True)
    )


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=marks) for case, marks in zip(CASES, MARKS, strict=True)]
)
def test_both_passes_compile_to_bf16_wgmma_within_the_registers(case, request, tmp_path):
    if not has_cuda_plugin():
        give_up = pytest.fail if "te" in request.config.getoption("--require") else pytest.skip
        give_up("JAX's CUDA plugin is not installed; it comes with the `te` extra")
    dump = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS")}
    dump |= {"MOSAIC_GPU_DUMP_TO": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, __file__, case]
    done = subprocess.run(command, env=os.environ | dump, capture_output=True, text=True)
    # Among other things, it fails if a kernel has more shared memory than an SM.
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout.splitlines()[-1])

    # Only the forward pass that `checkpoint` repeats writes the states.
    results = [(name.removeprefix("jaxprec_scan_"), count) for name, count, _ in kernels]
    assert results == [("forward", 1), ("forward", 2), ("gradients", 3), ("reverse", 2)]
    rows, tokens, heads, _, size, _ = CASES[case]
    # Token by token, each kernel has two products with the state.
    assert all(flops >= 4 * rows * tokens * heads * 64 * size for _, _, flops in kernels)

    reports = list(tmp_path.glob("*.ptxas"))
    assert len(reports) == 4
    for path in reports:
        report, ptx = path.read_text(), path.with_suffix(".ptx").read_text()
        assert "0 bytes stack frame, 0 bytes spill stores" in report, report
        # That is how ptxas says that it serialized `wgmma`, or ignored `setmaxnreg`.
        assert not re.search("warning|C75|Performance Loss", report), report
        assert set(re.findall(r"wgmma\.mma_async\S+k16\.(\S+)", ptx)) == {"f32.bf16.bf16"}
        # With fewer at launch, the consumers would wait for their 240 for ever.
        assert "setmaxnreg" not in ptx or "Used 168 registers" in report


if __name__ == "__main__":
    print(json.dumps(describe(Program(compile_case(*CASES[sys.argv[1]])))))
