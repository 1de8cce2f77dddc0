"""Stochastic rounding to BF16, with noise that is a hash of where and when.

`jax.random.bits` would cost eight times an Adam update. Rounding needs less than it gives: each
element's noise must be uniform and new at every step, and two elements' must not move together.
A multiply-add-shift hash of the element's coordinates, with coefficients drawn anew from each key,
does that. It is the same however the array is sharded, and has no flat index to wrap at 2^32.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def noise_key(*counters: ArrayLike) -> Array:
    """A key that changes with every one of `counters`, such as a seed and a step."""
    key = jnp.uint32(0)
    for counter in counters:
        key = _mix(key + jnp.asarray(counter).astype(jnp.uint32) + np.uint32(0x9E3779B9))
    return key


def leaf_key(key: Array, path: Any, purpose: str) -> Array:
    """The key of one leaf of a pytree. It goes by path, so other leaves can come and go."""
    return key + np.uint32(zlib.crc32(f"{purpose}{jax.tree_util.keystr(path)}".encode()))


def noise(key: Array, shape: tuple[int, ...]) -> Array:
    """16 uniform bits for each element of `shape`."""
    coefficients = _mix(key + jnp.arange(len(shape) + 1, dtype=jnp.uint32))
    total = jnp.broadcast_to(coefficients[-1], shape)
    for dim in range(len(shape)):
        total += lax.broadcasted_iota(jnp.uint32, shape, dim) * (coefficients[dim] | 1)
    return total >> 16


def round_stochastically(x: Array, key: Array) -> Array:
    """FP32 `x` to one of its two BF16 neighbours, the nearer one more often, without bias."""
    high = (lax.bitcast_convert_type(x, jnp.uint32) + noise(key, x.shape)) >> 16
    rounded = lax.bitcast_convert_type(high.astype(jnp.uint16), jnp.bfloat16)
    # The carry could turn a NaN into a zero. Selecting on floats, not on the bits, also stops the
    # CPU compiler of jax 0.10 from repeating all this in each consumer.
    return jnp.where(jnp.isnan(x), jnp.nan, rounded)


def _mix(x: Array) -> Array:
    """A bijection of uint32 in which every input bit reaches every output bit."""
    # The shifts and multipliers are those of MurmurHash3's finalizer.
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
