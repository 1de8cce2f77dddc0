"""Flax Linen modules, and `apply_policy` for any other. Each subclasses its Flax namesake."""

from jaxprec.linen.convert import apply_policy, describe_policy
from jaxprec.linen.layers import Dense, DenseGeneral, Einsum, Embed, LayerNorm, RMSNorm

__all__ = [
    "Dense",
    "DenseGeneral",
    "Einsum",
    "Embed",
    "LayerNorm",
    "RMSNorm",
    "apply_policy",
    "describe_policy",
]
