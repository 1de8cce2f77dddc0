"""What overflows or underflows in FP16."""

import jax
import jax.numpy as jnp
import numpy as np
from audit.cases.case import BF16, F16, F32, Pair, normal, reported_in, uniform
from jax import lax
from scipy.special import logsumexp, softmax


@reported_in("https://github.com/nntrainer/nntrainer/issues/3935")
def rms_norms_sum_of_squares_overflows():
    def bug(x, scale):
        squares = (x * x).sum(-1, keepdims=True)  # born
        inverse = lax.rsqrt(squares / x.shape[-1] + 1e-5)
        return x * inverse * scale

    def twin(x, scale):
        inverse = lax.rsqrt(jnp.square(x.astype(F32)).mean(-1, keepdims=True) + 1e-5)
        return (x * inverse).astype(F16) * scale

    args = normal((4, 256), F16, 20), uniform(256, F16, 0.5, 1.5)
    return Pair(bug, twin, lambda x, s: s * x / np.sqrt((x**2).mean(-1, keepdims=True)), args)


@reported_in("https://github.com/PaddlePaddle/Paddle/pull/74070")
def sum_of_token_losses_overflows():
    def bug(losses, labels):
        kept = jnp.where(labels >= 0, losses, 0)
        total = kept.sum()  # born
        return (total.astype(F32) / (labels >= 0).sum()).astype(F16)

    def twin(losses, labels):
        total = jnp.where(labels >= 0, losses, 0).sum(dtype=F32)
        return (total / (labels >= 0).sum()).astype(F16)

    args = uniform(8192, F16, 9, 12), np.arange(8192, dtype=np.int32) % 10 - 1
    return Pair(bug, twin, lambda losses, labels: losses[labels >= 0].mean(), args)


@reported_in("https://github.com/pytorch/vision/pull/3383")
def areas_of_boxes_overflow():
    def bug(a, b):
        shared = jnp.minimum(a, b)
        areas = [sides[:, 0] * sides[:, 1] for sides in (a, b, shared)]  # born
        union = areas[0] + areas[1] - areas[2]
        return areas[2] / union

    def twin(a, b):
        shared = jnp.minimum(a, b)
        areas = [sides[:, 0].astype(F32) * sides[:, 1] for sides in (a, b, shared)]
        return (areas[2] / (areas[0] + areas[1] - areas[2])).astype(F16)

    def exact(a, b):
        shared = np.minimum(a, b).prod(1)
        return shared / (a.prod(1) + b.prod(1) - shared)

    return Pair(bug, twin, exact, tuple(uniform((16, 2), F16, 50, 600, seed) for seed in (0, 1)))


@reported_in("https://github.com/facebookresearch/fairseq/issues/2235")
def gelus_cube_spoils_only_the_gradient():
    @jax.checkpoint
    def gelu(x):
        cube = x**3  # born
        gate = jnp.tanh(0.7978846 * (x + 0.044715 * cube))
        return 0.5 * x * (1 + gate)

    def exact(x):
        gate = np.tanh(0.7978846 * (x + 0.044715 * x**3))
        return 0.5 * (1 + gate + x * (1 - gate**2) * 0.7978846 * (1 + 3 * 0.044715 * x**2))

    x = normal(64, F16, 2)
    x[:2] = 300, -280
    return Pair(
        jax.grad(lambda x: gelu(x).astype(F32).sum()),
        jax.grad(lambda x: gelu(x.astype(F32)).astype(F16).astype(F32).sum()),
        exact,
        (x,),
    )


@reported_in("https://github.com/apple/coremltools/pull/2725")
def softplus_overflows_past_eleven():
    def bug(x):
        grown = jnp.exp(x)  # born
        return jnp.log1p(grown)

    def twin(x):
        return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))

    return Pair(bug, twin, lambda x: np.logaddexp(x, 0), (normal(64, F16, 8),))


def _padded_attention():
    """Scores near -20, a causal mask whose first rows are padding, and the result in FP64."""
    is_real = np.arange(8) >= 2
    mask = np.tril(np.ones((8, 8), bool)) & is_real

    def exact(scores, mask, is_real):
        return softmax(np.where(mask, scores, -1e30), -1) * is_real[:, None]

    return exact, (normal((8, 8), F16, 1, -22), mask, is_real)


@reported_in("https://github.com/google/flax/pull/1527")
def masks_constant_is_infinite_in_fp16():
    def bug(scores, mask, is_real):
        bias = jnp.where(mask, 0.0, -1e10).astype(scores.dtype)  # born
        weights = jax.nn.softmax(scores.astype(F32) + bias.astype(F32))
        return (weights * is_real[:, None]).astype(F16)

    def twin(scores, mask, is_real):
        bias = jnp.where(mask, 0.0, float(jnp.finfo(F16).min)).astype(scores.dtype)
        weights = jax.nn.softmax(scores.astype(F32) + bias.astype(F32))
        return (weights * is_real[:, None]).astype(F16)

    return Pair(bug, twin, *_padded_attention())


@reported_in("https://github.com/huggingface/transformers/pull/17306")
def lowest_number_plus_a_score_overflows():
    def bug(scores, mask, is_real):
        bias = jnp.where(mask, 0, jnp.finfo(F16).min)
        masked = scores + bias  # born
        weights = jax.nn.softmax(masked.astype(F32))
        return (weights * is_real[:, None]).astype(F16)

    def twin(scores, mask, is_real):
        bias = jnp.where(mask, 0, jnp.finfo(F16).min)
        masked = jnp.maximum(scores + bias, jnp.finfo(F16).min)
        weights = jax.nn.softmax(masked.astype(F32))
        return (weights * is_real[:, None]).astype(F16)

    return Pair(bug, twin, *_padded_attention())


@reported_in("https://github.com/cactus-compute/cactus/issues/503")
def residual_stream_outgrows_fp16():
    def model(stream, gains):
        def normed(x):
            wide = x.astype(F32)
            return (wide * lax.rsqrt(jnp.square(wide).mean())).astype(x.dtype)

        def layer(stream, gain):
            branch = normed(stream) * gain.astype(stream.dtype)
            return stream + branch, None  # born

        return normed(lax.scan(layer, stream, gains)[0])

    def exact(stream, gains):
        for gain in gains:
            stream = stream + gain * stream / np.sqrt((stream**2).mean())
        return stream / np.sqrt((stream**2).mean())

    args = normal(16, F16), uniform((12, 16), F16, 3000, 5000)
    return Pair(model, lambda stream, gains: model(stream.astype(BF16), gains), exact, args)


@reported_in("https://github.com/pytorch/pytorch/issues/32137")
def normalizes_epsilon_is_zero_in_fp16():
    def bug(x):
        length = jnp.linalg.norm(x.astype(F32), axis=-1, keepdims=True).astype(F16)
        safe = jnp.maximum(length, 1e-12)  # born
        return x / safe

    def twin(x):
        length = jnp.linalg.norm(x.astype(F32), axis=-1, keepdims=True).astype(F16)
        return x / jnp.maximum(length, 1e-4)

    x = normal((8, 16), F16)
    x[-1] = 0
    return Pair(bug, twin, lambda x: x / np.linalg.norm(x, axis=1)[:, None].clip(1e-12), (x,))


@reported_in("https://github.com/apple/coreai-torch/pull/54")
def large_running_variance_silences_a_channel():
    def bug(x, variance):
        narrow = variance.astype(x.dtype)  # born
        inverse = lax.rsqrt(narrow + 1e-5)
        return x * inverse

    def twin(x, variance):
        return (x.astype(F32) * lax.rsqrt(variance + 1e-5)).astype(x.dtype)

    variance = np.geomspace(1, 1e6, 8).astype(F32)
    x = (normal((16, 8), F32) * np.sqrt(variance)).astype(F16)
    return Pair(bug, twin, lambda x, variance: x / np.sqrt(variance + 1e-5), (x, variance))


@reported_in("https://github.com/apple/coreai-torch/pull/22")
def log_sum_exp_without_a_shift():
    def bug(x):
        total = jnp.exp(x).sum(-1)  # born
        return jnp.log(total)

    def twin(x):
        top = x.max(-1)
        return top + jnp.log(jnp.exp(x - top[:, None]).sum(-1))

    return Pair(bug, twin, lambda x: logsumexp(x, -1), (normal((4, 64), F16, 1, 8),))


@reported_in("https://github.com/adobe-research/convmelspec/pull/3")
def spectrograms_power_overflows():
    def decibels(frames, basis, gain):
        parts = jnp.einsum("ft,ptk->pfk", frames * gain, basis)
        power = parts[0] ** 2 + parts[1] ** 2  # born
        return 10 * jnp.log10(power.astype(F32) / gain**2)

    angles = 2 * np.pi * np.outer(np.arange(1024), np.arange(6, 10)) / 1024
    frames = np.sin(2 * np.pi * np.outer([7.3, 8.4], np.arange(1024)) / 1024).astype(F16)
    return Pair(
        lambda frames, basis: decibels(frames, basis, 1.0),
        lambda frames, basis: decibels(frames, basis, 1 / 32),
        lambda frames, basis: 10 * np.log10(((frames @ basis) ** 2).sum(0)),
        (frames, np.stack([np.cos(angles), np.sin(angles)]).astype(F16)),
    )


@reported_in("https://github.com/ultralytics/yolov5/issues/2376")
def one_plus_epsilon_is_one():
    def bug(overlap, aspect):
        denominator = (1 + 1e-4) - overlap + aspect  # born
        weight = aspect / denominator
        return overlap - weight * aspect

    def twin(overlap, aspect):
        weight = aspect / ((1 - overlap + aspect) + 1e-4)
        return overlap - weight * aspect

    overlap, aspect = uniform(16, F16, 0.3, 0.9), uniform(16, F16, 0, 0.1, seed=1)
    overlap[0], aspect[0] = 1, 0
    return Pair(bug, twin, lambda iou, v: iou - v**2 / (1 - iou + v + 1e-4), (overlap, aspect))


@reported_in("https://github.com/tensorflow/tensorflow/pull/30230")
def bessels_correction_is_infinity_over_infinity():
    def bug(variance, count):
        n = count.astype(variance.dtype)  # born
        correction = n / (n - 1)
        return variance * correction

    def twin(variance, count):
        return variance * (count / (count - 1)).astype(variance.dtype)

    args = uniform(8, F16, 0.5, 2), np.int32(32 * 56 * 56)
    return Pair(bug, twin, lambda variance, n: variance * n / (n - 1), args)


@reported_in("https://github.com/meta-pytorch/attention-gym/pull/464")
def recurrent_state_is_staged_in_fp16():
    def chunks(state, queries):
        def chunk(state, query):
            staged = state.astype(query.dtype)  # born
            output = jnp.matmul(query, staged, preferred_element_type=F32)
            return 0.5 * state, output.astype(query.dtype)

        return lax.scan(chunk, state, queries)[1]

    return Pair(
        chunks,
        lambda state, queries: chunks(state, queries.astype(BF16)),
        lambda state, queries: 0.5 ** np.arange(4)[:, None, None] * (queries @ state),
        (normal((8, 8), F32, 4e4), normal((4, 2, 8), F16, 0.01)),
    )
