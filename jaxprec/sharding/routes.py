"""How a layer's parameters reach its stage of a pipeline, and how their gradients come back.

Between steps each stage stores a shard of every layer. So the stages' state is even, whatever the
split, and neither an optimizer nor a checkpoint need know of it.
"""

import dataclasses

from jax import Array, lax

from jaxprec.parallel.collectives import Axes, all_gather, all_to_all


@dataclasses.dataclass(frozen=True)
class Route:
    """For a stack of one parameter, whose rows are the slots of each device in turn.

    Attributes:
      dim: The dimension that `axes` shard between steps, or None if it is replicated.
    """

    axes: Axes
    dim: int | None

    def to_stage(self, stored: Array) -> Array:
        """This device's rows, whole."""
        if self.dim is not None:
            return all_to_all(stored, self.axes, 0, self.dim)
        slots = len(stored) // lax.axis_size(self.axes)
        return lax.dynamic_slice_in_dim(stored, lax.axis_index(self.axes) * slots, slots)

    def from_stage(self, own: Array) -> Array:
        if self.dim is None:
            return all_gather(own, self.axes, 0)
        return all_to_all(own, self.axes, self.dim, 0)
