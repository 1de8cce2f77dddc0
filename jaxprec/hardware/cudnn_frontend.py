"""Loading the Mamba-2 kernels of cuDNN's front end, which the CuTe DSL compiles for each shape."""

import importlib
import importlib.util
from typing import Any

import jax

_PACKAGES = {"cudnn": "nvidia-cudnn-frontend", "cutlass": "nvidia-cutlass-dsl"}


def load() -> Any:
    jax.devices()  # This loads the CUDA libraries that came as wheels.
    return importlib.import_module("cudnn.linear_attention.jax_api")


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
