"""e3nn's batch norm, over the nodes that are not padding."""

import e3nn_jax as e3nn
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from jaxprec.models.tpconv.irreps import from_blocks, to_blocks

_EPSILON, _MOMENTUM = 1e-5, 0.1


class BatchNorm(nnx.Module):
    """Scalars are centred and biased. Each channel is divided by its RMS, and has a gain.

    `model.eval()` turns to the running statistics, which are never narrower than FP32.
    """

    def __init__(self, irreps: e3nn.Irreps, e3nn_layout: bool, param_dtype: DTypeLike):
        self.irreps, self.e3nn_layout = irreps, e3nn_layout
        self.use_running_average = False
        scalars, channels = irreps.count("0e"), irreps.num_irreps
        wide = jnp.float64 if param_dtype == jnp.float64 else jnp.float32
        self.scale = nnx.Param(jnp.ones(channels, param_dtype))
        self.var = nnx.BatchStat(jnp.ones(channels, wide))
        # A checkpoint cannot hold an empty array.
        if scalars:
            self.bias = nnx.Param(jnp.zeros(scalars, param_dtype))
            self.mean = nnx.BatchStat(jnp.zeros(scalars, wide))

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __call__(
        self, x: Float[Array, "nodes dim"], real: Bool[Array, " nodes"]
    ) -> Float[Array, "nodes dim"]:
        count = real.sum().astype(x.dtype)

        def statistic(running: nnx.Variable, at: slice, values: Array) -> Array:
            before = running[...][at].astype(x.dtype)
            if self.use_running_average:
                return before[None, None]
            now = jnp.where(real[:, None], values.mean(1), 0).sum(0) / jnp.maximum(count, 1)
            after = before + jnp.where(count > 0, _MOMENTUM * (lax.stop_gradient(now) - before), 0)
            running.set_value(running[...].at[at].set(after.astype(running.dtype)))
            return now[None, None]

        channels = _slices([mul for mul, _ in self.irreps])
        scalars = _slices([mul * ir.is_scalar() for mul, ir in self.irreps])
        blocks = to_blocks(x, self.irreps, self.e3nn_layout)
        for index, (own, scalar) in enumerate(zip(channels, scalars, strict=True)):
            block, is_scalar = blocks[index], scalar.stop > scalar.start
            if is_scalar:
                block -= statistic(self.mean, scalar, block)
            block *= lax.rsqrt(statistic(self.var, own, jnp.square(block)) + _EPSILON)
            block *= self.scale[...][None, None, own].astype(x.dtype)
            if is_scalar:
                block += self.bias[...][None, None, scalar].astype(x.dtype)
            blocks[index] = block
        return from_blocks(blocks, self.e3nn_layout)


def _slices(sizes: list[int]) -> list[slice]:
    ends = np.cumsum(sizes).tolist()
    return [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
