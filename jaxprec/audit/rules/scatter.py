"""A narrow scatter-add whose indices can collide."""

import math
from collections.abc import Iterator

import numpy as np

from jaxprec.audit.graph import Graph, Node
from jaxprec.audit.primitives import SAME_VALUES, SCATTER_SUMS
from jaxprec.audit.rules.common import Hit, is_scalar, source, stalls_at, values
from jaxprec.programs.dataflow import upstream

_INDEXING = SAME_VALUES | {"select_n", "slice"}


def find(graph: Graph) -> Iterator[Hit]:
    for node in graph.having(*SCATTER_SUMS):
        if not node.is_narrow or node.params["unique_indices"]:
            continue
        (target, indices, _), dims = node.inputs, node.params["dimension_numbers"]
        batched = dims.scatter_indices_batching_dims
        addends = math.prod(n for dim, n in enumerate(indices.shape[:-1]) if dim not in batched)
        if addends <= _distinct(indices):
            continue
        slots = math.prod(target.shape[dim] for dim in dims.scatter_dims_to_operand_dims)
        site = node.site
        problem = (
            f"{'The gradient of this lookup' if site.in_gradient else 'This scatter'} adds "
            f"{addends:,} values into {slots:,} rows in {node.dtype}. A row's sum stops growing "
            f"once it is {stalls_at(node.dtype):,} times an addend."
        )
        fix = (
            "Look up in the FP32 table and narrow the result, as jaxprec.gather does. For a Flax "
            "Embed, apply_policy does that."
            if site.in_gradient
            else "Widen, add, and narrow once, as jaxprec.segment_sum does."
        )
        # How often a table's rows repeat depends on the batch, and other batches will come.
        is_table = site.in_gradient and any(
            n.op == "input" for n in upstream([indices], lambda n: n.op in _INDEXING)
        )
        fix += " If no index repeats, pass unique_indices=True."
        yield Hit(site, problem, fix, [node], harm=None if is_table else node, tolerance=0.005)


def _distinct(node: Node) -> int:
    """How many different indices it is known to hold: in each row, if it comes from a sort."""
    node = source(node)
    if node.op == "iota":
        return node.shape[node.params["dimension"]]
    if node.op in ("top_k", "approx_top_k"):
        return node.shape[node.params.get("axis", -1)]
    if node.op == "sort":
        return _distinct(node.inputs[node.index])
    if node.op == "slice":
        sizes = zip(node.shape, node.inputs[0].shape, strict=True)
        return min([_distinct(node.inputs[0]), *(new for new, old in sizes if new < old)])
    if node.op == "concatenate" and node.params["dimension"] == len(node.shape) - 1 > 0:
        return math.prod(map(_distinct, node.inputs))
    if node.op == "select_n":  # As NumPy's negative indices are wrapped.
        return min(map(_distinct, node.inputs[1:]))
    if node.op in ("add", "sub", "mul") and any(map(is_scalar, node.inputs)):
        return max(map(_distinct, node.inputs))
    if (known := values(node)) is not None and known.ndim:
        return len(np.unique(known))
    return 1
