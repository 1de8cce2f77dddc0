"""Flax NNX modules. Those with a Flax namesake subclass it, and share its parameters."""

from jaxprec.matmul import Weight
from jaxprec.nn.attention import AttentionCore
from jaxprec.nn.embed import Embed
from jaxprec.nn.general import Einsum, LinearGeneral
from jaxprec.nn.grouped_linear import GroupedLinear
from jaxprec.nn.linear import Linear
from jaxprec.nn.norm import LayerNorm, RMSNorm
from jaxprec.nn.norm_linear import NormLinear
from jaxprec.nn.routed_experts import RoutedExperts
from jaxprec.nn.stack import Stack
from jaxprec.parallel.context import ContextGroup
from jaxprec.parallel.declarations import ColumnParallel, ExpertParallel, GatheredOnce, RowParallel
from jaxprec.parallel.tensor import TensorGroup

__all__ = [
    "AttentionCore",
    "ColumnParallel",
    "ContextGroup",
    "Einsum",
    "Embed",
    "ExpertParallel",
    "GatheredOnce",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "NormLinear",
    "RMSNorm",
    "RoutedExperts",
    "RowParallel",
    "Stack",
    "TensorGroup",
    "Weight",
]
