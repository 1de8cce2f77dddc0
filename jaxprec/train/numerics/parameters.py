"""The size of each parameter, and of a step's change to it."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxprec.formats.elements import as_float
from jaxprec.nn.stacked_paths import Path
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree
from jaxprec.train.numerics.taps import magnitude_bits

_SAMPLE = 2**16
"""The elements of a shard that are kept across a step. A whole copy would not fit beside it."""


def leaf_paths(params: Tree) -> list[Path]:
    keys = (path for path, _ in jax.tree.leaves_with_path(params))
    return [tuple(getattr(key, "key", key) for key in path) for path in keys]


def largest_magnitudes(params: Tree, layout: Layout) -> Array:
    """One for each leaf, even if it is NaN or subnormal."""

    def on_device(params: Tree) -> Array:
        wide = (x if x.dtype == jnp.float32 else jnp.abs(x) for x in jax.tree.leaves(params))
        own = [magnitude_bits(x.astype(jnp.float32)).max(initial=0) for x in wide]
        return as_float(lax.pmax(jnp.stack(own), layout.axes))

    options: Any = {"mesh": layout.mesh, "in_specs": (layout.specs(params),), "check_vma": False}
    return jax.shard_map(on_device, out_specs=P(), **options)(params)


def sample(params: Tree, layout: Layout) -> list[Array]:
    options: Any = {"mesh": layout.mesh, "in_specs": (layout.specs(params),), "check_vma": False}
    return jax.shard_map(_sample, out_specs=P(layout.axes or None), **options)(params)


def squared_changes(before: list[Array], params: Tree, layout: Layout) -> Array:
    """For each leaf, the sum of the squares of its change since `sample` gave `before`."""

    def on_device(before: list[Array], params: Tree) -> Array:
        changes = (jnp.abs(new - old) for new, old in zip(_sample(params), before, strict=True))
        means = [jnp.square(x.astype(jnp.float32)).sum() / max(x.size, 1) for x in changes]
        return lax.pmean(jnp.stack(means), layout.axes)

    specs = P(layout.axes or None), layout.specs(params)
    means = jax.shard_map(
        on_device, mesh=layout.mesh, in_specs=specs, out_specs=P(), check_vma=False
    )(before, params)
    return means * jnp.array([float(x.size) for x in jax.tree.leaves(params)], jnp.float32)


def _sample(params: Tree) -> list[Array]:
    def stride(size: int) -> int:
        # One that shared a factor with the width would miss whole columns.
        least = max(-(-size // _SAMPLE), 1)
        return next(n for n in itertools.count(least) if math.gcd(n, size) == 1)

    return [lax.slice(x.ravel(), [0], [x.size], [stride(x.size)]) for x in jax.tree.leaves(params)]
