"""cuGraph's tensor-product convolution, and a potential built on it. Needs the `graph` extra."""

from jaxprec.errors import require_extra as _require_extra

_require_extra("graph", "e3nn_jax", "ase")

from jaxprec.models.tpconv.calculator import Calculator  # noqa: E402
from jaxprec.models.tpconv.conv import FullyConnectedTensorProductConv  # noqa: E402
from jaxprec.models.tpconv.potential import Potential, PotentialConfig  # noqa: E402

__all__ = ["Calculator", "FullyConnectedTensorProductConv", "Potential", "PotentialConfig"]
