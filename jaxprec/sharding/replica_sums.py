"""The sum of a parameter's gradient over the devices: after the backward pass, or during it."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul import Weight
from jaxprec.nn.stack import Deferred
from jaxprec.parallel.collectives import Axes, all_reduce, reduce_scatter
from jaxprec.parallel.mesh import AXES, Role
from jaxprec.parallel.tensor import TensorGroup
from jaxprec.sharding.parameters import ParamSharding


@dataclasses.dataclass(frozen=True)
class Sum:
    """From one device's gradient of a working value to the batch's, sharded as it is stored."""

    sharding: ParamSharding | None
    replicated_over: Axes
    dtype: DTypeLike

    def __call__(self, gradient: Array, earlier: Array | None = None) -> Array:
        """`earlier` is the sum over the micro-batches before this one."""
        gradient = (gradient if earlier is None else add(gradient, earlier)).astype(self.dtype)
        if at := self.sharding:
            if not at.per_matmul:
                gradient = at.pad(gradient)
            if at.tensor_axes:
                group = TensorGroup(at.tensor_axes)
                gradient = group.undo_reshard(gradient, at.tensor_widths, -3 - at.dim)
            # Inside a replica first, so that only a shard crosses to the others.
            for _, axes in itertools.groupby(at.per_step, lambda axis: AXES[axis] & Role.WEIGHTS):
                gradient = reduce_scatter(gradient, tuple(axes), at.dim).astype(self.dtype)
        return all_reduce(gradient, self.replicated_over)


def add(a: Array, b: Array) -> Array:
    return a.astype(wide_dtype(a.dtype)) + b.astype(wide_dtype(b.dtype))


@dataclasses.dataclass(eq=False)
class _Claim:
    """Gives the earlier micro-batches' sum to one use of a weight, which runs exactly once.

    That is its first scan, unless that lies in a loop or a branch of the model's own.
    """

    trace: Any = dataclasses.field(default_factory=core.get_opaque_trace_state)
    is_open: bool = False
    is_taken: bool = False
    is_added: bool = False
    """It is not if no gradient reaches that use."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SummedInScan(Deferred):
    """A scanned weight whose gradient is summed over the replicas as soon as its layer has it.

    XLA runs a collective only beside the kernels of its own loop.

    Attributes:
      stored: The shard as it is stored. The finished gradient arrives at its `value`.
      working: None if the scan also gathers and quantizes it.
    """

    stored: Any
    working: Weight | None
    earlier: Array | None
    finish: Sum = dataclasses.field(metadata={"static": True})
    claim: _Claim = dataclasses.field(default_factory=_Claim, metadata={"static": True})

    def holding(self, shard: Array) -> "SummedInScan":
        """Call it where the loss is traced."""
        self.claim.trace = core.get_opaque_trace_state()
        return dataclasses.replace(self, stored=dataclasses.replace(self.stored, value=shard))

    def begin_scan(self) -> None:
        claim = self.claim
        claim.is_open = not claim.is_taken and claim.trace == core.get_opaque_trace_state()

    def resolve(self) -> Weight:
        weight = self.working or lax.stop_gradient(self.stored).to_working(self.finish.dtype)
        claim, shard = self.claim, self.stored.value
        earlier = self.earlier if claim.is_open else None
        claim.is_open, claim.is_taken = False, claim.is_taken or claim.is_open
        value = _summing((self.finish, claim, shard.dtype), weight.value, shard, earlier)
        return dataclasses.replace(weight, value=value)

    def finished(self, gradient: Array) -> Array:
        """The whole sum, from the gradient that arrived."""
        if self.earlier is not None and not self.claim.is_added:
            gradient = add(gradient, self.finish(self.earlier))
        return gradient.astype(self.finish.dtype)

    def __getitem__(self, index: Any) -> Array:
        """For a `layer.kernel[...]` outside the scan."""
        return self.resolve()[index]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summing(how: tuple, value: Array, shard: Array, earlier: Array | None) -> Array:
    return value


def _backward(how: tuple, earlier: Array | None, gradient: Array) -> tuple[None, Array, None]:
    finish, claim, dtype = how
    claim.is_added |= earlier is not None
    return None, finish(gradient, earlier).astype(dtype), None


_summing.defvjp(lambda how, *operands: (_summing(how, *operands), operands[2]), _backward)
