"""Where the documents of a packed row begin. A document is a run of equal segment ids."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxprec.parallel.context import WHOLE_SEQUENCES, ContextGroup
from jaxprec.parallel.tensor import ONE_DEVICE, TensorGroup


def document_opens(segment_ids: Int[Array, "B T"]) -> Bool[Array, "B T"]:
    """Which tokens are the first of a document, or of a run of padding."""
    index = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    return (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (index == 0)


def document_starts(segment_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """For each token, the index of its document's first token."""
    index = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    return lax.cummax(jnp.where(document_opens(segment_ids), index, 0), axis=1)


def document_positions(
    segment_ids: Int[Array, "B T"], group: TensorGroup = ONE_DEVICE
) -> Int[Array, "B T"]:
    """Positions that restart at 0 in each document, for the sequence shards of `group`."""
    ids = group.gather_sequence(segment_ids)
    return group.shard_sequence(
        lax.broadcasted_iota(jnp.int32, ids.shape, 1) - document_starts(ids)
    )


def document_counts(
    flags: Bool[Array, "B T"], segment_ids: Int[Array, "B T"], *, so_far: bool = False
) -> Int[Array, "B T"]:
    """For each token, how many of its document's tokens are flagged: in all, or up to itself."""
    ones = flags.astype(jnp.int32)
    total = jnp.cumsum(ones, axis=1)
    opens, closes = (segment_ids != jnp.roll(segment_ids, by, axis=1) for by in (1, -1))
    before = lax.cummax(jnp.where(opens, total - ones, 0), axis=1)
    if not so_far:
        total = lax.cummin(jnp.where(closes, total, total[:, -1:]), axis=1, reverse=True)
    return total - before


class Spans(NamedTuple):
    """Runs of tokens that cover each row, as cuDNN takes them. Unused entries are -1.

    Attributes:
      key_lengths: How many of a span's tokens, from its start, are attended to.
    """

    offsets: Int[Array, "B most+1"]
    lengths: Int[Array, "B most"]
    key_lengths: Int[Array, "B most"]


def spans(opens: Bool[Array, "B T"], most: int, keys: Bool[Array, "B T"] | None = None) -> Spans:
    """One from each of a row's first `most` tokens that `opens`, as its token 0 must."""
    number = jnp.minimum(jnp.cumsum(opens, axis=1, dtype=jnp.int32), most)[:, None, :]
    index = jnp.arange(most + 1, dtype=jnp.int32)[None, :]
    is_used = index < number[:, :, -1]

    def count(flags: Array) -> Array:
        return jnp.where(is_used, flags.sum(-1, dtype=jnp.int32), -1)

    before, inside = number <= index[..., None], number == index[..., None] + 1
    attended = inside if keys is None else inside & keys[:, None, :]
    return Spans(count(before), count(inside)[:, :-1], count(attended)[:, :-1])


def look_ahead(
    values: Array,
    segment_ids: Int[Array, "B T"],
    distance: int,
    group: TensorGroup = ONE_DEVICE,
    context: ContextGroup = WHOLE_SEQUENCES,
) -> tuple[Array, Int[Array, "B T"]]:
    """Each token's value `distance` tokens on, and segment ids that are 0 where there is none.

    It takes and gives the sequence shards of `group` within `context`.
    """
    values, segment_ids = group.gather_sequence(values), group.gather_sequence(segment_ids)

    def shift(x: Array) -> Array:
        padding = [(0, 0), (0, distance)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, padding)[:, distance:]

    whole = context.gather_sequence(segment_ids)
    within = jnp.where(shift(document_positions(whole)) >= distance, whole, 0)
    if context.axes:
        ahead = jnp.concatenate([values, context.following(values, distance)], 1)[:, distance:]
    else:
        ahead = shift(values)
    return group.shard_sequence(ahead), group.shard_sequence(context.shard_sequence(within))
