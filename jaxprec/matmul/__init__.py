"""The one matmul behind every dense layer and expert, for any number format. Internal."""

from jaxprec.matmul.backend import Backend, Native, Quantizing
from jaxprec.matmul.core import matmul, prepare, split_matmul
from jaxprec.matmul.dot import wide_dot
from jaxprec.matmul.format import Format, Reference
from jaxprec.matmul.general import dot_general, splits_by_hand
from jaxprec.matmul.weight import Shard, Weight

__all__ = [
    "Backend",
    "Format",
    "Native",
    "Quantizing",
    "Reference",
    "Shard",
    "Weight",
    "dot_general",
    "matmul",
    "prepare",
    "split_matmul",
    "splits_by_hand",
    "wide_dot",
]
