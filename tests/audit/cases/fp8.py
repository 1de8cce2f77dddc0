"""Scales and casts of FP8."""

import jax
import jax.numpy as jnp
import numpy as np
from audit.cases.case import BF16, E4M3, E5M2, F16, F32, Pair, normal, reported_in, uniform
from scipy.special import softmax


def unchanged(x, *_):
    return x


@reported_in("https://github.com/flashinfer-ai/flashinfer/pull/5020")
def diffuse_attention_is_flushed_to_zero():
    def attention(scores, values, lift):
        weights = lift * jnp.exp(scores - scores.max(-1, keepdims=True))
        narrow = weights.astype(E4M3)  # born
        mixed = jnp.matmul(narrow, values, preferred_element_type=F32)
        return (mixed / weights.sum(-1, keepdims=True)).astype(BF16)

    scores = normal((4, 2048), F32, 0.3)
    scores[:, 0] = 8
    return Pair(
        lambda scores, values: attention(scores, values, 1.0),
        lambda scores, values: attention(scores, values, 256.0),
        lambda scores, values: softmax(scores, -1) @ values,
        (scores, uniform((2048, 4), E4M3, 0.5, 1.5)),
    )


@reported_in("https://github.com/pytorch/ao/pull/4762")
def block_of_zeros_has_a_scale_of_zero():
    def bug(x):
        scale = jnp.abs(x).max(-1, keepdims=True).astype(F32) / 448  # born
        scaled = x / scale  # born
        data = jnp.clip(scaled, -448, 448).astype(E4M3)
        return (data.astype(F32) * scale).astype(BF16)

    def twin(x):
        scale = jnp.abs(x).max(-1, keepdims=True).astype(F32) / 448
        scale = jnp.maximum(scale, jnp.finfo(F32).smallest_normal)
        data = jnp.clip(x / scale, -448, 448).astype(E4M3)
        return (data.astype(F32) * scale).astype(BF16)

    x = normal((8, 32), BF16)
    x[3] = 0
    return Pair(bug, twin, unchanged, (x,))


@reported_in("https://github.com/NVIDIA/Model-Optimizer/pull/1397")
def stand_in_for_a_zero_scale_is_nan():
    def through_fp8(blocks, largest):
        scales = jnp.abs(blocks).max(-1, keepdims=True).astype(F32)
        unit, safe = scales.max() / 448, jnp.where(scales == 0, 1, scales)
        stored = largest(safe / unit).astype(E4M3)  # born
        return (blocks / safe * stored.astype(F32) * unit).astype(BF16)

    blocks = normal((16, 16), BF16, 0.02)
    blocks[5] = 0
    return Pair(
        lambda blocks: through_fp8(blocks, unchanged),
        lambda blocks: through_fp8(blocks, lambda x: jnp.minimum(x, 448)),
        unchanged,
        (blocks,),
    )


@reported_in("https://github.com/uxlfoundation/oneDNN/pull/5626")
def scale_rounded_down_overflows():
    def bug(x):
        largest = jnp.abs(x).max(-1, keepdims=True).astype(F32)
        scale = jnp.exp2(jnp.floor(jnp.log2(largest)) - 8)
        data = (x / scale).astype(E4M3)  # born
        return (data.astype(F32) * scale).astype(BF16)

    def twin(x):
        largest = jnp.abs(x).max(-1, keepdims=True).astype(F32)
        scale = jnp.exp2(jnp.floor(jnp.log2(largest)) - 8)
        data = jnp.clip(x / scale, -448, 448).astype(E4M3)
        return (data.astype(F32) * scale).astype(BF16)

    return Pair(bug, twin, unchanged, (normal((32, 32), BF16),))


@reported_in("https://github.com/ml-explore/mlx/pull/4353")
def scale_rounded_to_nearest_clips():
    def through_fp8(x, rounded):
        largest = jnp.abs(x).max(-1, keepdims=True).astype(F32)
        scale = jnp.exp2(rounded(jnp.log2(largest / 448)))  # born
        clipped = jnp.clip(x / scale, -448, 448)  # born
        data = clipped.astype(E4M3)
        return (data.astype(F32) * scale).astype(BF16)

    return Pair(
        lambda x: through_fp8(x, jnp.round),
        lambda x: through_fp8(x, jnp.ceil),
        unchanged,
        (uniform((8, 32), BF16, 0.8, 1.2),),
    )


@reported_in("https://github.com/llvm/torch-mlir/pull/4616")
def product_overflows_before_its_scales():
    def bug(a, b, scale):
        product = jnp.matmul(a, b, preferred_element_type=F32)
        narrow = product.astype(F16)  # born
        return (narrow * scale).astype(F16)

    def twin(a, b, scale):
        return (jnp.matmul(a, b, preferred_element_type=F32) * scale).astype(F16)

    args = normal((4, 128), E4M3, 100), normal((128, 4), E4M3, 100, seed=1), np.float32(1e-4)
    return Pair(bug, twin, lambda a, b, scale: a @ b * scale, args)


@reported_in("https://github.com/huggingface/text-generation-inference/pull/2628")
def cache_without_a_scale_saturates():
    def bug(values, weights):
        clipped = jnp.clip(values, -448, 448)  # born
        cached = clipped.astype(E4M3)  # born
        return weights @ cached.astype(BF16)

    def twin(values, weights):
        calibrated = 8.0
        cached = jnp.clip(values / calibrated, -448, 448).astype(E4M3)
        return weights @ cached.astype(BF16) * calibrated

    args = normal((16, 16), BF16, 600), softmax(normal((4, 16), F32, 2), -1).astype(BF16)
    return Pair(bug, twin, lambda values, weights: weights @ values, args)


@reported_in("https://github.com/NVIDIA/Model-Optimizer/pull/381")
def scale_of_a_small_tensor_overflows_fp16():
    def through_fp8(x, dtype):
        scale = 448 / jnp.abs(x).max().astype(dtype)  # born
        data = jnp.clip(x * scale, -448, 448).astype(E4M3)
        return (data.astype(F32) / scale).astype(F16)

    x = normal(256, F16, 1e-3)
    return Pair(lambda x: through_fp8(x, F16), lambda x: through_fp8(x, F32), unchanged, (x,))


@reported_in("https://github.com/ROCm/aiter/pull/5642")
def normalized_probabilities_are_subnormal():
    def bug(scores, values):
        weights = jax.nn.softmax(scores)
        narrow = weights.astype(E4M3)  # born
        return jnp.matmul(narrow, values, preferred_element_type=F32)

    def twin(scores, values):
        narrow = (256 * jax.nn.softmax(scores)).astype(E4M3)
        return jnp.matmul(narrow, values, preferred_element_type=F32) / 256

    args = normal((8, 256), F32, 0.2), normal((256, 8), E4M3, seed=1)
    return Pair(bug, twin, lambda scores, values: softmax(scores, -1) @ values, args)


@reported_in("https://github.com/Dao-AILab/flash-attention/pull/2694")
def stale_maximum_saturates_attention():
    def attention(scores, values, lift):
        stale = scores[:, :16].max(-1, keepdims=True)
        weights = lift * jnp.exp(scores - stale)
        narrow = jnp.minimum(weights, 448).astype(E4M3)  # born
        mixed = jnp.matmul(narrow, values, preferred_element_type=F32)
        return mixed / weights.sum(-1, keepdims=True)

    scores = normal((8, 64), F32, 0.5)
    scores[:, 40] = 3.3
    return Pair(
        lambda scores, values: attention(scores, values, 256.0),
        lambda scores, values: attention(scores, values, 16.0),
        lambda scores, values: softmax(scores, -1) @ values,
        (scores, normal((64, 8), E4M3, seed=1)),
    )


@reported_in("https://github.com/kekzl/imp/issues/1544")
def block_scales_saturate_with_no_global_one():
    def through_fp8(blocks, unit):
        wanted = jnp.abs(blocks).max(-1, keepdims=True).astype(F32) / 6 / unit
        stored = jnp.minimum(wanted, 448).astype(E4M3)  # born
        scale = stored.astype(F32) * unit
        elements = jnp.clip(blocks / scale, -6, 6)  # born
        return (elements * scale).astype(BF16)

    blocks = normal((8, 16), BF16, 100)
    blocks[2, 3] = 15000
    return Pair(
        lambda blocks: through_fp8(blocks, 1.0),
        lambda blocks: through_fp8(blocks, jnp.abs(blocks).max().astype(F32) / (6 * 448)),
        unchanged,
        (blocks,),
    )


@reported_in("https://github.com/vllm-project/vllm/pull/2279")
def e5m2_without_a_scale_underflows():
    def gradient_with(through_fp8):
        boundary = jax.custom_vjp(lambda y: y)
        boundary.defvjp(lambda y: (y, None), lambda _, dy: (through_fp8(dy),))
        return jax.grad(lambda w, x, dy: (boundary(x @ w).astype(F32) * dy).sum())

    def unscaled(dy):
        data = jnp.clip(dy, -57344, 57344).astype(E5M2)  # born
        return data.astype(BF16)

    def scaled(dy):
        scale = jnp.abs(dy).max().astype(F32) / 57344
        data = jnp.clip(dy / scale, -57344, 57344).astype(E5M2)
        return (data.astype(F32) * scale).astype(BF16)

    args = normal((8, 8), BF16), normal((32, 8), BF16, seed=1), normal((32, 8), F32, 4e-6, seed=2)
    return Pair(*map(gradient_with, (unscaled, scaled)), lambda w, x, dy: x.T @ dy, args)
