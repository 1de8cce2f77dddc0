"""Cross-entropy in FP32."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxprec.errors import InputError
from jaxprec.ops.indices import as_indices


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """The FP32 loss at each position, in nats.

    A negative label gives zero loss and zero gradient. A label past the last class makes that
    position's loss and gradient NaN.
    """
    logits, given = jnp.asarray(logits), jnp.asarray(labels)
    fits = logits.ndim and given.shape == logits.shape[:-1]
    if not (fits and jnp.issubdtype(given.dtype, jnp.integer)):
        raise InputError(
            f"Logits of shape {logits.shape} need a last axis of classes, and integer labels of "
            f"shape {logits.shape[:-1]}, not {given.dtype} of shape {given.shape}."
        )
    labels = as_indices("labels", labels)[..., None]
    # In BF16, ln 100 would be 4.594 instead of 4.605.
    wide = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32
    loss = _loss(jnp.where(labels >= 0, logits.astype(wide), 0), labels)
    return jnp.where(labels >= 0, loss, 0)[..., 0]


def loss_and_slopes(
    logits: Float[Array, "tokens classes"],
    labels: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
) -> tuple[Float[Array, " tokens"], Float[Array, "tokens classes"]]:
    """`cross_entropy` of FP32 logits, and the gradient of its weighted sum."""
    labels, weights = labels[:, None], weights[:, None]
    chosen, peak, own, others = _split(logits, labels)
    rest = others.sum(-1, keepdims=True)
    loss, factor = _from_sums(own, rest), weights / (rest + jnp.exp(own))
    # The exponentials are made again. XLA would otherwise write them all, and read them back.
    peak, rest = lax.optimization_barrier((peak, rest))
    slopes = jnp.where(chosen, -rest, jnp.exp(logits - peak)) * factor
    return jnp.where(labels >= 0, loss, 0)[:, 0], jnp.where(labels >= 0, slopes, 0)


def _split(logits: Array, labels: Array) -> tuple[Array, Array, Array, Array]:
    """Which logit is the label's, and the largest. Less that: its own, and the others' powers."""
    chosen = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == labels
    peak = lax.stop_gradient(logits).max(-1, keepdims=True, initial=-jnp.inf)
    own = jnp.where(chosen, logits, 0).sum(-1, keepdims=True) - peak
    own = jnp.where(labels < logits.shape[-1], own, jnp.nan)
    return chosen, peak, own, jnp.exp(jnp.where(chosen, -jnp.inf, logits - peak))


def _from_sums(own: Array, rest: Array) -> Array:
    # Not log-sum-exp less the label's logit, which rounds a loss below 1e-7 of a logit to zero.
    return jnp.log1p(rest + jnp.expm1(own)) - own


@jax.custom_jvp
def _loss(logits: Array, labels: Array) -> Array:
    *_, own, others = _split(logits, labels)
    return _from_sums(own, others.sum(-1, keepdims=True))


@_loss.defjvp
def _loss_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    chosen, _, own, others = _split(*primals)
    rest = others.sum(-1, keepdims=True)
    # The label's slope is minus the others' probability: its own, less 1, would cancel.
    slopes = jnp.where(chosen, -rest, others) * (1 / (rest + jnp.exp(own)))
    return _from_sums(own, rest), (slopes * tangents[0]).sum(-1, keepdims=True)
