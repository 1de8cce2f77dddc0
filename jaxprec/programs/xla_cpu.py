"""Ways around what XLA:CPU does slowly or not at all. None of them changes a value."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def is_for_cpu() -> bool:
    """Whether what is being traced is. A plan traces for a GPU on a machine that has none."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def computed_once(x: Array) -> Array:
    """Keep a small table from being fused into, and computed again by, each of its readers."""
    # XLA:CPU drops barriers before it fuses, and repeats even a sine, but never a division.
    ones = jnp.clip(lax.stop_gradient(x), 1, 1)
    return lax.optimization_barrier(lax.div(x, ones))


def apart_from_transposes(product: Array) -> Array:
    """An older XLA folds one into a dot of BF16 to FP32, and then has no kernel for that dot."""
    is_at_risk = product.dtype == jnp.float32 and jax.__version_info__ < (0, 12) and is_for_cpu()
    return lax.optimization_barrier(product) if is_at_risk else product


def widens_bf16_in_loops() -> bool:
    """Whether a loop converts all of a BF16 array each time it writes a part of it.

    It then also keeps the BF16 arrays that it reads in FP32. Integers are left alone.
    """
    return jax.__version_info__ < (0, 12) and is_for_cpu()


def as_bits(x: Array) -> Array:
    """`x` as a loop should hold it. Bits have no derivative."""
    if x.dtype == jnp.bfloat16 and widens_bf16_in_loops():
        return lax.bitcast_convert_type(x, jnp.uint16)
    return x


def from_bits(x: Array) -> Array:
    """The inverse of `as_bits`, for what was not `uint16` before."""
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x
