"""Broadcasting, spelt out so that it passes under `jax_numpy_rank_promotion="raise"`."""

from jax import Array, lax


def with_rank(x: Array, rank: int) -> Array:
    """`x` with leading dimensions of size 1, up to `rank`."""
    return lax.expand_dims(x, range(rank - x.ndim))
