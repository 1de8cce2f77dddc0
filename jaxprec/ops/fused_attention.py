"""Attention over packed documents through a GPU's fused kernels, where one fits."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprec.errors import InputError
from jaxprec.hardware import te
from jaxprec.ops import attention as tiled
from jaxprec.ops.flops import note_flops
from jaxprec.ops.kernels import Kernels, announce, current_kernels, placement_obstacle
from jaxprec.ops.packing import document_positions, document_starts
from jaxprec.programs.kernel_calls import AttentionCall, note_call

_DECLARATIONS = contextlib.ExitStack()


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
        # Scores that stay in cache. Small tiles also skip more of what a causal mask hides. The
        # sizes are not critical: others that fit the cache are within a tenth of this speed.
        plain = functools.partial(plain, tile=128 if causal else 256, max_scores=2**19)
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
    ours = functools.partial(fused, kernel, causal=causal, scale=scale, documents=documents)
    if kernel == "cudnn" or segment_ids is None or documents == q.shape[1]:
        return ours(q, k, v, segment_ids)
    # Past its limit, the kernel would be wrong without a word.
    fits = _numbered(segment_ids).max() <= kernels.max_documents
    return lax.cond(fits, ours, jax.checkpoint(plain), q, k, v, segment_ids)


def fused(
    kernel: str,
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    *,
    causal: bool,
    scale: float,
    documents: int | None,
) -> Array:
    """On that kernel, with no fallback. No row may hold more than `documents`."""
    if kernel == "cudnn":
        return _with_cudnn(q, k, v, segment_ids, causal, scale)
    segment_ids = jnp.ones(q.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    return _with_te(q, k, v, segment_ids, causal=causal, scale=scale, documents=documents or 1)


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


def _numbered(segment_ids: Array) -> Array:
    """Documents, and runs of padding too, numbered from 1."""
    return jnp.cumsum(document_positions(segment_ids) == 0, axis=1, dtype=jnp.int32)


def _with_cudnn(
    q: Array, k: Array, v: Array, segment_ids: Array | None, causal: bool, scale: float
) -> Array:
    """JAX's public call knows no documents, so they cost a mask of tokens by tokens."""
    mask = None
    if segment_ids is not None:
        starts = document_starts(segment_ids)
        mask = starts[:, None, :, None] == starts[:, None, None, :]
    width, out_width = max(q.shape[-1], v.shape[-1]), v.shape[-1]
    q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])]) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return out[..., :out_width]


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


def _with_te(
    q: Array, k: Array, v: Array, segment_ids: Array, *, causal: bool, scale: float, documents: int
) -> Array:
    theirs, options = _te_options(causal)
    layout = theirs.SequenceDescriptor.from_segment_ids_and_pos(
        _numbered(segment_ids), document_positions(segment_ids)
    )
    return theirs.fused_attn(
        (q, k, v),
        None,
        layout,
        None,
        scaling_factor=scale,
        max_segments_per_seq=documents,
        **options,
    )
