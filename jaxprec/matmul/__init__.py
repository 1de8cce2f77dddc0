"""The one matmul behind every dense layer, for any number format. Internal."""

from jaxprec.matmul.backend import Backend, Native, dot_precision
from jaxprec.matmul.core import matmul, prepare
from jaxprec.matmul.general import dot_general
from jaxprec.matmul.weight import Shard, Weight

__all__ = [
    "Backend",
    "Native",
    "Shard",
    "Weight",
    "dot_general",
    "dot_precision",
    "matmul",
    "prepare",
]
