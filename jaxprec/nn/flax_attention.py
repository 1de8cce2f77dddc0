"""What a policy makes of `nnx.MultiHeadAttention`."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.nn.flax_options import Overridden, layer_dtype
from jaxprec.ops.masked_attention import fused_or_none
from jaxprec.programs.marks import settled


class MultiHeadAttention(nnx.MultiHeadAttention):
    """Flax's, which decodes only if its cache has the dtype of its keys."""

    def __call__(self, *args: Any, **options: Any) -> Array:
        if self.cached_key is None or self.cached_value is None:
            return super().__call__(*args, **options)

        def as_cached(layer: Any, cache: nnx.Cache) -> Any:
            return lambda *args, **options: layer(*args, **options).astype(cache.dtype)

        key = "key_ln" if self.normalize_qk else "key"
        view: Any = Overridden(
            self,
            **{key: as_cached(getattr(self, key), self.cached_key)},
            value=as_cached(self.value, self.cached_value),
        )
        return nnx.MultiHeadAttention.__call__(view, *args, **options)

    def init_cache(self, input_shape: Any, dtype: DTypeLike | None = None) -> None:
        """By default the cache has the dtype of the keys."""
        if dtype is None:
            dtype = layer_dtype(self.key.dtype, self.key.kernel)
        super().init_cache(input_shape, dtype)


@settled()
def attention(query: Array, key: Array, value: Array, *args: Any, **options: Any) -> Array:
    """`nnx.dot_product_attention`, with its softmax in FP32 and its two products in `dtype`."""
    dtype = options["dtype"] = layer_dtype(options.get("dtype"), query, key, value)
    if not args and (mixed := fused(query, key, value, **options)) is not None:
        return mixed
    with full_precision(dtype):
        is_plain = not options.get("dropout_rate") and options.get("module") is None
        if is_plain or not is_narrow(dtype):
            return nnx.dot_product_attention(query, key, value, *args, **options)
        # Here Flax would take the softmax in `dtype`.
        return _with_weights(*(x.astype(dtype) for x in (query, key, value)), *args, **options)


def fused(
    *operands: Array,
    dtype: DTypeLike,
    mask: Array | None = None,
    is_causal: bool = False,
    **options: Any,
) -> Array | None:
    """NNX's or Linen's attention on a GPU's fused kernel, or None where its options forbid."""
    obstacle = None
    if options.get("dropout_rate") and not options.get("deterministic"):
        obstacle = "it drops attention weights, which a kernel would draw otherwise"
    elif options.get("module") is not None:
        obstacle = "it sows its attention weights"
    elif any(options.get(name) is not None for name in ("bias", "qk_attn_weights_einsum")):
        obstacle = "it has a bias or an einsum of its own"
    query, key, value = (x.astype(dtype) for x in operands)
    return fused_or_none(query, key, value, mask, causal=is_causal, obstacle=obstacle)


def full_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """On a GPU, the default would make FP32 into TF32."""
    return contextlib.nullcontext() if is_narrow(dtype) else jax.default_matmul_precision("highest")


def wide_scores(equation: str, queries: Array, keys: Array) -> Array:
    """The algorithm also makes the gradients' products BF16, though their cotangent is FP32."""
    algorithm = lax.DotAlgorithmPreset.BF16_BF16_F32 if keys.dtype == jnp.bfloat16 else None
    wide = wide_dtype(keys.dtype)
    return jnp.einsum(equation, queries, keys, precision=algorithm, preferred_element_type=wide)


def _with_weights(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    module: nnx.Module | None = None,
    is_causal: bool = False,
    **_: Any,
) -> Array:
    *batch, queries, heads, depth = query.shape
    keys, groups = key.shape[-3:-1]
    grouped = query.reshape(*batch, queries, groups, heads // groups, depth)
    scores = wide_scores("...qghd,...kgd->...ghqk", grouped, key) / math.sqrt(depth)
    grouped_shape, shape = scores.shape, (*batch, heads, queries, keys)
    scores = scores.reshape(shape)
    if bias is not None:
        scores += jnp.broadcast_to(bias, shape).astype(scores.dtype)
    for seen in (mask, jnp.tri(queries, keys, dtype=bool) if is_causal else None):
        if seen is not None:
            scores = jnp.where(jnp.broadcast_to(seen, shape), scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores)
    if module is not None:
        module.sow(nnx.Intermediate, "attention_weights", weights.astype(value.dtype))
    if dropout_rate and not deterministic:
        # The draw has Flax's shape, so that a key drops the same weights.
        kept = jax.random.bernoulli(
            dropout_rng, 1 - dropout_rate, shape[-2:] if broadcast_dropout else shape
        )
        weights = jnp.where(jnp.broadcast_to(kept, shape), weights / (1 - dropout_rate), 0)
    weights = weights.astype(value.dtype).reshape(grouped_shape)
    mixed = jnp.einsum("...ghqk,...kgd->...qghd", weights, value)
    return mixed.reshape(*batch, queries, heads, value.shape[-1])
