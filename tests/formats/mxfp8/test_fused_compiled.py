"""The fused quantizer, assembled for each Blackwell.

A process assembles Mosaic kernels for one architecture only, so this file runs itself in another.
"""

import os
import re
import subprocess
import sys

import jax
import pytest

from jaxprec.formats.mxfp8 import fused
from jaxprec.hardware.mosaic_target import any_architecture
from jaxprec.hardware.startup import has_cuda_plugin
from jaxprec.matmul.activations import SWIGLU
from jaxprec.plan.targets import TARGETS

pytestmark = [
    pytest.mark.te,
    pytest.mark.skipif(bool(fused.obstacle()), reason=str(fused.obstacle())),
]


def backward(gate, up, dy, weight):
    return [*SWIGLU.backward(gate, up, dy * weight), dy * SWIGLU.forward(gate, up)]


def compile_for(target):
    """The largest use: the backward pass of DeepSeek-V3's experts."""

    def run(h, dy, weights, ends):
        options = {"width": 2048, "ends": ends, "counts": ends, "summed": True}
        return fused.quantize_map(backward, [h, dy], [weights], **options)

    device = TARGETS[target].devices(1)[0]
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "data"), jax.P())
    arrays = ((49152, 4096), "bfloat16"), ((49152, 2048), "bfloat16"), ((49152,), "f"), ((4,), "i")
    shapes = [jax.ShapeDtypeStruct(*array, sharding=sharding) for array in arrays]
    with any_architecture(device):
        return jax.jit(run).trace(*shapes).lower(lowering_platforms=("cuda",)).compile()


@pytest.mark.parametrize(
    ("target", "architecture", "other"),
    [
        ("gb300", "sm_103a", "gb200"),
        pytest.param("gb200", "sm_100a", "h100", marks=pytest.mark.exhaustive),
    ],
)
def test_it_is_assembled_without_spills_and_another_gpu_can_follow(
    target, architecture, other, request, tmp_path
):
    if not has_cuda_plugin():
        give_up = pytest.fail if "te" in request.config.getoption("--require") else pytest.skip
        give_up("JAX's CUDA plugin is not installed; it comes with the `te` extra")
    dump = {
        "MOSAIC_GPU_DUMP_PTX": "1",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
        "MOSAIC_GPU_DUMP_TO": tmp_path,
    }
    dump["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    command = [sys.executable, __file__, target, other]
    child = subprocess.run(command, env=os.environ | dump, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert child.stdout.split() == ["1", "1"]
    ((ptx,), (log,)) = ([p.read_text() for p in tmp_path.glob(f"*.{x}")] for x in ("ptx", "ptxas"))
    assert f".target {architecture}" in ptx
    assert "cvt.rn.satfinite.e4m3x2.f32" in ptx
    # Flushing subnormals would change the bytes of tiny blocks.
    assert not re.search(r"(mul|cvt)\S*\.ftz", ptx)
    assert " 0 bytes spill stores" in log


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(compile_for(name).as_text().count('custom_call_target="mosaic_gpu_v2"'))
