"""The Mamba-2 mixer. Everything between its two projections is FP32."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxprec import nn
from jaxprec.dtypes import require_wide
from jaxprec.models.layers import ROWS, linear
from jaxprec.nn.norm_linear import norm_linear
from jaxprec.ops.norm import normalize
from jaxprec.ops.state_space import causal_convolution, state_space_scan
from jaxprec.parallel.explicit import dims_of, with_output


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Shape:
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_taps: int
    chunk_size: int
    time_step_limit: tuple[float, float | None]
    norm_eps: float

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def xbc_widths(self) -> tuple[int, int, int]:
        return self.inner, self.groups * self.state_size, self.groups * self.state_size

    @property
    def convolved(self) -> int:
        return sum(self.xbc_widths)


class StateSpace(nnx.Module):
    """From the input projection's gate, [x, B, C] and dt to the output projection's input.

    Args:
      time_steps: The range that the initial time steps are drawn from, log-uniformly, and a floor.
    """

    keeps_fp32 = True
    sequence_parallel = True
    tp_group = nn.TensorGroup()

    def __init__(
        self,
        shape: Mamba2Shape,
        *,
        conv_bias: bool,
        time_steps: tuple[float, float, float],
        rngs: nnx.Rngs,
    ):
        def uniform(low: float, high: float, *size: int) -> Array:
            return jax.random.uniform(rngs.params(), size, jnp.float32, low, high)

        self.shape = shape
        bound = shape.conv_taps**-0.5
        self.conv_taps = nnx.Param(uniform(-bound, bound, shape.conv_taps, shape.convolved))
        if conv_bias:
            self.conv_bias = nnx.Param(jnp.zeros(shape.convolved, jnp.float32))
        low, high, floor = time_steps
        dt = jnp.maximum(jnp.exp(uniform(math.log(low), math.log(high), shape.heads)), floor)
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(dt)))
        self.a_log = nnx.Param(jnp.log(uniform(1, 16, shape.heads)))
        self.skip = nnx.Param(jnp.ones(shape.heads, jnp.float32))
        self.norm_scale = nnx.Param(jnp.ones(shape.inner, jnp.float32))

    def __call__(self, projected: list[Array], segment_ids: Array) -> Float[Array, "B T inner"]:
        shape, group = self.shape, self.tp_group
        params = {
            name: group.shard_features(
                x[...], shape.xbc_widths if name.startswith("conv") else x.shape
            )
            for name, x in nnx.state(self).items()
        }
        shape = dataclasses.replace(
            shape, heads=shape.heads // group.size, groups=shape.groups // group.size
        )
        for name in ("a_log", "dt_bias"):
            require_wide(f"Mamba-2's {name}", params[name])
        # Its FP32 intermediates are many times the size of its input, so none is kept.
        mix = jax.checkpoint(functools.partial(_mix, shape))
        return with_output(mix, [*dims_of(projected[0])[:2], ()], params, projected, segment_ids)


def _mix(
    shape: Mamba2Shape, params: dict[str, Array], projected: list[Array], segments: Array
) -> Array:
    def per_token(name: str) -> Array:
        return params[name].astype(jnp.float32)[None, None]

    def split_into(count: int, v: Array) -> Array:
        return v.reshape(*v.shape[:2], count, -1)

    inner, groups = shape.inner, shape.groups
    gate, xbc, dt = (part.astype(jnp.float32) for part in projected)
    xbc = causal_convolution(xbc, params["conv_taps"], segments)
    xbc = jax.nn.silu(xbc + per_token("conv_bias") if "conv_bias" in params else xbc)
    x, b, c = jnp.split(xbc, [inner, inner + groups * shape.state_size], -1)
    x, b, c = split_into(shape.heads, x), split_into(groups, b), split_into(groups, c)
    dt = jnp.clip(jax.nn.softplus(dt + per_token("dt_bias")), *shape.time_step_limit)
    y = state_space_scan(x, dt, -jnp.exp(params["a_log"]), b, c, segments, shape.chunk_size)
    y = (y + per_token("skip")[..., None] * x).reshape(gate.shape) * jax.nn.silu(gate)
    y = normalize(
        split_into(groups, y), None, None, centre=False, epsilon=shape.norm_eps, dtype=y.dtype
    )
    return y.reshape(gate.shape) * per_token("norm_scale")


class Mamba2(nnx.Module):
    sequence_parallel = True

    def __init__(
        self,
        features: int,
        core: StateSpace,
        *,
        use_bias: bool,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
    ):
        shape = core.shape
        self.widths = shape.inner, shape.convolved, shape.heads
        segments = shape.inner, *shape.xbc_widths, shape.heads
        columns = nn.ColumnParallel(segments, shape.groups, "Mamba groups")
        self.project = linear(features, sum(self.widths), std, rngs, use_bias, parallel=columns)
        self.core = core
        self.out = linear(shape.inner, features, out_std, rngs, use_bias, parallel=ROWS)

    @jax.named_scope("mamba")
    def __call__(
        self, x: Float[Array, "B T hidden"], norm: nn.RMSNorm, segment_ids: Int[Array, "B T"]
    ) -> Float[Array, "B T hidden"]:
        """Megatron fuses the layer's norm with the input projection, so it is applied here."""
        projected, _ = norm_linear(norm, self.project, x, self.widths)
        return self.out(self.core(projected, segment_ids))
