"""Rows that crowd a few experts, and what applying every expert in place gives for them."""

import jax
import jax.numpy as jnp
import numpy as np

from support import F32, normal


def crowded(devices, tokens, top_k, width, popularity, dtype=F32):
    """Tokens, weights, kernels and choices. Each device's last seven tokens are padding."""
    experts = np.shape(popularity)[-1]
    ranks = np.random.default_rng(0).random((devices, tokens, experts)) + popularity
    chosen = (-ranks).argsort(-1)[..., :top_k].astype(np.int32)
    chosen[:, -7:] = experts
    x, kernels = normal(0, (devices, tokens, width), dtype), normal(1, (experts, width, width))
    return x, normal(2, chosen.shape), kernels, chosen


def in_place(x, weights, kernels, chosen):
    gates = (jax.nn.one_hot(chosen, len(kernels)) * weights[..., None]).sum(2)
    return jnp.einsum(
        "bte,bten->btn", gates, jnp.tanh(jnp.tensordot(x.astype(F32), kernels, (2, 1)))
    )


def rows_by_owner(chosen, experts, owners):
    return np.bincount(chosen.ravel(), minlength=experts + 1)[:-1].reshape(owners, -1).sum(1)
