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
from jaxprec.models.sequence_model import SequenceConfig
from jaxprec.nn.norm_linear import norm_linear
from jaxprec.ops.norm import normalize
from jaxprec.ops.state_space import causal_convolution, state_space_scan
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
    """From the input projection's gate, [x, B, C] and dt to the output projection's input."""

    keeps_fp32 = True
    sequence_parallel = True
    tp_group = nn.TensorGroup()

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
        # Its FP32 intermediates are many times the size of its input, so none is kept.
        mix = jax.checkpoint(functools.partial(_mix, config))
        return with_output(mix, [*dims_of(projected[0])[:2], ()], params, projected, segment_ids)


def _mix(
    config: Mamba2Config, params: dict[str, Array], projected: list[Array], segments: Array
) -> Array:
    def per_token(name: str) -> Array:
        return params[name].astype(jnp.float32)[None, None]

    def split_into(count: int, v: Array) -> Array:
        return v.reshape(*v.shape[:2], count, -1)

    gate, xbc, dt = (x.astype(jnp.float32) for x in projected)
    inner, heads = gate.shape[-1], dt.shape[-1]
    groups = config.mamba_groups * heads // config.mamba_heads  # Of this device's shard.
    xbc = causal_convolution(xbc, params["conv_taps"], segments)
    xbc = jax.nn.silu(xbc + per_token("conv_bias") if "conv_bias" in params else xbc)
    x, b, c = jnp.split(xbc, [inner, inner + groups * config.state_size], -1)
    x, b, c = split_into(heads, x), split_into(groups, b), split_into(groups, c)
    dt = jnp.clip(jax.nn.softplus(dt + per_token("dt_bias")), *config.time_step_limit)
    y = state_space_scan(x, dt, -jnp.exp(params["a_log"]), b, c, segments, config.chunk_size)
    y = (y + per_token("skip")[..., None] * x).reshape(gate.shape) * jax.nn.silu(gate)
    y = normalize(
        split_into(groups, y), None, None, centre=False, epsilon=config.norm_eps, dtype=y.dtype
    )
    return y.reshape(gate.shape) * per_token("norm_scale")


class Mamba2(nnx.Module):
    sequence_parallel = True

    def __init__(self, config: Mamba2Config, out_std: float, rngs: nnx.Rngs):
        hidden, xbc, bias = config.hidden_size, config._xbc_widths, config.mamba_bias
        self.widths = xbc[0], sum(xbc), config.mamba_heads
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
