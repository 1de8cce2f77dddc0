"""Choosing the MXFP8 back end."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxprec.errors import InputError, check_choice
from jaxprec.mxfp8.base import Mxfp8Backend
from jaxprec.mxfp8.portable import Portable
from jaxprec.mxfp8.te import TransformerEngine

ENVIRONMENT_VARIABLE = "JAXPREC_MXFP8_BACKEND"
BACKENDS = {backend.name: backend for backend in (TransformerEngine(), Portable())}
"""In order of preference."""

# Unlike a global, this is part of jit's cache key, so a change of back end traces again.
_forced = jax.make_user_context(None)


@contextlib.contextmanager
def use_backend(name: str, *, device: Any = None) -> Iterator[None]:
    """Force the back end of the MXFP8 matmuls traced inside, or fail if it cannot run.

    Args:
      name: "te", "portable", or "auto" for the best that can run.
      device: The device to choose for; JAX's first by default. It may be a compile-only one.
    """
    with _forced(_select(name, device or jax.devices()[0])):
        yield


def current_backend() -> Mxfp8Backend:
    name, remark = _forced.value or _select("auto", jax.devices()[0])
    _announce(name, remark)
    return BACKENDS[name]


def _select(name: str, device: Any) -> tuple[str, str]:
    """A back end's name, and why it was chosen."""
    if name == "auto":
        name = os.environ.get(ENVIRONMENT_VARIABLE) or name
    check_choice("MXFP8 back end", name, ("auto", *BACKENDS))
    if name != "auto":
        if obstacle := BACKENDS[name].obstacle(device):
            raise InputError(
                f"The MXFP8 back end {name!r} cannot run: {obstacle}. "
                'Choose "portable", which runs anywhere, or "auto".'
            )
        return name, "forced"
    obstacles = {name: backend.obstacle(device) for name, backend in BACKENDS.items()}
    best = next(name for name, obstacle in obstacles.items() if not obstacle)
    passed_over = [f"not {name}: {obstacle}" for name, obstacle in obstacles.items() if obstacle]
    return best, "; ".join(passed_over) or "automatic"


@functools.cache
def _announce(name: str, remark: str) -> None:
    print(f"jaxprec: MXFP8 back end is {name} ({remark})", file=sys.stderr)
