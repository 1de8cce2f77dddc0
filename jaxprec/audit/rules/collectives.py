"""A sum across devices that is added narrow."""

import re
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxprec.audit.graph import Graph
from jaxprec.audit.primitives import CONTRACTIONS, DEVICE_SUMS, SCATTER_SUMS
from jaxprec.audit.rules.common import Hit, spacing, unless_fine
from jaxprec.audit.sites import Frame, Site
from jaxprec.programs.hlo import Program

_SUMMING = CONTRACTIONS | SCATTER_SUMS | {"reduce_sum"}
_NARROW = {"bf16": jnp.bfloat16, "f16": jnp.float16}
# Merged, several sums would keep one's place in the source.
_APART = {"xla_disable_hlo_passes": "all-reduce-combiner,cpu-all-reduce-combiner"}


def find(graph: Graph) -> Iterator[Hit]:
    """Those that the program itself asks for."""
    for node in graph.having(*DEVICE_SUMS):
        if node.is_narrow:
            fix = "Cast to FP32 first, or send narrow addends by all_to_all and add them in FP32."
            hit = Hit(node.site, _problem(node.size, node.dtype), fix, [node])
            yield unless_fine(hit, node.dtype, node)


def partitioner_may_add(graph: Graph) -> bool:
    """Without a narrow sum that it could split, there is no need to compile."""
    return any(node.is_narrow and not node.is_manual for node in graph.having(*_SUMMING))


def find_partitioned(lowered: Any, graph: Graph) -> Iterator[Hit]:
    """Those that the partitioner adds, which no jaxpr shows."""
    program = Program(lowered.compile(_APART))
    for instruction in program.named.values():
        if instruction.opcode.removesuffix("-start") not in ("all-reduce", "reduce-scatter"):
            continue
        *scopes, op = instruction.find(r'op_name="(.*?)"').split("/")
        shape = instruction.shapes[0]
        # XLA:CPU widens the sum that the partitioner made, and marks it. A GPU does not.
        promoted = shape.dtype == "f32" and "promoted" in instruction.find(r"to_apply=(\S+)")
        if op in _SUMMING and (promoted or shape.dtype in _NARROW):
            names = [re.sub(r"^(\w+\()+|\)+$", "", s) for s in scopes if not s.startswith("jit(")]
            frames = [Frame(*frame) for frame in program.frames(instruction)]
            in_gradient = any(scope.startswith("transpose(") for scope in scopes)
            dtype = jnp.dtype(_NARROW.get(shape.dtype, jnp.bfloat16))
            site = Site(frames, list(filter(None, names)), in_gradient)
            made = (node for node in graph.having(op) if node.is_narrow)
            ops = [
                n for n in made if (n.site.users, n.site.in_gradient) == (site.users, in_gradient)
            ]
            yield Hit(site, _problem(shape.size, dtype), _partitioned_fix(op, site), ops)


def _partitioned_fix(op: str, site: Site) -> str:
    if op == "reduce_sum" and site.in_gradient:
        return (
            "This line broadcasts a narrow value over an axis that is split among devices, so its "
            "gradient is summed across them. Widen it first: add or multiply in FP32, and narrow "
            "the result, as in (a.astype(jnp.float32) + b.astype(jnp.float32)).astype(a.dtype)."
        )
    if op in SCATTER_SUMS and site.in_gradient:
        return "Look up in the FP32 table and narrow the result, as jaxprec.gather does."
    if op not in CONTRACTIONS:
        return "Cast the addends to FP32 first, and narrow the sum."
    if site.in_gradient:
        return (
            "Take the gradient with jaxprec.value_and_grad, which sends it narrow and adds it in "
            "FP32, or give the matmul an FP32 result with preferred_element_type."
        )
    return "Give the matmul an FP32 result, as preferred_element_type does."


def _problem(size: int, dtype: Any) -> str:
    return (
        f"{size:,} values are summed across devices in {dtype}. Each hop rounds the sum to steps "
        f"of up to {spacing(dtype)}, so the error grows with the number of devices."
    )
