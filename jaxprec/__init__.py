"""Mixed-precision training for JAX and Flax that you can check."""

from jaxprec import linen, mxfp8, nn, optim
from jaxprec.convert import apply_policy
from jaxprec.errors import JaxprecError
from jaxprec.ops.experts import grouped_dot
from jaxprec.ops.kernels import use_kernels
from jaxprec.ops.loss import cross_entropy
from jaxprec.ops.rope import Llama3Scaling, RopeTable, YarnScaling, apply_rope, rope_table
from jaxprec.ops.scatter import gather, segment_mean, segment_sum
from jaxprec.policy import Policy

__version__ = "0.1.0"

__all__ = [
    "JaxprecError",
    "Llama3Scaling",
    "Policy",
    "RopeTable",
    "YarnScaling",
    "apply_policy",
    "apply_rope",
    "cross_entropy",
    "gather",
    "grouped_dot",
    "linen",
    "mxfp8",
    "nn",
    "optim",
    "rope_table",
    "segment_mean",
    "segment_sum",
    "use_kernels",
]
