"""Flat features to and from their blocks, in either memory layout."""

from collections.abc import Sequence
from typing import Any

import e3nn_jax as e3nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxprec.errors import InputError

Block = Float[Array, "rows components channels"]


def parse_irreps(name: str, value: Any) -> e3nn.Irreps:
    try:
        # Through a string, so that PyTorch e3nn's objects work too.
        irreps = e3nn.Irreps(value if isinstance(value, list) else str(value))
    except (ValueError, TypeError, AssertionError):
        irreps = None
    if irreps is None or not irreps.dim:
        raise InputError(f"{name} must be irreps such as '8x0e + 4x1o', not {value!r}.")
    return irreps.remove_zero_multiplicities()


def to_blocks(x: Float[Array, "rows dim"], irreps: e3nn.Irreps, e3nn_layout: bool) -> list[Block]:
    """e3nn keeps a channel's components together, and cuGraph a component's channels."""
    parts = jnp.split(x, np.cumsum([block.dim for block in irreps])[:-1].tolist(), axis=1)
    return [
        part.reshape(len(x), mul, ir.dim).swapaxes(1, 2)
        if e3nn_layout
        else part.reshape(len(x), ir.dim, mul)
        for part, (mul, ir) in zip(parts, irreps, strict=True)
    ]


def from_blocks(blocks: Sequence[Block], e3nn_layout: bool) -> Float[Array, "rows dim"]:
    ordered = [block.swapaxes(1, 2) if e3nn_layout else block for block in blocks]
    return jnp.concatenate([x.reshape(len(x), x.shape[1] * x.shape[2]) for x in ordered], axis=1)
