"""The one matmul behind every dense layer, for any number format. Internal."""

from jaxprec.matmul.backend import Backend, Native
from jaxprec.matmul.core import matmul, prepare, split_matmul
from jaxprec.matmul.dot import wide_dot
from jaxprec.matmul.general import dot_general, splits_by_hand
from jaxprec.matmul.weight import Shard, Weight

__all__ = [
    "Backend",
    "Native",
    "Shard",
    "Weight",
    "dot_general",
    "matmul",
    "prepare",
    "split_matmul",
    "splits_by_hand",
    "wide_dot",
]
