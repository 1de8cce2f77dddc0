"""Whether a step's results may be stored."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxprec.sharding.layout import Layout


def stays_finite(new: Any, old: Any, layout: Layout) -> Array:
    """No NaN, and no infinity but one that was there already, as in a mask or a running minimum.

    Each device looks at its own shards, so it takes one collective, however many arrays there are.
    """

    def on_device(new: Any, old: Any) -> Array:
        # One reduction for a parameter and its moments, not one each.
        groups: dict[Any, Array] = {}
        for key, x, before in zip(keys, jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
            if jnp.issubdtype(x.dtype, jnp.inexact):
                groups[key] = groups.get(key, True) & (jnp.isfinite(x) | (x == before))
        fine = [group.all() for group in groups.values()]
        return lax.psum((~jnp.array(fine)).sum(), layout.axes) == 0

    if not jax.tree.leaves(old):
        return jnp.array(True)
    keys = jax.tree.leaves(layout.map_with_parameter(lambda at, x: f"{at} {x.shape}", old))
    specs = layout.specs(old)
    return jax.shard_map(
        on_device, mesh=layout.mesh, in_specs=(specs, specs), out_specs=P(), check_vma=False
    )(new, old)
