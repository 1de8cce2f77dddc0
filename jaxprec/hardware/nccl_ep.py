"""What NCCL EP needs of a machine: a recent NCCL, and nvcc, for it compiles kernels as it runs."""

import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from jaxprec.hardware import te
from jaxprec.hardware.gpus import gpu_generation, is_compile_only

# Transformer Engine's wheel was built with this, and its NCCL EP refuses an older one.
OLDEST_NCCL = (2, 32, 3)

_NVCC = "NCCL_EP_JIT_NVCC"
_CUDA_HEADERS = "NCCL_EP_JIT_CUDA_INCLUDE_DIR"
_NCCL_HEADERS = "NCCL_EP_JIT_BUILD_INCLUDE_DIR"
_PROBE = """
#include <cooperative_groups.h>
#include <cuda/ptx>
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <nccl_device.h>
static_assert(__CUDACC_VER_MAJOR__ >= 13, "NCCL EP was built for CUDA 13");
"""
_REINSTALL = "Install jaxprec's `te` extra again, with scripts/install_te.sh"


def obstacle(device: Any) -> str | None:
    """Why the exchange cannot run on `device`, with the fix, or None if it can."""
    if gpu_generation(device) < 9:
        return f"it needs an NVIDIA GPU, Hopper or later, not {device.device_kind}"
    if (reason := te.missing()) or is_compile_only(device):
        return reason
    if (version := nccl_version()) is None or version < OLDEST_NCCL:
        found = f"this process has loaded {_dotted(version)}" if version else "none can be loaded"
        return f"it needs NCCL {_dotted(OLDEST_NCCL)} or later, and {found}. {_REINSTALL}"
    paths = toolchain()
    if not shutil.which(nvcc := paths.get(_NVCC, "nvcc")):
        return (
            f"it compiles its kernels with nvcc, and there is no program {nvcc}. {_REINSTALL}, or "
            f"set {_NVCC} to the nvcc of CUDA 13"
        )
    folders = tuple(paths[name] for name in (_CUDA_HEADERS, _NCCL_HEADERS) if name in paths)
    if error := _compile_error(nvcc, folders):
        return (
            f"it compiles its kernels with {nvcc}, which fails here ({error}). That needs g++ and "
            f"the headers of CUDA 13 and NCCL. {_REINSTALL}, or set {_NVCC}, {_CUDA_HEADERS} and "
            f"{_NCCL_HEADERS}"
        )
    return None


def needs_processes() -> str | None:
    """Why one process cannot run the exchange on several GPUs, or None if it can."""
    if te.load("cpp_extensions.ep").use_nccl_comm_from_xla():
        return None
    return "this Transformer Engine needs a process for each GPU; such a run checks it at its start"


def toolchain() -> dict[str, str]:
    """The variables that tell NCCL EP of its compiler, for it does not look among the wheels.

    They are the user's own, or else the wheels' paths, or else a toolkit's.
    """
    given = os.environ.get
    toolkit = given("CUDA_HOME") or given("CUDA_PATH")
    nvcc = (
        given(_NVCC)
        or given("NVCC")
        or _in_wheels("cu13/bin/nvcc")
        or shutil.which("nvcc", path=toolkit and f"{toolkit}/bin")
    )
    # Headers must be those of the compiler's own release.
    program = nvcc and shutil.which(nvcc)
    beside = program and str(Path(program).resolve().parent.parent / "include")
    nccl_home = given("NCCL_HOME") and f"{given('NCCL_HOME')}/include"
    paths = {
        _NVCC: nvcc,
        _CUDA_HEADERS: given(_CUDA_HEADERS) or (beside and os.path.isdir(beside) and beside),
        _NCCL_HEADERS: given(_NCCL_HEADERS) or nccl_home or _in_wheels("nccl/include"),
    }
    return {name: path for name, path in paths.items() if path}


def nccl_version() -> tuple[int, int, int] | None:
    """Of the library that JAX has loaded, which need not be the installed wheel's."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
    except OSError:
        return None
    return code.value // 10000, code.value // 100 % 100, code.value % 100


@functools.cache
def _compile_error(nvcc: str, header_folders: tuple[str, ...]) -> str | None:
    """A compiler that is present may still lack its host compiler, or a header."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text(_PROBE)
        command = [nvcc, "--cubin", "--std=c++17", "--extended-lambda", "--expt-relaxed-constexpr"]
        command += ["-arch=sm_90", *(f"-I{path}" for path in header_folders)]
        command += [f"{folder}/probe.cu", "-o", f"{folder}/probe.cubin"]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
    if result.returncode == 0:
        return None
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).strip()


def _in_wheels(path: str) -> str | None:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or ()
    return next((str(found) for root in roots if (found := Path(root, path)).exists()), None)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
