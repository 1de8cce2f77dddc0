"""Attention over packed documents through a GPU's fused kernels, where one fits."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxprec.errors import InputError
from jaxprec.hardware import te
from jaxprec.ops import attention as tiled
from jaxprec.ops import cudnn_attention
from jaxprec.ops.assumptions import assume
from jaxprec.ops.flops import note_flops
from jaxprec.ops.kernels import Kernels, announce, current_kernels, placement_obstacle
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.ops.packing import Spans, document_counts, document_opens, document_starts, spans
from jaxprec.programs.kernel_calls import AttentionCall, note_call

_DECLARATIONS = contextlib.ExitStack()
_TILE = 64


def attention(
    q: Array, k: Array, v: Array, segment_ids: Array | None, *, causal: bool, scale: float | None
) -> Array:
    """As `ops.attention.attention`, on the kernel that `use_kernels` chose."""
    tiled.check_shapes(q, k, v, segment_ids)
    pairs = math.prod(q.shape[:3]) * q.shape[1] / (2 if causal else 1)
    note_flops(2 * pairs * (q.shape[-1] + v.shape[-1]))
    kernels = current_kernels()
    plain = functools.partial(tiled.attention, causal=causal, scale=scale)
    if kernels.platform == "cpu":
        plain = functools.partial(plain, **tiled.cpu_options(q.shape[1], causal))
    if kernels.attention == "tiled" or not q.size:
        return plain(q, k, v, segment_ids)
    documents = None if segment_ids is None else min(kernels.max_documents, q.shape[1])
    sizes = q.shape[1], q.shape[2] // k.shape[2], (q.shape[-1], v.shape[-1])
    call = AttentionCall(kernels.attention, q.dtype, *sizes, causal, documents)
    kernel = _choose(kernels, call, q, k)
    if kernel == "tiled":
        return plain(q, k, v, segment_ids)
    note_call(dataclasses.replace(call, kernel=kernel))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    options: dict[str, Any] = {"causal": causal, "scale": scale, "documents": documents}
    return fused(kernel, kernels.generation, q, k, v, segment_ids, **options)


def fused(
    kernel: str,
    generation: int,
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    *,
    causal: bool,
    scale: float,
    documents: int | None,
) -> Array:
    """On that kernel, for any number of documents. "te" is compiled for `documents` in a row."""

    def with_options(attend: Callable) -> Callable:
        return functools.partial(attend, causal=causal, scale=scale)

    if kernel == "cudnn":
        masked = with_options(cudnn_attention.masked)
        if segment_ids is None or not cudnn_attention.takes_spans(q, v, generation):
            return masked(q, k, v, segment_ids)
        packed, most = with_options(cudnn_attention.packed), cudnn_attention.SPANS
        return _long_and_short(packed, masked, most, q, k, v, segment_ids, causal)
    packed, most = with_options(_with_te), documents or 1
    ids = jnp.ones(q.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    opens = document_opens(ids)
    if segment_ids is None or most >= q.shape[1] or assume(opens.sum(1) <= most):
        return packed(q, k, v, spans(opens, most))
    plain = with_options(tiled.attention)
    return _long_and_short(packed, plain, most, q, k, v, segment_ids, causal)


def _long_and_short(
    packed: Callable,
    plain: Callable,
    most: int,
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array,
    causal: bool,
) -> Array:
    """Any number of documents, on a `packed` kernel that takes only `most` in a row.

    Split a row into `most` blocks. No more documents than that hold a block's first token, and they
    go to `packed`. Each other lies within one block, so `plain` takes the blocks as rows.
    """
    rows, length = segment_ids.shape
    block = -(-length // (most * _TILE)) * _TILE
    is_first = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1) % block == 0
    is_long = document_counts(is_first, segment_ids) > 0
    opens, chosen = document_opens(segment_ids) & is_long, is_long[..., None, None]
    # A span runs on over the short documents after it, so that every output is written.
    if causal:
        long = packed(q, k, v, spans(opens, most))
    else:
        # The kernel leaves the gradients of the keys that it skips unwritten.
        keys, values = (jnp.where(chosen, x, 0) for x in (k, v))
        long = packed(q, keys, values, spans(opens, most, is_long))

    def in_blocks(x: Array) -> Array:
        padding = [(0, 0), (0, -length % block)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, padding).reshape(-1, block, *x.shape[2:])

    short = plain(*map(in_blocks, (q, k, v, document_starts(segment_ids) + 1)))
    return jnp.where(chosen, long, short.reshape(rows, -1, *short.shape[2:])[:, :length])


def obstacle(call: AttentionCall, generation: int, rows: int, key_heads: int) -> str | None:
    """Why `call`'s kernel refuses it on a GPU of this generation, or None."""
    if call.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes 16-bit floats, not {call.dtype}"
    if call.length % 2:
        return f"rows must have an even length, not {call.length}"
    reason = width_obstacle(call.kernel, generation, *call.widths)
    return reason or (_te_obstacle(call, rows, key_heads) if call.kernel == "te" else None)


def width_obstacle(kernel: str, generation: int, query: int, value: int) -> str | None:
    """Why a GPU of this generation refuses heads so wide, in either pass, or None.

    cuDNN's backward pass is the stricter, and a layer cannot know that it will not be needed.
    """
    widest = 256 if generation == 9 else 128
    # On Blackwell cuDNN has two wider kernels. JAX's call pads 192 and 128 to one width, and
    # only Transformer Engine can ask whether this cuDNN has the other.
    wider = [(192, 128), (256, 256)] if generation == 10 and kernel == "te" else []
    if (query, value) in wider or all(x % 8 == 0 and x <= widest for x in (query, value)):
        return None
    others = "".join(f", or {a} and {b}" for a, b in wider)
    return (
        f"at compute capability {generation}, query and value heads must be a multiple of 8 wide "
        f"up to {widest}{others}, not {query} and {value}"
    )


def _choose(kernels: Kernels, call: AttentionCall, q: Array, k: Array) -> str:
    """The kernel for this call. It says which, and why not a better one."""
    kernel, generation, fallback = call.kernel, kernels.generation, "tiled"
    reason = placement_obstacle(q) if kernel == "te" else None
    if not reason:
        reason = obstacle(call, generation, len(q), k.shape[2])
        # `te` asks for a kernel of packed rows, which fewer cards have than one that takes a mask.
        if not obstacle(dataclasses.replace(call, kernel="cudnn"), generation, len(q), k.shape[2]):
            fallback = "cudnn"
    if reason and kernels.is_forced:
        raise InputError(f'The attention kernel {kernel!r} cannot run: {reason}. Choose "auto".')
    announce(f"attention is {f'{fallback} (not {kernel}: {reason})' if reason else kernel}")
    return fallback if reason else kernel


def _te_options(causal: bool) -> tuple[Any, dict[str, Any]]:
    theirs, sharding = te.load("attention"), te.load("sharding")
    try:
        sharding.global_mesh_resource()
    except AssertionError:
        # Transformer Engine asks for its mesh axes as late as compilation, so this has no end.
        _DECLARATIONS.enter_context(sharding.global_shard_guard(sharding.MeshResource()))
    masks = theirs.AttnMaskType
    return theirs, {
        "qkv_layout": theirs.QKVLayout.THD_THD_THD,
        "attn_bias_type": theirs.AttnBiasType.NO_BIAS,
        "attn_mask_type": masks.PADDING_CAUSAL_MASK if causal else masks.PADDING_MASK,
        "softmax_type": theirs.AttnSoftmaxType.VANILLA_SOFTMAX,
        "dropout_probability": 0.0,
        "is_training": True,
    }


def _te_obstacle(call: AttentionCall, rows: int, key_heads: int) -> str | None:
    theirs, options = _te_options(call.causal)
    exists = theirs.is_fused_attn_kernel_available(
        batch_size=rows,
        q_dtype=call.dtype,
        kv_dtype=call.dtype,
        q_num_heads=key_heads * call.group,
        kv_num_heads=key_heads,
        q_max_seqlen=call.length,
        kv_max_seqlen=call.length,
        head_dim_qk=call.widths[0],
        head_dim_v=call.widths[1],
        max_segments_per_seq=call.documents or 1,
        **options,
    )
    sizes = f"rows of {call.length} tokens and heads {call.widths[0]} and {call.widths[1]} wide"
    return None if exists else f"this cuDNN has no kernel for {sizes}"


def _with_te(q: Array, k: Array, v: Array, layout: Spans, *, causal: bool, scale: float) -> Array:
    theirs, options = _te_options(causal)
    # From segment ids, Transformer Engine would find these in a `cond`.
    lengths = layout.lengths, layout.key_lengths
    return theirs.fused_attn(
        (q, k, v),
        None,
        theirs.SequenceDescriptor.from_seqlens_and_offsets(lengths, (layout.offsets,) * 2),
        None,
        scaling_factor=scale,
        max_segments_per_seq=layout.lengths.shape[1],
        context_checkpoint_name=PRODUCT_NAME,
        **options,
    )
