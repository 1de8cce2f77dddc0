"""Loading Transformer Engine."""

import importlib
import importlib.util
from typing import Any

import jax

CUDNN_NORMS = {"NVTE_NORM_FWD_USE_CUDNN": "1", "NVTE_NORM_BWD_USE_CUDNN": "1"}
"""No argument chooses its norm kernel. It reads each of these once, at that pass's first call."""


def load(module: str = "") -> Any:
    """Import `transformer_engine.jax`, or one of its modules."""
    jax.devices()  # This loads NCCL, which Transformer Engine does not find by itself.
    importlib.import_module("transformer_engine.jax.dense")
    return importlib.import_module(f"transformer_engine.jax.{module}".rstrip("."))


def missing() -> str | None:
    """Why Transformer Engine cannot be imported, or None if it can."""
    if importlib.util.find_spec("transformer_engine") is None:
        return "Transformer Engine is not installed (it is jaxprec's `te` extra)"
    try:
        load()
    except (ImportError, OSError, RuntimeError) as error:
        return f"Transformer Engine does not load ({error})"
    return None
