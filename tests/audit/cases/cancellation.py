"""Small differences of large numbers, values that saturate, and ties."""

import jax
import jax.numpy as jnp
import numpy as np
from audit.cases.case import BF16, F16, F32, Pair, normal, reported_in, uniform
from jax import lax
from scipy.special import expit, softmax


@reported_in("https://github.com/open-mmlab/mmcv/issues/1488")
def focal_loss_of_a_confident_mistake():
    def bug(logits):
        chance = jax.nn.sigmoid(logits)  # born
        surprise = -jnp.log(1 - chance)  # born
        return 0.75 * chance**2 * surprise

    def twin(logits):
        wide = logits.astype(F32)
        return (0.75 * jax.nn.sigmoid(wide) ** 2 * jax.nn.softplus(wide)).astype(F16)

    logits = np.linspace(-5, 9.4, 32).astype(F16)
    return Pair(bug, twin, lambda x: 0.75 * expit(x) ** 2 * np.logaddexp(x, 0), (logits,))


@reported_in("https://github.com/fastino-ai/GLiNER2/pull/155")
def clamp_below_one_does_nothing():
    def any_of(chances):
        clamped = jnp.minimum(chances, 1 - 1e-6)  # born
        none = jnp.log1p(-clamped).astype(F32).sum(-1)
        return (1 - jnp.exp(none)).sum()

    def exact(chances):
        rest = 1 - np.minimum(chances, 1 - 1e-6)
        return rest.prod(-1, keepdims=True) / rest * (chances < 1)

    chances = uniform((8, 4), BF16, 0, 0.6)
    chances[0, 0] = 1
    return Pair(jax.grad(any_of), jax.grad(lambda x: any_of(x.astype(F32))), exact, (chances,))


@reported_in("https://github.com/ggozad/haiku.rag/pull/529")
def relevant_documents_all_score_one():
    def bug(logits):
        scores = jax.nn.sigmoid(logits)  # born
        return jnp.argsort(-scores)

    def twin(logits):
        return jnp.argsort(-jax.nn.sigmoid(logits.astype(F32)))

    logits = np.random.default_rng(0).permutation(np.arange(4, 12, 0.25)).astype(BF16)
    return Pair(bug, twin, lambda x: np.argsort(-x), (logits,), is_discrete=True)


@reported_in("https://github.com/linkedin/Liger-Kernel/pull/1329")
def true_class_gradient_cancels_after_rounding():
    def gradient_with(backward):
        @jax.custom_vjp
        def loss(logits, targets):
            return -(jax.nn.log_softmax(logits.astype(F32)) * targets).sum()

        loss.defvjp(lambda *x: (loss(*x), x), lambda x, dy: (backward(*x, dy), None))
        return jax.grad(loss)

    def in_place(logits, targets, dy):
        buffer = jax.nn.softmax(logits.astype(F32)).astype(BF16)  # born
        difference = buffer.astype(F32) - targets
        return (dy * difference).astype(BF16)

    def once(logits, targets, dy):
        return (dy * (jax.nn.softmax(logits.astype(F32)) - targets)).astype(BF16)

    targets = np.eye(8, 32, dtype=F32)
    logits = (normal((8, 32), F32, 0.5) + 10.5 * targets).astype(BF16)
    programs = map(gradient_with, (in_place, once))
    return Pair(*programs, lambda x, targets: softmax(x, -1) - targets, (logits, targets))


@reported_in("https://github.com/marin-community/marin/pull/8217")
def forward_and_backward_logits_disagree():
    def wide(hidden, head):
        return jnp.matmul(hidden, head, preferred_element_type=F32)

    def narrow(hidden, head):
        return (hidden @ head).astype(F32)  # born

    def gradient_with(logits_of):
        def forward(hidden, head):
            normalizer = jax.nn.logsumexp(logits_of(hidden, head), -1, keepdims=True)
            return normalizer.sum(), (hidden, head, normalizer)

        def backward(saved, dy):
            hidden, head, normalizer = saved
            chances = jnp.exp(wide(hidden, head) - normalizer)
            return (dy * chances @ head.T.astype(F32)).astype(BF16), None

        loss = jax.custom_vjp(lambda *x: forward(*x)[0])
        loss.defvjp(forward, backward)
        return jax.grad(loss)

    args = normal((16, 16), BF16, 16), normal((16, 32), BF16, seed=1)
    return Pair(*map(gradient_with, (narrow, wide)), lambda x, w: softmax(x @ w, -1) @ w.T, args)


@reported_in("https://github.com/OpenRLHF/OpenRLHF/pull/1334")
def groups_baseline_is_rounded():
    def bug(rewards):
        baseline = rewards.mean(-1, keepdims=True)  # born
        centred = rewards - baseline
        return centred / (rewards.astype(F32).std(-1, keepdims=True) + 1e-9)

    def twin(rewards):
        wide = rewards.astype(F32)
        return (wide - wide.mean(-1, keepdims=True)) / (wide.std(-1, keepdims=True) + 1e-9)

    rewards = (1 + (np.eye(4) + np.eye(4, k=1)) / 128).astype(BF16)
    return Pair(bug, twin, lambda r: (r - r.mean(1)[:, None]) / r.std(1)[:, None], (rewards,))


@reported_in("https://github.com/pytorch/pytorch/issues/136748")
def distances_by_a_matmul_cancel():
    def bug(a, b):
        lengths = (a * a).sum(-1)[:, None] + (b * b).sum(-1)  # born
        squared = lengths - 2 * a @ b.T  # born
        return jnp.sqrt(jnp.maximum(squared, 0))

    def twin(a, b):
        differences = a[:, None] - b
        return jnp.linalg.norm(differences.astype(F32), axis=-1).astype(F16)

    args = tuple(normal((8, 16), F16, 0.1, 8, seed) for seed in (0, 1))
    return Pair(bug, twin, lambda a, b: np.linalg.norm(a[:, None] - b, axis=-1), args)


@reported_in("https://github.com/huggingface/diffusers/pull/4254")
def last_noise_level_is_zero():
    def bug(betas, residual):
        kept = jnp.cumprod(1 - betas)
        stored = kept.astype(BF16)  # born
        sigmas = jnp.sqrt((1 - stored) / stored)
        return residual / sigmas[:, None]

    def twin(betas, residual):
        kept = jnp.cumprod(1 - betas)
        sigmas = jnp.sqrt((1 - kept) / kept)
        return (residual / sigmas[:, None]).astype(BF16)

    args = np.linspace(0.00085, 0.012, 32, dtype=F32), normal((32, 4), BF16)
    return Pair(bug, twin, lambda b, r: r / np.sqrt(1 / np.cumprod(1 - b) - 1)[:, None], args)


@reported_in("https://github.com/ViperEkura/AstrAI/pull/57")
def routers_probabilities_tie():
    def bug(x, kernel):
        chances = jax.nn.softmax(x.astype(F32) @ kernel)
        narrow = chances.astype(x.dtype)  # born
        return lax.top_k(narrow, 4)[1]

    def twin(x, kernel):
        return lax.top_k(jax.nn.softmax(x.astype(F32) @ kernel), 4)[1]

    args = normal((32, 16), BF16), normal((16, 64), F32, 0.005, seed=1)
    return Pair(bug, twin, lambda x, w: np.argsort(-x @ w)[:, :4], args, is_discrete=True)


@reported_in("https://github.com/sgl-project/sglang/pull/40149")
def large_balancing_bias_reorders_experts():
    def bug(logits, bias):
        scores = jax.nn.sigmoid(logits.astype(F32))
        narrow = bias.astype(logits.dtype)  # born
        return lax.top_k(scores + narrow.astype(F32), 2)[1]

    def twin(logits, bias):
        return lax.top_k(jax.nn.sigmoid(logits.astype(F32)) + bias, 2)[1]

    args = normal((32, 32), BF16), normal(32, F32, 0.1, 34, seed=1)
    return Pair(bug, twin, lambda x, b: np.argsort(-expit(x) - b)[:, :2], args, is_discrete=True)


@reported_in("https://github.com/huggingface/sentence-transformers/issues/3894")
def similarities_tie():
    def bug(queries, documents):
        similarity = queries @ documents.T  # born
        return similarity.argmax(-1)

    def twin(queries, documents):
        return jnp.matmul(queries, documents.T, preferred_element_type=F32).argmax(-1)

    vectors = normal((96, 32), F32, 0.1, 1)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(BF16)
    args = vectors[:32], vectors[32:]
    return Pair(bug, twin, lambda q, d: (q @ d.T).argmax(-1), args, is_discrete=True)


@reported_in("https://github.com/vllm-project/speculators/pull/788")
def distillations_gradient_is_rounding_noise():
    def divergence(student, teacher):
        wanted = jax.nn.softmax(teacher)  # born
        given = jax.nn.log_softmax(student)  # born
        return -(wanted * given).astype(F32).sum()

    teacher = normal((8, 64), BF16, 0.5)
    student = (teacher.astype(F32) + normal((8, 64), F32, 0.02, seed=1)).astype(BF16)
    return Pair(
        jax.grad(divergence),
        jax.grad(lambda student, teacher: divergence(student.astype(F32), teacher.astype(F32))),
        lambda student, teacher: softmax(student, -1) - softmax(teacher, -1),
        (student, teacher),
    )
