"""The environment variables that a run sets for XLA, CUDA, NCCL and Transformer Engine."""

import os
from collections.abc import Mapping
from typing import Any

from jaxprec.errors import InputError
from jaxprec.stderr import say

_PREFIXES = ("NCCL_", "NVTE_", "XLA_", "CUDA_")
# The CUDA plugin fails to load if it finds a variable under both of its names.
_RENAMED = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "XLA_CLIENT_MEM_FRACTION"}


def set_environment(variables: Mapping[str, Any]) -> None:
    """Call it before JAX starts. A variable that is already set, under any name, is left alone."""
    for name in variables:
        if not name.startswith(_PREFIXES):
            raise InputError(
                f"runtime.environment takes names that begin with {', '.join(_PREFIXES)}, not "
                f"{name}. Set that one in the shell."
            )
    wanted = dict(variables)
    for old, new in _RENAMED.items():
        if old in wanted:
            wanted.setdefault(new, wanted.pop(old))
        if os.environ.get(old) and os.environ.get(new):
            say(f"{old} is the old name of {new}, which is set too and is the one used")
            del os.environ[old]
        if os.environ.get(old):
            wanted.pop(new, None)
    for name, value in wanted.items():
        os.environ.setdefault(name, str(value))
