"""Flax NNX modules. Those with a Flax namesake subclass it, and share its parameters."""

from jaxprec.nn.attention import AttentionCore
from jaxprec.nn.embed import Embed
from jaxprec.nn.general import Einsum, LinearGeneral
from jaxprec.nn.grouped_linear import GroupedLinear
from jaxprec.nn.linear import Linear
from jaxprec.nn.norm import LayerNorm, RMSNorm
from jaxprec.nn.norm_linear import NormLinear
from jaxprec.nn.stack import Stack

__all__ = [
    "AttentionCore",
    "Einsum",
    "Embed",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "NormLinear",
    "RMSNorm",
    "Stack",
]
