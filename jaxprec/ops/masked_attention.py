"""Attention as Flax's layers call it, with any mask, on a GPU's fused kernels."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Bool, Float

from jaxprec.errors import InputError
from jaxprec.ops import fused_attention
from jaxprec.ops.flops import note_flops
from jaxprec.ops.kernels import announce, current_kernels
from jaxprec.parallel.explicit import dims_of, to_spec
from jaxprec.parallel.mesh import count_devices, split_axes
from jaxprec.programs.kernel_calls import AttentionCall, note_call


def fused_or_none(
    q: Float[Array, "*batch T heads D"],
    k: Float[Array, "*batch S G D"],
    v: Float[Array, "*batch S G D"],
    mask: Array | None,
    *,
    causal: bool,
    obstacle: str | None = None,
) -> Float[Array, "*batch T heads D"] | None:
    """None where no fused kernel fits. On a GPU it then says why.

    Args:
      mask: Broadcasts to [*batch, heads, T, S], and is zero where a key is hidden.
      obstacle: What the caller wants that no fused kernel gives.
    """
    kernels, batch = current_kernels(), q.shape[:-3]
    if kernels.attention == "tiled" or not (q.size and k.size) or k.shape[:-3] != batch:
        return None
    (queries, heads, width), (keys, groups, _) = q.shape[-3:], k.shape[-3:]
    sizes = keys + keys % 2, heads // groups, (width, v.shape[-1])
    call = AttentionCall("cudnn", q.dtype, *sizes, causal=False, documents=1)
    reason = obstacle or fused_attention.obstacle(call, kernels.generation, 1, groups)
    if any(jax.typeof(x).mat.varying for x in (q, k, v)):
        reason = reason or "inside shard_map it needs check_vma=False"
    # Both run cuDNN's kernels, and Transformer Engine's call cannot be under `vmap`.
    with_te = kernels.is_forced and kernels.attention == "te"
    is_plain = mask is None and queries == keys and (causal or keys % 2 == 0)
    if with_te and not is_plain:
        reason = reason or "it takes equally many queries and keys, and no mask"
    if reason and kernels.is_forced:
        raise InputError(
            f'The attention kernel {kernels.attention!r} cannot run: {reason}. Choose "auto".'
        )
    if reason:
        announce(f"Flax's attention is not fused: {reason}")
        return None
    if with_te:
        attend = functools.partial(_plain, causal=causal)
    else:
        announce("Flax's attention is cudnn" + " with a mask" * (mask is not None))
        # A check of packed rows covers the kernel that takes a mask.
        note_call(dataclasses.replace(call, causal=causal, documents=None) if is_plain else call)
        attend = functools.partial(_masked, causal=causal)
    if mask is not None:
        mask = lax.broadcast_to_rank(jnp.asarray(mask).astype(bool), q.ndim)
        if len(batch) != 1:
            # JAX's batching rule for cuDNN wants a mask for each head.
            own = mask.shape[-3:] if batch else (heads, *mask.shape[-2:])
            mask = jnp.broadcast_to(mask, (*batch, *own)).reshape(-1, *own)
    q_rows, k_rows, v_rows = (x.reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v))
    on_mesh = _by_hand if with_te or not _can_be_partitioned(heads, groups) else _partitioned
    return on_mesh(attend, q_rows, k_rows, v_rows, mask).reshape(*q.shape[:-1], -1)


def _to_even(x: Array, *dims: int) -> Array:
    """cuDNN's backward pass refuses odd lengths, such as a vision transformer's 197."""
    return jnp.pad(x, [(0, size % 2 * (dim in dims)) for dim, size in enumerate(x.shape)])


def _plain(q: Array, k: Array, v: Array, _: None, *, causal: bool) -> Array:
    even_q, k, v = (_to_even(x, 1) for x in (q, k, v))
    return fused_attention.attention(even_q, k, v, None, causal=causal, scale=None)[:, : q.shape[1]]


def _masked(
    q: Array, k: Array, v: Array, mask: Bool[Array, "B heads T S"] | None, *, causal: bool
) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    note_flops(2 * math.prod(q.shape[:3]) * keys * (q.shape[-1] + v.shape[-1]))
    if mask is not None or (queries != keys if causal else keys % 2):
        seen = jnp.tri(queries, keys, 0 if causal else keys, dtype=bool)[None, None]
        mask, causal = seen if mask is None else mask & seen, False
        # A query that sees no key gets the values' mean in Flax. cuDNN would add its large negative
        # number to all of the scores, and lose their sum before the backward pass.
        is_blind = ~mask.any(-1, keepdims=True)
        q = jnp.where(is_blind.swapaxes(1, 2), 0, q)
        mask = ~_to_even(~_to_even(mask | is_blind, 3), 2)
    q, k, v = (_to_even(x, 1) for x in (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, implementation="cudnn"
    )
    return mixed[:, :queries]


def _can_be_partitioned(heads: int, groups: int) -> bool:
    """JAX's call for cuDNN knows no Explicit axes, and refuses keys sharded unlike the queries."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = (mesh.shape[axis] for axis in mesh.auto_axes)
    return not mesh.explicit_axes and (heads == groups or groups % math.prod(sizes) == 0)


def _partitioned(attend: Callable, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    """Rows and heads are sharded as the rest of the program has them, and sequences are whole."""
    mesh = jax.sharding.get_abstract_mesh()
    if not split_axes(mesh, mesh.auto_axes):
        return attend(q, k, v, mask)
    free = P.UNCONSTRAINED

    def in_whole_sequences(x: Array) -> Array:
        return lax.with_sharding_constraint(x, P(free, None, free, None))

    return in_whole_sequences(attend(*map(in_whole_sequences, (q, k, v)), mask))


def _by_hand(attend: Callable, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    """In a `shard_map`. Explicit axes stay on the rows and the heads that they split."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.explicit_axes or split_axes(mesh, mesh.auto_axes)):
        return attend(q, k, v, mask)
    rows, _, heads, _ = given = dims_of(q)
    heads = () if k.shape[2] % count_devices(mesh, heads) else heads

    def specs() -> list:
        sizes = (1, 1) if mask is None else mask.shape[:2]
        of_mask = [
            axes if size > 1 else () for axes, size in zip((rows, heads), sizes, strict=True)
        ]
        return [*[to_spec([rows, (), heads, ()])] * 3, None if mask is None else to_spec(of_mask)]

    operands = [q, k, v, mask]
    if mesh.explicit_axes:
        operands = jax.sharding.reshard(operands, specs())
    # Types do not show what an Auto axis splits.
    for axis in mesh.auto_axes:
        if len(q) % count_devices(mesh, (*rows, axis)) == 0:
            rows = (*rows, axis)
        elif k.shape[2] % count_devices(mesh, (*heads, axis)) == 0:
            heads = (*heads, axis)
    mixed = jax.shard_map(
        attend,
        in_specs=tuple(specs()),
        out_specs=specs()[0],
        axis_names={*mesh.auto_axes, *mesh.explicit_axes},
        check_vma=False,
    )(*operands)
    return jax.sharding.reshard(mixed, to_spec(given)) if mesh.explicit_axes else mixed
