"""cuDNN's attention, through JAX. Only its private call takes offsets and lengths."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxprec.ops.kernels import placement_obstacle
from jaxprec.ops.packing import Spans, document_starts

SPANS = 8
"""In a row. XLA does not tell cuDNN that they share the row, so for each one, used or not, the
backward pass takes and clears scratch memory the size of the queries in FP32."""
_ONE_TILE = 128


def takes_spans(q: Array, v: Array, generation: int) -> bool:
    """Whether `packed` is right for this call, and the row is long enough to gain by it."""
    elements = math.prod(q.shape[:3]) * max(q.shape[-1], v.shape[-1])
    # Older versions give grouped keys the queries' offsets. Offsets count elements, in 32 bits.
    is_sound = jax.__version_info__ >= (0, 12, 1) and elements < 2**31
    is_long = q.shape[1] > _ONE_TILE
    return is_sound and is_long and generation in (9, 10) and not placement_obstacle(q)


def packed(q: Array, k: Array, v: Array, spans: Spans, *, causal: bool, scale: float) -> Array:
    """Attention within each span."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    attend = functools.partial(
        cudnn.dot_product_attention,
        q_seqlen=spans.lengths,
        kv_seqlen=spans.key_lengths,
        q_offsets=spans.offsets,
        kv_offsets=spans.offsets,
        scale=scale,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if causal else cudnn.MaskType.PADDING,
    )
    return _at_one_width(attend, q, k, v)


def masked(
    q: Array, k: Array, v: Array, segment_ids: Array | None, *, causal: bool, scale: float
) -> Array:
    """Attention within documents, which cost a mask of tokens by tokens."""
    mask = None
    if segment_ids is not None:
        starts = document_starts(segment_ids)
        mask = starts[:, None, :, None] == starts[:, None, None, :]
    attend = functools.partial(
        jax.nn.dot_product_attention,
        mask=mask,
        scale=scale,
        is_causal=causal,
        implementation="cudnn",
    )
    return _at_one_width(attend, q, k, v)


def _at_one_width(attend: Callable, q: Array, k: Array, v: Array) -> Array:
    """JAX's public call asks for that, and its private one gives the values the keys' offsets."""
    width = max(q.shape[-1], v.shape[-1])
    padded = (jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])]) for x in (q, k, v))
    return attend(*padded)[..., : v.shape[-1]]
