"""Context parallelism: a device keeps one contiguous shard of every sequence, through all layers.

Only what looks across tokens communicates. Every collective here is among the group alone: a
collective-permute would wait for all devices of the mesh, which under a pipeline run other layers.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxprec.errors import InputError
from jaxprec.parallel.collectives import Axes, all_to_all
from jaxprec.parallel.mesh import nearest_divisor
from jaxprec.parallel.tensor import TensorGroup


@dataclasses.dataclass(frozen=True)
class ContextGroup(TensorGroup):
    """The devices of `mesh.context`, which hold one sequence between them, in order.

    A layer that needs them has the class attribute `cp_group = ContextGroup()`, which is one
    device. A step's copy of the layer gets the mesh's group instead. Tensor parallelism lies
    within it: what `tp_group.gather_sequence` gives is this group's shard.
    """

    def first_index(self, length: int) -> Array:
        """Where in the sequence this device's shard of `length` tokens begins."""
        return lax.axis_index(self.axes) * length if self.axes else jnp.int32(0)

    def including(self, inner: TensorGroup) -> TensorGroup:
        """All the devices of a sequence between blocks, given the tensor group."""
        return TensorGroup(self.axes + inner.axes)

    def to_heads(self, x: Array) -> Array:
        """From a sequence shard to whole sequences, and a shard of the third dimension."""
        if x.shape[2] % self.size:
            raise InputError(
                f"mesh.{self.axes[0]} is {self.size}, which does not divide the {x.shape[2]} "
                "heads or features that a layer gives to `cp_group.to_heads`. The nearest that "
                f"works is {nearest_divisor(x.shape[2], self.size)}."
            )
        return _exchange(x, self.axes, 2, 1) if self.axes else x

    def to_tokens(self, x: Array) -> Array:
        """The inverse of `to_heads`."""
        return _exchange(x, self.axes, 1, 2) if self.axes else x

    def preceding(self, x: Array, count: int) -> Array:
        """The `count` tokens before this device's shard. Before the sequence they are zeros."""
        edges = self.gather_sequence(x[:, max(x.shape[1] - count, 0) :])
        start = self.first_index(min(count, x.shape[1]))
        return lax.dynamic_slice_in_dim(_padded(edges, count, 0), start, count, 1)

    def following(self, x: Array, count: int) -> Array:
        """The `count` tokens after this device's shard. After the sequence they are zeros."""
        edges, each = self.gather_sequence(x[:, :count]), min(count, x.shape[1])
        start = self.first_index(each) + each
        return lax.dynamic_slice_in_dim(_padded(edges, 0, count), start, count, 1)

    def carried(
        self, written: Float[Array, "*batch state"], kept: Float[Array, "*batch"]
    ) -> Float[Array, "*batch state"]:
        """The state with which a linear recurrence enters this device's shard. It starts at zero.

        Args:
          written: The state after this shard, had it entered as zero.
          kept: The factor by which this shard multiplies the state that enters.
        """
        if not self.axes:
            return jnp.zeros_like(written)
        # Each device takes a slice of the state through all shards, so none holds every state.
        width = written.shape[-1]
        padded = jnp.pad(written, [(0, 0)] * kept.ndim + [(0, -width % self.size)])
        shards = (
            _exchange(padded[None], self.axes, -1, 0),
            self.gather_sequence(kept[None, None])[0],
        )

        def step(state: Array, shard: tuple[Array, Array]) -> tuple[Array, Array]:
            return state * shard[1][..., None] + shard[0], state

        _, entering = lax.scan(step, jnp.zeros_like(shards[0][0]), shards, unroll=True)
        return _exchange(entering, self.axes, 0, -1)[0, ..., :width]


WHOLE_SEQUENCES = ContextGroup()


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _exchange(x: Array, axes: Axes, split: int, join: int) -> Array:
    """A gradient would stop at `all_to_all`'s cast to integers."""
    return all_to_all(x, axes, split, join)


_exchange.defvjp(
    lambda x, *how: (_exchange(x, *how), None),
    lambda axes, split, join, _, gradient: (_exchange(gradient, axes, join, split),),
)


def _padded(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2))
