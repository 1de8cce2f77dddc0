"""Nemotron-H, the family of Nemotron 3 Ultra: Mamba-2, attention, MLP and expert layers."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

import jaxprec as jp
from jaxprec.errors import InputError
from jaxprec.models.decoder import Predictor, SparseDecoder
from jaxprec.models.layers import Attention, check_positive, embedding
from jaxprec.models.mamba2 import Mamba2, Mamba2Config
from jaxprec.models.mlp import Mlp, squared_relu
from jaxprec.models.moe import MixtureOfExperts, RoutingConfig
from jaxprec.models.sequence_model import Hidden, Ids
from jaxprec.ops.routing import Routing

MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"
_SIZES_NEEDED = {MLP: ("intermediate_size",), EXPERTS: ("expert_size", "shared_expert_size")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NemotronHConfig(RoutingConfig, Mamba2Config):
    """A Nemotron-H's shape and initialisation.

    Attributes:
      pattern: A letter for each layer: M is Mamba-2, * attention, - an MLP and E experts.
      latent_size: The width that the routed experts work in. None means `hidden_size`.
      shard_latent: See `MixtureOfExperts`.
      mtp_depth: How many further tokens are predicted, all by one block of `mtp_pattern`.
      init_std: Of the kernels. With `rescale_residual`, those that write to the residual stream
        get this over the root of the number of layers.
      embedding_init_std: As in `LlamaConfig`.
    """

    pattern: str
    num_kv_heads: int
    head_dim: int
    intermediate_size: int | None = None
    expert_size: int | None = None
    shared_expert_size: int | None = None
    latent_size: int | None = None
    shard_latent: bool = False
    mtp_depth: int = 0
    mtp_pattern: str = "*E"
    mlp_bias: bool = False
    fp32_residual: bool = False
    embedding_init_std: float | None = None
    rescale_residual: bool = True

    def __post_init__(self) -> None:
        check_positive(self, or_zero=("mtp_depth", "time_step_floor"))
        self._check_routing()
        for name in ("pattern", "mtp_pattern")[: 1 + bool(self.mtp_depth)]:
            self._check_pattern(name)
        for part, whole in [("num_kv_heads", "num_heads"), ("mamba_groups", "mamba_heads")]:
            if getattr(self, whole) % getattr(self, part):
                raise InputError(
                    f"{part} must divide {whole} ({getattr(self, whole)}), "
                    f"but is {getattr(self, part)}."
                )
        low, high = self.time_step_limit
        if not 0 <= low <= (math.inf if high is None else high):
            raise InputError(f"time_step_limit must rise from 0 or more, but is {[low, high]}.")

    def _check_pattern(self, name: str) -> None:
        pattern = getattr(self, name)
        if not pattern or set(pattern) - {MAMBA, ATTENTION, MLP, EXPERTS}:
            raise InputError(
                f"{name} must be made of M (Mamba-2), * (attention), - (MLP) and E (experts), "
                f"but is {pattern!r}."
            )
        for kind, sizes in _SIZES_NEEDED.items():
            for size in sizes:
                if kind in pattern and getattr(self, size) is None:
                    raise InputError(f"{name} has a layer {kind!r}, so {size} must be set.")


class Layer(nnx.Module):
    """One mixer behind a norm, added to the residual stream."""

    sequence_parallel = True

    def __init__(self, features: int, mixer: Any, eps: float, rngs: nnx.Rngs):
        self.norm = jp.nn.RMSNorm(features, epsilon=eps, rngs=rngs)
        self.mixer = mixer

    def __call__(
        self, x: Float[Array, "B T hidden"], segment_ids: Int[Array, "B T"]
    ) -> tuple[Float[Array, "B T hidden"], Routing | None]:
        routing = None
        match self.mixer:
            case MixtureOfExperts():
                y, routing = self.mixer(self.norm(x), segment_ids)
            case Attention():
                y = self.mixer(self.norm(x), None, segment_ids)
            case Mamba2():
                y = self.mixer(x, self.norm, segment_ids)
            case _:
                y = self.mixer(self.norm(x))
        return x + y.astype(x.dtype), routing


class NemotronH(SparseDecoder):
    """A decoder of Mamba-2, attention, MLP and expert layers, in the order of `pattern`."""

    sequence_parallel = True

    def __init__(self, config: NemotronHConfig, *, policy: jp.Policy | None = None, rngs: nnx.Rngs):
        self.config = config
        hidden, std, eps = config.hidden_size, config.init_std, config.norm_eps

        def stack(pattern: str) -> jp.nn.Stack:
            layers = [Layer(hidden, _mixer(config, kind, rngs), eps, rngs) for kind in pattern]
            return config._stack(layers)

        self.embed = embedding(config.vocab_size, hidden, config.embedding_init_std or std, rngs)
        self.layers = stack(config.pattern)
        self._add_head(tied=False, eps=eps, std=std, rngs=rngs)
        self.mtp = nnx.List(
            Predictor(hidden, stack(config.mtp_pattern), eps=eps, std=std, rngs=rngs)
            for _ in range(min(config.mtp_depth, 1))
        )
        jp.apply_policy(self, policy or jp.Policy())

    def _run_layers(
        self, layers: jp.nn.Stack, x: Hidden, segment_ids: Ids, positions: Ids
    ) -> tuple[Hidden, list]:
        """Its attention has no RoPE, so positions change nothing."""
        x = x.astype(jnp.float32) if self.config.fp32_residual else x
        return layers.with_side_outputs(x, segment_ids)


def _mixer(config: NemotronHConfig, kind: str, rngs: nnx.Rngs) -> nnx.Module:
    hidden, std = config.hidden_size, config.init_std
    out_std = std / math.sqrt(len(config.pattern)) if config.rescale_residual else std
    init: dict[str, Any] = {"std": std, "out_std": out_std, "rngs": rngs}
    if kind == MAMBA:
        return Mamba2(config, out_std, rngs)
    if kind == ATTENTION:
        heads = config.num_heads, config.num_kv_heads, config.head_dim
        return Attention(hidden, *heads, causal=True, use_bias=False, **init)
    mlp: Any = functools.partial(Mlp, activation=squared_relu, **init)
    if kind == MLP:
        assert config.intermediate_size
        return mlp(hidden, config.intermediate_size, use_bias=config.mlp_bias)
    assert config.expert_size
    assert config.shared_expert_size
    width = config.latent_size or hidden
    return MixtureOfExperts(
        config._router(rngs),
        mlp(width, config.expert_size, experts=config.num_experts),
        mlp(hidden, config.shared_expert_size, use_bias=config.mlp_bias),
        latent_size=config.latent_size,
        latent_bias=config.mlp_bias,
        shard_latent=config.shard_latent,
        capacity=config.expert_capacity,
        std=std,
        rngs=rngs,
    )
