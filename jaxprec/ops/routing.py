"""Choosing each token's experts, in FP32 whatever the activations' dtype."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxprec.dtypes import require_wide
from jaxprec.ops.recompute import keep_choice
from jaxprec.ops.router_matmul import router_logits
from jaxprec.parallel.explicit import dims_of, with_output
from jaxprec.parallel.tensor import ONE_DEVICE, TensorGroup


class Routing(NamedTuple):
    """Attributes:

    experts: Padding gets the number of experts, which names none.
    load: How many tokens each expert got.
    balance_loss: Each row's sequence balance loss, times its number of tokens, summed. An even
      spread gives 1 a token.
    overflow: The rows for this device's experts that had to wait for a further round.
    rounds: How many rounds it took to send all rows to their experts' devices.
    """

    experts: Int[Array, "B T k"]
    weights: Float[Array, "B T k"]
    load: Int[Array, " experts"]
    balance_loss: Float[Array, ""]
    overflow: Int[Array, ""]
    rounds: Int[Array, ""]


def route(
    x: Float[Array, "B T hidden"],
    kernel: Float[Array, "hidden experts"],
    bias: Float[Array, " experts"],
    real: Bool[Array, "B T"],
    *,
    top_k: int,
    groups: int,
    top_groups: int,
    normalize: bool,
    scale: float,
    force_balance: bool = False,
    sequence_group: TensorGroup = ONE_DEVICE,
) -> Routing:
    """DeepSeek-V3's routing: sigmoid scores, and a bias that moves the choice but no weight."""
    require_wide("A router's balancing bias", bias)

    def run(x: Array, kernel: Array, bias: Array, real: Array) -> Routing:
        scores = jax.nn.sigmoid(router_logits(x, kernel.astype(bias.dtype)))
        ranks = lax.stop_gradient(scores + bias[None, None])
        experts = lax.top_k(_drop_groups(ranks, groups, top_groups), top_k)[1]
        if force_balance:
            experts = jnp.arange(experts.size, dtype=experts.dtype).reshape(experts.shape) % len(
                bias
            )
        weights = jnp.take_along_axis(scores, experts, axis=-1)
        weights = scale * (_normalized(weights) if normalize else weights)
        experts = jnp.where(real[..., None], experts, len(bias))
        row_load = _row_loads(experts, len(bias))
        balance_loss = _balance_loss(scores, keep_choice(sequence_group.sum(row_load)), real)
        load = keep_choice(row_load.sum(0))
        return Routing(experts, weights, load, balance_loss, jnp.int32(0), jnp.int32(1))

    per_token = [*dims_of(x)[:2], ()]
    out = Routing._make([per_token, per_token, [()], [], [], []])
    return with_output(run, out, x, kernel, bias, real)


def routing_of(experts: Int[Array, "B T k"], weights: Float[Array, "B T k"], count: int) -> Routing:
    """For a choice among `count` experts that another router made."""
    load = with_output(lambda experts: _row_loads(experts, count).sum(0, jnp.int32), [()], experts)
    return Routing(experts, weights, keep_choice(load), jnp.float32(0), jnp.int32(0), jnp.int32(1))


def _row_loads(experts: Int[Array, "B T k"], count: int) -> Int[Array, "B experts"]:
    def load(row: Array) -> Array:
        return jnp.zeros(count, jnp.int32).at[row].add(1, mode="drop", wrap_negative_indices=False)

    return jax.vmap(load)(experts)


def _normalized(scores: Array) -> Array:
    # Not `scores / total`: its derivative squares the total, which underflows for tiny scores.
    return scores * jnp.exp(-jnp.log(scores.sum(-1, keepdims=True) + 1e-20))


def _drop_groups(ranks: Array, groups: int, top_groups: int) -> Array:
    """Keep the groups whose two best experts add up to the most."""
    if top_groups == groups:
        return ranks
    grouped = ranks.reshape(*ranks.shape[:-1], groups, -1)
    # Each `top_k` would be a whole sort.
    limits = jnp.array(-jnp.inf, ranks.dtype), jnp.array(-jnp.inf, ranks.dtype)
    pairs = grouped, jnp.full_like(grouped, -jnp.inf)
    best, second = lax.reduce(pairs, limits, _two_best, [grouped.ndim - 1])
    own, other = (best + second)[..., :, None], (best + second)[..., None, :]
    is_earlier = lax.broadcast_to_rank(jnp.tri(groups, k=-1, dtype=bool), grouped.ndim)
    kept = jnp.where(is_earlier, other >= own, other > own).sum(-1) < top_groups
    # Not zero: a bias can make a kept expert's rank negative.
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranks.shape)


def _two_best(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    return lax.max(a[0], b[0]), lax.max(lax.min(a[0], b[0]), lax.max(a[1], b[1]))


def _balance_loss(scores: Array, row_load: Array, real: Array) -> Array:
    load = row_load.astype(scores.dtype)
    over_even = load * load.shape[-1] / jnp.maximum(load.sum(-1, keepdims=True), 1)
    return (over_even * jnp.where(real[..., None], _normalized(scores), 0).sum(1)).sum()


def rebalanced(bias: Float[Array, " experts"], load: Int[Array, " experts"], rate: float) -> Array:
    """The bias after a step: lower for the experts with more than the mean load, else higher."""
    load = load.astype(bias.dtype)
    return bias + rate * jnp.sign(load.mean() - load)
