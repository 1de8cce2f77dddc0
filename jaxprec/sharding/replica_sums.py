"""The sum of a parameter's gradient over the devices.

XLA runs a collective only beside the kernels of its own loop, so a scanned layer's must be in it.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul import Weight
from jaxprec.nn.stack import Deferred
from jaxprec.parallel.collectives import Axes, all_reduce, reduce_scatter
from jaxprec.parallel.mesh import AXES, Role
from jaxprec.parallel.tensor import TensorGroup
from jaxprec.sharding.parameters import ParamSharding
from jaxprec.sharding.routes import Route


@dataclasses.dataclass(frozen=True)
class Sum:
    """From one device's gradient of a working value to the batch's, sharded as it is stored."""

    sharding: ParamSharding | None
    replicated_over: Axes
    dtype: DTypeLike
    route: Route | None = None

    def __call__(self, gradient: Array, earlier: Array | None = None, _: Any = 0) -> Array:
        """`earlier` is the sum over the micro-batches before this one."""
        if earlier is not None:
            wide = wide_dtype(gradient.dtype)
            gradient = gradient.astype(wide) + earlier.astype(wide)
        gradient = gradient.astype(self.dtype)
        if at := self.sharding:
            if not at.per_matmul:
                gradient = at.pad(gradient)
            if at.tensor_axes:
                group = TensorGroup(at.tensor_axes)
                gradient = group.undo_reshard(gradient, at.tensor_widths, -3 - at.dim)
            # Inside a replica first, so that only a shard crosses to the others.
            for _, axes in itertools.groupby(at.per_step, lambda axis: AXES[axis] & Role.WEIGHTS):
                gradient = reduce_scatter(gradient, tuple(axes), at.dim).astype(self.dtype)
        if not self.route:
            return all_reduce(gradient, self.replicated_over)
        replicas = tuple(axis for axis in self.replicated_over if axis not in self.route.axes)
        return self.route.from_stage(all_reduce(gradient, replicas))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatheredInScan(Deferred):
    """A stored shard that the forward scan gathers, and whose gradient the backward scan sums."""

    stored: Any
    finish: Sum = dataclasses.field(metadata={"static": True})

    def resolve(self) -> Weight:
        shard, weight = (
            self.stored.value,
            lax.stop_gradient(self.stored).to_working(self.finish.dtype),
        )
        value = _summing(self.finish, shard.dtype, weight.value, shard)
        return dataclasses.replace(weight, value=value)

    def __getitem__(self, index: Any) -> Array:
        """For a `layer.kernel[...]` outside the scan."""
        return self.resolve()[index]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _summing(finish: Sum, dtype: DTypeLike, value: Array, shard: Array) -> Array:
    return value


_summing.defvjp(
    lambda *arguments: (_summing(*arguments), None),
    lambda finish, dtype, _, gradient: (None, finish(gradient).astype(dtype)),
)
