"""The Mamba-2 mixer. Between its projections, arithmetic is FP32 but for the scan's matmuls."""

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
from jaxprec.models.sequence_model import SequenceConfig
from jaxprec.nn.norm_linear import norm_linear
from jaxprec.ops.carried_state import add_carried_state
from jaxprec.ops.convolution import convolve_and_silu
from jaxprec.ops.gated_norm import gated_norm
from jaxprec.ops.state_space import state_space_scan
from jaxprec.parallel.explicit import dims_of, with_output


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Config(SequenceConfig):
    """The fields of a model's config for its Mamba-2 layers.

    Attributes:
      time_step_limit: Clamps dt. None means no upper limit.
      time_step_min, time_step_max, time_step_floor: The initial dt is log-uniform, above a floor.
    """

    mamba_heads: int
    mamba_head_dim: int = 64
    mamba_groups: int = 1
    state_size: int = 128
    conv_taps: int = 4
    chunk_size: int = 128
    mamba_bias: bool = False
    conv_bias: bool = True
    time_step_limit: tuple[float, float | None] = (0.0, None)
    time_step_min: float = 1e-3
    time_step_max: float = 0.1
    time_step_floor: float = 1e-4

    @property
    def _xbc_widths(self) -> tuple[int, int, int]:
        state = self.mamba_groups * self.state_size
        return self.mamba_heads * self.mamba_head_dim, state, state


class StateSpace(nnx.Module):
    """From the input projection's gate, x, [B, C] and dt to the output projection's input."""

    keeps_fp32 = True
    sequence_parallel = True
    tp_group = nn.TensorGroup()
    cp_group = nn.ContextGroup()

    def __init__(self, config: Mamba2Config, rngs: nnx.Rngs):
        def uniform(low: float, high: float, *size: int) -> Array:
            return jax.random.uniform(rngs.params(), size, jnp.float32, low, high)

        self.config, heads, widths = config, config.mamba_heads, config._xbc_widths
        bound = config.conv_taps**-0.5
        self.conv_taps = nnx.Param(uniform(-bound, bound, config.conv_taps, sum(widths)))
        if config.conv_bias:
            self.conv_bias = nnx.Param(jnp.zeros(sum(widths), jnp.float32))
        log_dt = uniform(math.log(config.time_step_min), math.log(config.time_step_max), heads)
        dt = jnp.maximum(jnp.exp(log_dt), config.time_step_floor)
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(dt)))
        self.a_log = nnx.Param(jnp.log(uniform(1, 16, heads)))
        self.skip = nnx.Param(jnp.ones(heads, jnp.float32))
        self.norm_scale = nnx.Param(jnp.ones(widths[0], jnp.float32))

    def __call__(self, projected: list[Array], segment_ids: Array) -> Float[Array, "B T inner"]:
        config, group, xbc = self.config, self.tp_group, self.config._xbc_widths
        params = {
            name: group.shard_features(x[...], xbc if name.startswith("conv") else x.shape)
            for name, x in nnx.state(self).items()
        }
        for name in ("a_log", "dt_bias"):
            require_wide(f"Mamba-2's {name}", params[name])
        mix = functools.partial(_mix, config, self.cp_group)
        return with_output(mix, [*dims_of(projected[0])[:2], ()], params, projected, segment_ids)


def _mix(
    config: Mamba2Config,
    context: nn.ContextGroup,
    params: dict[str, Array],
    projected: list[Array],
    segments: Array,
) -> Array:
    """Each of its three stages keeps only its narrow inputs for the backward pass."""
    gate, x, bc, dt = projected
    inner, heads = gate.shape[-1], dt.shape[-1]
    groups = config.mamba_groups * heads // config.mamba_heads  # Of this device's shard.

    def convolved(v: Array, channels: slice) -> Array:
        bias = params["conv_bias"][channels] if "conv_bias" in params else None
        return convolve_and_silu(v, params["conv_taps"][:, channels], bias, segments, context)

    x = _split_into(heads, convolved(x, slice(inner)))
    b, c = (_split_into(groups, v) for v in jnp.split(convolved(bc, slice(inner, None)), 2, -1))
    dt = jax.nn.softplus(dt.astype(jnp.float32) + params["dt_bias"].astype(jnp.float32)[None, None])
    dt, a = jnp.clip(dt, *config.time_step_limit), -jnp.exp(params["a_log"])
    y = state_space_scan(x, dt, a, b, c, params["skip"], segments, config.chunk_size)
    y = add_carried_state(y, x, dt, a, b, c, segments, context)
    return gated_norm(y.reshape(gate.shape), gate, params["norm_scale"], groups, config.norm_eps)


def _split_into(count: int, v: Array) -> Array:
    return v.reshape(*v.shape[:2], count, -1)


class Mamba2(nnx.Module):
    sequence_parallel = True

    def __init__(self, config: Mamba2Config, out_std: float, rngs: nnx.Rngs):
        hidden, xbc, bias = config.hidden_size, config._xbc_widths, config.mamba_bias
        self.widths = xbc[0], xbc[0], sum(xbc[1:]), config.mamba_heads
        segments = xbc[0], *xbc, config.mamba_heads
        columns = nn.ColumnParallel(segments, config.mamba_groups, "Mamba groups")
        self.core = StateSpace(config, rngs)
        self.project = linear(hidden, sum(segments), config.init_std, rngs, bias, parallel=columns)
        self.out = linear(xbc[0], hidden, out_std, rngs, bias, parallel=ROWS)

    @jax.named_scope("mamba")
    def __call__(
        self, x: Float[Array, "B T hidden"], norm: nn.RMSNorm, segment_ids: Int[Array, "B T"]
    ) -> Float[Array, "B T hidden"]:
        """Megatron fuses the layer's norm with the input projection, so it is applied here."""
        projected, _ = norm_linear(norm, self.project, x, self.widths)
        return self.out(self.core(projected, segment_ids))
