"""Long sums and products, in loops, in gradients and across devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from audit.cases.case import BF16, F16, F32, Pair, normal, reported_in, uniform
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy.special import softmax


def on_each_of_eight(fn):
    mesh = Mesh(np.array(jax.devices()[:8]), ("data",))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P("data"))


@reported_in("https://github.com/jax-ml/ml_dtypes/issues/63")
def mean_of_activations_stops_growing():
    def bug(rows):
        def add(total, row):
            return total + row, None  # born

        total, _ = lax.scan(add, jnp.zeros(4, BF16), rows)
        return total / len(rows)

    def twin(rows):
        total, _ = lax.scan(lambda t, row: (t + row.astype(F32), None), jnp.zeros(4), rows)
        return (total / len(rows)).astype(BF16)

    return Pair(bug, twin, lambda rows: rows.mean(0), (uniform((1024, 4), BF16),))


@reported_in("https://github.com/karpathy/llm.c/pull/476")
def norms_weight_gradient_adds_row_by_row():
    def gradient_with(add_rows):
        scale = jax.custom_vjp(lambda weight, x: x * weight)
        scale.defvjp(lambda w, x: (x * w, (w, x)), lambda s, dy: (add_rows(dy * s[1]), dy * s[0]))
        return jax.grad(lambda w, x: jnp.square(scale(w, x).astype(F32)).sum() / 2)

    def narrow(rows):
        def add(at, total):
            return total + rows[at]  # born

        return lax.fori_loop(0, len(rows), add, jnp.zeros(4, BF16))

    def wide(rows):
        total = lax.fori_loop(0, len(rows), lambda at, t: t + rows[at].astype(F32), jnp.zeros(4))
        return total.astype(BF16)

    args = np.ones(4, BF16), normal((1024, 4), BF16)
    return Pair(gradient_with(narrow), gradient_with(wide), lambda w, x: w * (x**2).sum(0), args)


@reported_in("https://github.com/tenstorrent/tt-metal/pull/53386")
def frequent_tokens_lose_their_gradient():
    def bug(table, ids, direction):
        rows = table[ids]  # born
        return (rows.astype(F32) * direction).sum()

    def twin(table, ids, direction):
        rows = table.astype(F32)[ids].astype(BF16)
        return (rows.astype(F32) * direction).sum()

    ids = np.minimum(np.random.default_rng(0).zipf(2.0, 2048) - 1, 34).astype(np.int32)
    return Pair(
        jax.grad(bug),
        jax.grad(twin),
        lambda _, ids, direction: np.eye(35)[ids].T @ direction,
        (normal((35, 4), BF16), ids, normal((2048, 4), F32, 0.3, 1)),
    )


@reported_in("https://github.com/ROCm/rocm-libraries/pull/5859")
def weight_gradient_adds_up_over_a_scan():
    def bug(kernel, batches):
        narrow = kernel.astype(BF16)

        @jax.checkpoint
        def one(total, x):
            y = x @ narrow  # born
            return total + y.astype(F32).sum(), None

        return lax.scan(one, 0.0, batches)[0]  # born

    def twin(kernel, batches):
        @jax.checkpoint
        def one(total, x):
            y = x @ kernel.astype(BF16)
            return total + y.astype(F32).sum(), None

        return lax.scan(one, 0.0, batches)[0]

    return Pair(
        jax.grad(bug),
        jax.grad(twin),
        lambda _, batches: np.outer(batches.sum((0, 1)), np.ones(4)),
        (normal((4, 4), F32), uniform((768, 2, 4), BF16)),
    )


@reported_in("https://github.com/NVIDIA/Megatron-LM/pull/7182")
def nucleus_is_cut_in_the_wrong_place():
    def bug(sorted_logits):
        chances = jax.nn.softmax(sorted_logits.astype(F32))
        below = jnp.cumsum(chances.astype(BF16), -1)  # born
        return (below.astype(F32) < 0.999).sum(-1)

    def twin(sorted_logits):
        below = jnp.cumsum(jax.nn.softmax(sorted_logits.astype(F32)), -1)
        return (below < 0.999).sum(-1)

    logits = -np.sort(-normal((4, 1024), F32, 3)).astype(BF16)
    return Pair(bug, twin, lambda x: (softmax(x, -1).cumsum(-1) < 0.999).sum(-1), (logits,))


@reported_in("https://github.com/tenstorrent/tt-xla/issues/5332")
def vocoders_phase_outgrows_bf16():
    def bug(pitch):
        turns = jnp.cumsum(pitch.astype(F32) / 2000)
        phase = (2 * jnp.pi * turns).astype(BF16)  # born
        return 0.1 * jnp.sin(phase)

    def twin(pitch):
        turns = jnp.cumsum(pitch.astype(F32) / 2000)
        return 0.1 * jnp.sin(2 * jnp.pi * turns).astype(BF16)

    pitch = uniform(2048, BF16, 180, 220)
    return Pair(bug, twin, lambda f: 0.1 * np.sin(2 * np.pi * f.cumsum() / 2000), (pitch,))


@reported_in("https://github.com/fkodom/yet-another-retnet/pull/25")
def slow_decays_round_to_one():
    def bug(forgetting, values):
        decay = 1 - forgetting  # born
        age = jnp.arange(len(values), dtype=F32)
        weights = decay.astype(F32)[:, None] ** age
        return weights.astype(BF16) @ values

    def twin(forgetting, values):
        decay = 1 - forgetting.astype(F32)
        weights = decay[:, None] ** jnp.arange(len(values), dtype=F32)
        return weights.astype(BF16) @ values

    args = (2.0 ** -np.arange(5, 13)).astype(BF16), uniform((2048, 2), BF16)
    return Pair(bug, twin, lambda f, v: (1 - f)[:, None] ** np.arange(2048) @ v, args)


@reported_in("https://github.com/pytorch/pytorch/pull/59522")
def all_reduce_overflows_before_the_division():
    def bug(gradient):
        total = lax.psum(gradient, "data")  # born
        return total / 8

    def twin(gradient):
        return lax.psum(gradient / 8, "data")

    programs = map(on_each_of_eight, (bug, twin))
    return Pair(*programs, lambda g: np.tile(g.mean(0), (8, 1)), (uniform((8, 16), F16, 8e3, 2e4),))


@reported_in("https://github.com/tenstorrent/tt-metal/issues/36749")
def ring_rounds_at_every_hop():
    def bug(term):
        def hop(_, total):
            arrived = lax.ppermute(total, "data", [(n, (n + 1) % 8) for n in range(8)])
            return arrived + term  # born

        return lax.fori_loop(0, 7, hop, term)

    def twin(term):
        return lax.all_gather(term, "data").astype(F32).sum(0).astype(BF16)

    terms = normal((8, 16), BF16)
    terms[1] = uniform(16, BF16, 300, 900)
    terms[5] = -terms[1]
    return Pair(*map(on_each_of_eight, (bug, twin)), lambda x: np.tile(x.sum(0), (8, 1)), (terms,))


@reported_in("https://github.com/pytorch/pytorch/issues/70901")
def batch_norms_global_count_overflows():
    def bug(means, count):
        total = lax.psum(count, "data")  # born
        weighted = lax.psum(means * count.astype(F32), "data")
        return weighted / total.astype(F32)

    def twin(means, count):
        count = count.astype(F32)
        return lax.psum(means * count, "data") / lax.psum(count, "data")

    return Pair(
        *map(on_each_of_eight, (bug, twin)),
        lambda means, count: np.tile((means * count).sum(0) / count.sum(), (8, 1)),
        (uniform((8, 4), F32), np.full((8, 1), 12544, F16)),
    )


@reported_in("https://github.com/facebookresearch/fairscale/pull/263")
def shards_norms_are_squared_in_fp16():
    def bug(shard):
        own = jnp.linalg.norm(shard.astype(F32)).astype(F16)
        squared = own**2  # born
        norm = jnp.sqrt(lax.psum(squared.astype(F32), "data"))
        return (shard / norm).astype(F16)

    def twin(shard):
        squared = jnp.linalg.norm(shard.astype(F32)) ** 2
        return (shard / jnp.sqrt(lax.psum(squared, "data"))).astype(F16)

    programs = map(on_each_of_eight, (bug, twin))
    return Pair(*programs, lambda g: g / np.linalg.norm(g), (normal((8, 16), F16, 1200),))


@reported_in("https://github.com/pytorch/executorch/pull/20090")
def softmaxs_denominator_stops_at_256():
    def in_a_loop(add, dtype, logits):
        terms = jnp.exp(logits - logits.max())
        _, total = lax.while_loop(
            lambda state: state[0] < len(terms),
            lambda state: (state[0] + 1, add(state[1], terms[state[0]])),
            (0, jnp.zeros((), dtype)),
        )
        return (terms / total).astype(BF16)

    def narrow(total, term):
        return total + term  # born

    return Pair(
        functools.partial(in_a_loop, narrow, BF16),
        functools.partial(in_a_loop, lambda total, term: total + term.astype(F32), F32),
        softmax,
        (normal(768, BF16, 0.1),),
    )
