"""Fused attention against `tiled` in FP32, and `tiled` against a plain softmax."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprec.checks.compare import normal, require_close
from jaxprec.checks.harness import Harness, both_passes
from jaxprec.checks.outcome import Check, Skipped
from jaxprec.hardware.gpus import gpu_generation
from jaxprec.ops import attention as tiled
from jaxprec.ops import fused_attention, kernels
from jaxprec.programs.kernel_calls import AttentionCall

# A sound kernel rounds its probabilities and its results to BF16, which costs about 4e-3.
TOLERANCE = 0.02
_LENGTH, _TILE, _DOCUMENTS = 384, 128, 12


def attention_check(harness: Harness, call: AttentionCall) -> Check:
    mask = "causal" if call.causal else "bidirectional"
    return Check(
        f"attention/{call.kernel}/{mask}-{call.widths[0]}x{call.widths[1]}",
        functools.partial(_compare, harness, call),
        remedy=None if call.kernel == "tiled" else "kernels.attention=tiled",
        obstacle=kernels.obstacle(call.kernel, harness.device),
    )


def attention_program(harness: Harness, call: AttentionCall, rows: int) -> tuple[Callable, list]:
    """Both passes on `call`'s kernel, and their inputs: dy, q, k, v and segment ids."""
    query, value = call.widths
    heads = [(2 * call.group, value), (2 * call.group, query), (2, query), (2, value)]
    dy, q, k, v = (
        normal(seed, rows, call.length, *shape, dtype=call.dtype)
        for seed, shape in enumerate(heads)
    )
    if call.kernel == "tiled":
        attend: Callable = functools.partial(tiled.attention, tile=max(_TILE, call.length // 8))
    else:
        generation = gpu_generation(harness.device)
        if reason := fused_attention.obstacle(call, generation, rows, 2):
            raise Skipped(reason)
        fused = functools.partial(fused_attention.fused, call.kernel, generation)
        attend = functools.partial(fused, documents=call.documents)
    return functools.partial(_passes, attend, call), [dy, q, k, v, _segment_ids(call, rows)]


def _compare(harness: Harness, call: AttentionCall) -> str:
    call = dataclasses.replace(call, length=min(call.length, _LENGTH))
    ours, inputs = attention_program(harness, call, rows=2)
    is_tiled = call.kernel == "tiled"
    twin = _softmax_attention if is_tiled else tiled.attention

    wide = [x.astype(np.float32) for x in inputs[:-1]]
    expected = harness.for_twins.run(functools.partial(_passes, twin, call), *wide, inputs[-1])
    pairs = list(zip(harness.run(ours, *inputs), expected, strict=True))
    return require_close(pairs, TOLERANCE, f"{'a plain softmax' if is_tiled else 'tiled'} in FP32")


def _passes(attend: Callable, call: AttentionCall, *inputs: Array) -> dict[str, Array]:
    dy, q, k, v, segment_ids = inputs
    # Not the default, which a kernel that ignores its scale would use too.
    options = {"causal": call.causal, "scale": 1.25 * call.widths[0] ** -0.5}
    segments = segment_ids if call.documents else None
    results = both_passes(lambda *qkv: attend(*qkv, segments, **options), dy, q=q, k=k, v=v)
    return {name: x.reshape(*x.shape[:2], -1) for name, x in results.items()}


def _segment_ids(call: AttentionCall, rows: int) -> np.ndarray:
    """Documents that end inside tiles, some shorter than a tile, and then padding."""
    count = _DOCUMENTS if call.documents else 1
    ends = np.random.default_rng(0).integers(1, call.length + 1, (rows, count - 1, 1))
    passed = (np.arange(call.length) >= ends).sum(1)
    return ((passed + 1) % max(count, 2)).astype(np.int32)


def _softmax_attention(
    q: Array, k: Array, v: Array, segment_ids: Array | None, *, causal: bool, scale: float
) -> Array:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    visible = jnp.ones((1, 1, q.shape[1], q.shape[1]), bool)
    if causal:
        visible = jnp.tril(visible)
    if segment_ids is not None:
        visible &= segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")
