"""Rows as a grouped GEMM takes them: each group's slab is padded to whole tiles.

The padding is zeros. The slots after the last slab are never read, and hold anything, NaN included.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

SLAB = 128
NOWHERE = 2**31 - 1
"""An index that `take` answers with zeros."""


def rounded_up(size: Any, unit: int = SLAB) -> Any:
    return (size + unit - 1) // unit * unit


def count_slots(rows: int, groups: int, multiple: int = SLAB) -> int:
    """Enough for that many rows, however they fall among the groups."""
    return rounded_up(rows + groups * (multiple - 1), multiple)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slabs:
    """Where the groups lie in a buffer.

    Attributes:
      counts: Each group's rows, without padding.
      slots: The rows of the buffer.
      even_rows: What the counts add up to at an even load. Work is declared by it.
      multiple: Of each slab's size. It is 128 or a multiple of that.
    """

    counts: Int[Array, " groups"]
    slots: int = dataclasses.field(metadata={"static": True})
    even_rows: int = dataclasses.field(metadata={"static": True})
    multiple: int = dataclasses.field(default=SLAB, metadata={"static": True})

    @classmethod
    def holding(cls, counts: Array, rows: int, even_rows: int, multiple: int = SLAB) -> "Slabs":
        """In a buffer for up to `rows`."""
        return cls(counts, count_slots(rows, len(counts), multiple), even_rows, multiple)

    @property
    def sizes(self) -> Int[Array, " groups"]:
        return rounded_up(self.counts, self.multiple)

    @property
    def ends(self) -> Int[Array, " groups"]:
        return jnp.cumsum(self.sizes, dtype=jnp.int32)

    @property
    def even_slots(self) -> int:
        """The rows that a GEMM multiplies at an even load."""
        groups = len(self.counts)
        return min(groups * rounded_up(-(-self.even_rows // groups), self.multiple), self.slots)

    def masked(self, x: Array) -> Array:
        """`x`, and its gradient, with zeros in every slot that has no row."""
        return _masked(x, self.row_of_slot() != NOWHERE)

    def row_of_slot(self) -> Int[Array, " slots"]:
        """Each slot's place among the rows without padding."""
        top = jnp.arange(0, self.slots, SLAB, dtype=jnp.int32)[:, None]
        starts, last = self.ends - self.sizes, jnp.cumsum(self.counts, dtype=jnp.int32)
        inside = (starts[None] <= top) & (top < self.ends[None])

        def of_its_group(values: Array) -> Array:
            return jnp.where(inside, values[None], 0).sum(1, jnp.int32, keepdims=True)

        slot = top + jnp.arange(SLAB, dtype=jnp.int32)[None]
        row = slot + of_its_group(last - self.counts - starts)
        return jnp.where(row < of_its_group(last), row, NOWHERE).ravel()

    def slot_of(self, rows: Int[Array, "*n"]) -> Int[Array, "*n"]:
        last, flat = jnp.cumsum(self.counts, dtype=jnp.int32), rows.ravel().astype(jnp.int32)
        gaps = jnp.where(flat[:, None] >= last[None], (self.sizes - self.counts)[None], 0)
        slots = jnp.where(flat < last[-1], flat + gaps.sum(1, jnp.int32), NOWHERE)
        return slots.reshape(rows.shape)


def take(rows: Array, indices: Array) -> Array:
    return rows.at[indices].get(mode="fill", fill_value=0)


@jax.custom_vjp
def permute(rows: Array, source: Int[Array, " m"], back: Int[Array, " n"]) -> Array:
    """`take(rows, source)`. With `back`, the inverse, its gradient needs no scatter."""
    return take(rows, source)


permute.defvjp(
    lambda rows, source, back: (permute(rows, source, back), (back, source)),
    lambda indices, gradient: (permute(gradient, *indices), None, None),
)


@jax.custom_vjp
def _masked(x: Array, used: Bool[Array, " slots"]) -> Array:
    # Autodiff would keep the mask at the full shape.
    return lax.select(lax.broadcast_in_dim(used, x.shape, (0,)), x, jnp.zeros_like(x))


_masked.defvjp(
    lambda x, used: (_masked(x, used), used),
    lambda used, gradient: (_masked(gradient, used), None),
)
