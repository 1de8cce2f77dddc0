"""Helpers for the rules."""

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxprec.audit.graph import Node
from jaxprec.audit.primitives import SAME_VALUES
from jaxprec.audit.sites import Site

_FOLDED: dict[str, Callable] = {op: getattr(operator, op) for op in ("neg", "add", "sub", "mul")}


class Hit(NamedTuple):
    """One place that breaks a rule.

    Attributes:
      ops: What `mend` widens.
      stored: The input whose own dtype is the fault, which no wider op can make up for.
      harm: Where the harm would show. Given real arrays, the hit is dismissed if the error there
        is no more than `tolerance`.
      error, measurement, kind: What was measured, as a number and in words, and its kind.
    """

    site: Site
    problem: str
    fix: str
    ops: Iterable[Node] = ()
    stored: Node | None = None
    harm: Node | None = None
    tolerance: float = 0.0
    error: float | None = None
    measurement: str = ""
    kind: str = ""


def source(node: Node, through: Collection[str] = SAME_VALUES) -> Node:
    """What `node` is, behind casts and reshapes."""
    while node.op in through and node.op != "branch":
        node = node.inputs[0]
    return node


def values(node: Node) -> np.ndarray | None:
    """A constant's."""
    if node.op != "constant" or isinstance(node.value, jax.core.Tracer):
        return None
    is_number = jnp.issubdtype(node.dtype, jnp.number) or node.is_narrow
    return np.asarray(node.value) if is_number else None


def number(node: Node, depth: int = 0) -> float | None:
    """Its value, if it is one constant throughout."""
    if (root := source(node)).op in _FOLDED and root.size == 1 and depth < 4:
        operands = [number(x, depth + 1) for x in root.inputs]
        return None if None in operands else _FOLDED[root.op](*operands)
    known = values(root) if root.size == 1 else None
    return None if known is None or np.iscomplexobj(known) else float(known.item())


def unless_fine(hit: Hit, dtype: Any, harm: Node) -> Hit:
    """FP16 has three more bits than BF16. It passes if it loses less than one rounding to that."""
    return hit._replace(harm=harm, tolerance=0.0015) if dtype == jnp.float16 else hit


def is_scalar(node: Node) -> bool:
    return source(node).size == 1


def is_square(node: Node) -> bool:
    if node.op in ("mul", "dot_general"):
        return source(node.inputs[0]) is source(node.inputs[1])
    power = node.params["y"] if node.op == "integer_pow" else None
    return node.op == "square" or 2 in (power, node.op == "pow" and number(node.inputs[1]))


def first_narrow(nodes: Iterable[Node]) -> Node | None:
    """Single constants are passed over: a 0 or a 2 loses nothing."""
    narrow = (n for n in nodes if n.is_narrow or is_rounded(n))
    return next((node for node in narrow if number(node) is None), None)


def is_rounded(node: Node) -> bool:
    return node.op == "reduce_precision" and node.params["mantissa_bits"] < 23


def stalls_at(dtype: Any) -> int:
    """The first whole number to which adding 1 does nothing."""
    return 2 ** (jnp.finfo(dtype).nmant + 1)


def spacing(dtype: Any) -> str:
    return f"{float(jnp.finfo(dtype).eps):.2%}"


def narrow_dtype(node: Node) -> Any:
    return node.dtype if node.is_narrow else jnp.dtype(jnp.bfloat16)
