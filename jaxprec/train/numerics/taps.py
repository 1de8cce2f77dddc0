"""Getting statistics out of a model as the gradient of a dummy input, the probe.

A gradient leaves any scan, remat or `vmap`, and a remat does not count it twice. But the uses of a
probe are added up, so each statistic is kept in a form that survives addition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprec.formats.elements import as_float, bits_of, widened
from jaxprec.parallel.collectives import vary_together
from jaxprec.programs.marks import settled

RANGES = 8
"""Of 32 binades each. The squares of all that FP32 holds do not fit in it."""
_BINS, _BINS_PER_BINADE, _LOWEST_BINADE = 256, 8, -8
PEAK_SIZE = 2 * _BINS


@settled()
def tap(
    probe: Array,
    y: Any,
    known: Any,
    backward: Callable[[Any, Any], Array] = lambda known, _: known,
) -> Any:
    """`y`, a tree of floats, as it is. `probe` gets the gradient `backward(known, dy)`."""
    leaves, tree = jax.tree.flatten(y)
    probe, *leaves = vary_together(probe, *leaves)
    return _tap(backward, probe, jax.tree.unflatten(tree, leaves), known)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(backward: Callable, probe: Array, y: Any, known: Any) -> Any:
    return y


def _backward(backward: Callable, known: Any, dy: Any) -> tuple[Array, Any, None]:
    return backward(known, lax.stop_gradient(dy)), dy, None


# The forward rule taps again, for a loss that is itself a gradient, as forces are.
_tap.defvjp(lambda backward, *inputs: (_tap(backward, *inputs), inputs[-1]), _backward)


def magnitude_bits(x: Array) -> Array:
    """They order as the magnitudes do, and no device takes a subnormal's for zero."""
    return bits_of(x) << 1 >> 1


@settled()
def powers(x: Array, approximations: Sequence[Array] = ()) -> Array:
    """The sum of the squares of `x`, and then its mean over any approximations' errors.

    Each is spread over `RANGES` entries, all but one of them zero.
    """
    x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
    top = (magnitude_bits(x).max(initial=0) >> 8 * x.dtype.itemsize - 4).astype(jnp.int32)
    factor, exact = as_float(238 - 32 * top << 23), widened(x)
    sums = [jnp.square(exact * factor).sum()]
    if errors := [jnp.square((own - exact) * factor) for own in approximations]:
        sums.append(jnp.sum(sum(errors)) / len(errors))
    is_top = jnp.arange(RANGES, dtype=jnp.int32) == top
    return jnp.concatenate([jnp.where(is_top, total, 0) for total in sums])


def read_power(sums: np.ndarray) -> np.ndarray:
    return (sums * 4.0 ** (32 * np.arange(RANGES) - 111)).sum(-1)


@settled()
def peak(value: Array) -> Array:
    """A maximum, as a count and a sum in a histogram."""
    place = (jnp.log2(jnp.maximum(value, 2.0**_LOWEST_BINADE)) - _LOWEST_BINADE) * _BINS_PER_BINADE
    place = jnp.where(place < _BINS - 1, place, _BINS - 1).astype(jnp.int32)
    is_own = jnp.arange(_BINS, dtype=jnp.int32) == place
    return jnp.concatenate([is_own.astype(jnp.float32), jnp.where(is_own, value, 0)])


def read_peak(sums: Array) -> Array:
    """Exact, unless two uses of a layer were within 9%: then their mean. NaN becomes infinity."""
    counts, totals = jnp.split(sums, 2, axis=-1)
    means = jnp.where(counts > 0, totals / jnp.maximum(counts, 1), -jnp.inf)
    return jnp.where(jnp.isnan(means), jnp.inf, means).max(-1)
