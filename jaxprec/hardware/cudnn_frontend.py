"""Loading the Mamba-2 kernels of cuDNN's front end, which the CuTe DSL compiles for each shape."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from jaxprec.hardware.gpus import gpu_generation

_KERNELS = "cudnn.linear_attention.jax_api"
_PACKAGES = {"cudnn": "nvidia-cudnn-frontend", "cutlass": "nvidia-cutlass-dsl"}


def load() -> Any:
    jax.devices()  # This loads the CUDA libraries that came as wheels.
    return importlib.import_module(_KERNELS)


def missing() -> str | None:
    """Why the kernels cannot be imported, or None if they can."""
    for module, package in _PACKAGES.items():
        if importlib.util.find_spec(module) is None:
            return f"{package} is not installed (it is in jaxprec's `te` extra)"
    try:
        kernels = load()
    except (ImportError, OSError, RuntimeError) as error:
        return f"cuDNN's front end does not load ({error})"
    return None if hasattr(kernels, "mamba2_fwd") else "this nvidia-cudnn-frontend has no Mamba-2"


@contextlib.contextmanager
def mocked_driver(device: Any, *, compile_kernels: bool = False) -> Iterator[None]:
    """Trace and compile for a compile-only Blackwell. It does nothing for any other device.

    The calls get their real operands, results and workspaces. Their machine code takes over a
    minute to compile, so it is left empty without `compile_kernels`.
    """
    if gpu_generation(device) != 10:
        yield
        return
    with contextlib.ExitStack() as stack:

        @functools.cache
        def load_with_mocks(load: Any = load) -> Any:
            kernels = load()
            for name, answer in _answers(device, compile_kernels).items():
                stack.enter_context(mock.patch(name, lambda *_, _a=answer, **__: _a))
            return kernels

        # The import takes seconds, so a program with no scan does without it.
        stack.enter_context(mock.patch(f"{__name__}.load", load_with_mocks))
        if _KERNELS in sys.modules:
            load_with_mocks()
        yield


def _answers(device: Any, compile_kernels: bool) -> dict[str, Any]:
    minor = int(device.compute_capability.partition(".")[2].rstrip("af"))
    facts = types.SimpleNamespace(
        compute_capability=(10, minor),
        sm_count=152,
        shared_memory_per_block_optin=232448,
        oversized_shared_memory_per_block=0,
    )
    answers = {
        f"{_KERNELS}.target_device": (0, f"sm_10{minor}a"),
        "cudnn.frost.buffers.current_sm": 100 + minor,
        "cudnn.frost.device.device_info": facts,
    }
    empty = types.SimpleNamespace(module=b"-", fingerprint=bytes(32), workspace_requirements=())
    if not compile_kernels:
        answers["cutlass.jax.primitive.get_or_compile_kernel"] = empty
    return answers
