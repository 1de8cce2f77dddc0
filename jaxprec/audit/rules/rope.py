"""Positions, frequencies or angles that were narrowed on their way to sin or cos."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import CONTRACTIONS, ELEMENTWISE, PICKS, SAME_VALUES
from jaxprec.audit.rules.common import Hit, first_narrow, narrow_dtype, source, stalls_at, values
from jaxprec.programs.dataflow import downstream, upstream

_FIX = (
    "Keep positions as integers, and frequencies and angles in FP32, out of reach of any cast of "
    "the model or of a layer's inputs. jaxprec.rope_table does."
)


def find(graph: Graph) -> Iterator[Hit]:
    for wave in graph.having("sin", "cos", "exp"):
        if wave.op == "exp" and not jnp.issubdtype(wave.dtype, jnp.complexfloating):
            continue
        history = list(upstream(wave.inputs, _keeps_the_angle))
        # The sine of an activation, as in SIREN or Snake, is no rotation.
        if any(node.op in CONTRACTIONS and not _is_outer_product(node) for node in history):
            continue
        if not (any(map(_counts_positions, history)) or _is_rotation(wave)):
            continue
        culprit = first_narrow(reversed(history)) or next(filter(_was_narrowed, history), None)
        if culprit is None:
            continue
        dtype = narrow_dtype(culprit)
        counters = [node for node in history if _counts_positions(node)] or [wave]
        length = max(max(node.shape, default=1) for node in counters)
        what = {"input": f"The input {culprit.name}", "constant": "A constant"}
        problem = (
            f"{what.get(culprit.op, 'A value')} was rounded to {dtype} on its way to {wave.op}. "
            f"At position {length:,}, that moves an angle by up to "
            f"{length / stalls_at(dtype):.2g} radians, and more in longer sequences."
        )
        if culprit.op in what:
            yield Hit(wave.site, problem, _FIX, stored=culprit)
        else:
            yield Hit(culprit.site, problem, _FIX, [*history, wave], harm=wave, tolerance=0.005)


def _keeps_the_angle(node: Node) -> bool:
    return node.is_inexact and (node.op in ELEMENTWISE or _is_outer_product(node))


def _is_outer_product(node: Node) -> bool:
    if node.op != "dot_general":
        return False
    return all(node.inputs[0].shape[dim] == 1 for dim in node.params["dimension_numbers"][0][0])


def _counts_positions(node: Node) -> bool:
    if node.op == "convert_element_type" and node.is_inexact:
        return bool(jnp.issubdtype(node.inputs[0].dtype, jnp.integer))
    if node.op == "constant" and node.size > 2 and (known := values(node)) is not None:
        steps = np.diff(known.real.astype(np.float64).ravel())
        return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))
    return node.op == "iota"


def _is_rotation(wave: Node) -> bool:
    """Whether the sine and the cosine of one angle both multiply something."""

    def moves(node: Node) -> bool:
        return node.op in SAME_VALUES or node.op in PICKS or node.op == "neg"

    readers = downstream(source(wave.inputs[0]), lambda node: node.op in SAME_VALUES)
    waves = (node for node in readers if node.op in ("sin", "cos"))
    used = {w.op for w in waves if any(node.op == "mul" for node in downstream(w, moves))}
    return len(used) == 2


def _was_narrowed(node: Node) -> bool:
    """A constant that went through BF16 before the trace began has only zeros in its low bits."""
    if node.dtype != np.float32 or (known := values(node)) is None:
        return False
    fractions = np.unique(np.frexp(known[known != np.round(known)])[0])
    # Halves, quarters and the like are exact by design; rounded values use the last bits too.
    by_chance = (fractions * 64 % 1 != 0).sum()
    return bool(by_chance >= 4 and not (known.view(np.uint32) & 0xFFFF).any())
