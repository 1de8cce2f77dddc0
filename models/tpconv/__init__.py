"""cuGraph's tensor-product convolution, and a potential built on it. Needs the `graph` extra."""

from typing import Any

from jaxprec.errors import require_extra as _require_extra

_require_extra("graph", "e3nn_jax", "ase")

from jaxprec.models.tpconv.conv import FullyConnectedTensorProductConv  # noqa: E402
from jaxprec.models.tpconv.potential import Potential, PotentialConfig  # noqa: E402

__all__ = ["Calculator", "FullyConnectedTensorProductConv", "Potential", "PotentialConfig"]


def __getattr__(name: str) -> Any:
    if name != "Calculator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # It reads run folders, which needs orbax, so it is imported on first use.
    from jaxprec.inference.calculator import Calculator

    return Calculator
