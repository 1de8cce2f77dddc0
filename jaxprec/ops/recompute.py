"""Cheap FP32 arithmetic that the backward pass does again."""

from collections.abc import Callable
from typing import TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable)


def recomputed(fn: Function) -> Function:
    """Keep only `fn`'s narrow inputs. A scan would keep each of its FP32 intermediates too."""
    # Outside a scan XLA chooses well, and a barrier would only stop it from fusing.
    return cast(Function, jax.checkpoint(fn, prevent_cse=False))
