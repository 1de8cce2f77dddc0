"""Where the documents of a packed row begin. A document is a run of equal segment ids."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int


def document_starts(segment_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """For each token, the index of its document's first token."""
    index = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    opens = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return lax.cummax(jnp.where(opens, index, 0), axis=1)


def document_positions(segment_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """Positions that restart at 0 in each document."""
    return lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1) - document_starts(segment_ids)
