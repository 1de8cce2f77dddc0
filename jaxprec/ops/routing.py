"""Choosing each token's experts, in FP32 whatever the activations' dtype."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxprec.dtypes import require_wide
from jaxprec.ops.recompute import keep_choice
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
    tp_group: TensorGroup = ONE_DEVICE,
) -> Routing:
    """DeepSeek-V3's routing: sigmoid scores, and a bias that moves the choice but no weight."""
    require_wide("A router's balancing bias", bias)

    def run(x: Array, kernel: Array, bias: Array, real: Array) -> Routing:
        logits = jnp.matmul(x.astype(bias.dtype), kernel.astype(bias.dtype), precision="highest")
        scores = jax.nn.sigmoid(logits)
        ranks = lax.stop_gradient(scores + bias[None, None])
        experts = lax.top_k(_drop_groups(ranks, groups, top_groups), top_k)[1]
        if force_balance:
            experts = jnp.arange(experts.size, dtype=experts.dtype).reshape(experts.shape) % len(
                bias
            )
        weights = jnp.take_along_axis(scores, experts, axis=-1)
        weights = scale * (_normalized(weights) if normalize else weights)
        experts = jnp.where(real[..., None], experts, len(bias))
        row_load = jax.nn.one_hot(experts, len(bias), dtype=jnp.int32).sum((1, 2), jnp.int32)
        balance_loss = _balance_loss(scores, keep_choice(tp_group.sum(row_load)), real)
        load = keep_choice(row_load.sum(0))
        return Routing(experts, weights, load, balance_loss, jnp.int32(0), jnp.int32(1))

    per_token = [*dims_of(x)[:2], ()]
    out = Routing._make([per_token, per_token, [()], [], [], []])
    return with_output(run, out, x, kernel, bias, real)


def routing_of(experts: Int[Array, "B T k"], weights: Float[Array, "B T k"], count: int) -> Routing:
    """For a choice among `count` experts that another router made."""
    load = jax.nn.one_hot(experts, count, dtype=jnp.int32).sum((0, 1, 2), jnp.int32)
    return Routing(experts, weights, keep_choice(load), jnp.float32(0), jnp.int32(0), jnp.int32(1))


def _normalized(scores: Array) -> Array:
    # Not `scores / total`: its derivative squares the total, which underflows for tiny scores.
    return scores * jnp.exp(-jnp.log(scores.sum(-1, keepdims=True) + 1e-20))


def _drop_groups(ranks: Array, groups: int, top_groups: int) -> Array:
    """Keep the groups whose two best experts add up to the most."""
    if top_groups == groups:
        return ranks
    grouped = ranks.reshape(*ranks.shape[:-1], groups, -1)
    best = lax.top_k(lax.top_k(grouped, 2)[0].sum(-1), top_groups)[1]
    kept = jax.nn.one_hot(best, groups, dtype=bool).any(-2)
    # Not zero: a bias can make a kept expert's rank negative.
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranks.shape)


def _balance_loss(scores: Array, row_load: Array, real: Array) -> Array:
    load = row_load.astype(scores.dtype)
    over_even = load * load.shape[-1] / jnp.maximum(load.sum(-1, keepdims=True), 1)
    return (over_even * jnp.where(real[..., None], _normalized(scores), 0).sum(1)).sum()


def rebalanced(bias: Float[Array, " experts"], load: Int[Array, " experts"], rate: float) -> Array:
    """The bias after a step: lower for the experts with more than the mean load, else higher."""
    load = load.astype(bias.dtype)
    return bias + rate * jnp.sign(load.mean() - load)
