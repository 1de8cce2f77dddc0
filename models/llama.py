"""Llama: a pre-norm decoder with grouped-query attention, RoPE and SwiGLU."""

import dataclasses
import math
from typing import Annotated, Any

import pydantic
from flax import nnx

import jaxprec as jp
from jaxprec.errors import InputError
from jaxprec.models.decoder import Decoder
from jaxprec.models.layers import Attention, Block, check_positive, embedding
from jaxprec.models.mlp import SwiGLU
from jaxprec.models.sequence_model import Hidden, Ids, SequenceConfig
from jaxprec.ops.rope import RopeScaling


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(SequenceConfig):
    """A Llama's shape and initialisation.

    Attributes:
      num_kv_heads: None means one for each query head.
      head_dim: None means `hidden_size / num_heads`.
      init_std: Of the kernels. Those that write to the residual stream get this over
        sqrt(2 num_layers).
      embedding_init_std: None means `init_std`.
    """

    intermediate_size: int
    num_layers: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float = 1e4
    rope_scaling: Annotated[RopeScaling, pydantic.Discriminator("kind")] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_embeddings: bool = False
    embedding_init_std: float | None = None

    def __post_init__(self) -> None:
        check_positive(self)
        if self.num_heads % self.kv_heads:
            raise InputError(
                f"num_kv_heads must divide num_heads ({self.num_heads}), but is {self.kv_heads}."
            )
        if self.head_dim is None and self.hidden_size % self.num_heads:
            raise InputError(
                f"num_heads ({self.num_heads}) must divide hidden_size ({self.hidden_size}). "
                "Change one of them, or set head_dim."
            )
        if self.head_width % 2:
            raise InputError(f"RoPE needs an even head_dim, not {self.head_width}.")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_heads


class Llama(Decoder):
    """Example:

    >>> config = LlamaConfig(hidden_size=32, intermediate_size=64, num_layers=2, num_heads=2)
    >>> model = Llama(config, policy=jp.Policy.named("mxfp8"), rngs=nnx.Rngs(0))
    >>> logits = model([list(b"GATTACA")])
    >>> logits.shape, logits.dtype.name
    ((1, 7, 256), 'float32')
    """

    sequence_parallel = True

    def __init__(self, config: LlamaConfig, *, policy: jp.Policy | None = None, rngs: nnx.Rngs):
        self.config = config
        hidden, std = config.hidden_size, config.init_std
        init: dict[str, Any] = {"std": std, "out_std": std / math.sqrt(2 * config.num_layers)}

        def block() -> Block:
            heads = config.num_heads, config.kv_heads, config.head_width
            attention = Attention(
                hidden, *heads, causal=True, use_bias=config.attention_bias, **init, rngs=rngs
            )
            mlp = SwiGLU(
                hidden, config.intermediate_size, use_bias=config.mlp_bias, **init, rngs=rngs
            )
            return Block(attention, mlp, jp.nn.RMSNorm, config.norm_eps, rngs)

        self.embed = embedding(config.vocab_size, hidden, config.embedding_init_std or std, rngs)
        self.layers = config._stack([block() for _ in range(config.num_layers)])
        self._add_head(tied=config.tie_embeddings, eps=config.norm_eps, std=std, rngs=rngs)
        jp.apply_policy(self, policy or jp.Policy())

    def _run_layers(
        self, layers: jp.nn.Stack, x: Hidden, segment_ids: Ids, positions: Ids
    ) -> tuple[Hidden, list]:
        config = self.config
        rope = jp.rope_table(
            positions, config.head_width, config.rope_theta, scaling=config.rope_scaling
        )
        return layers(x, rope, segment_ids), []
