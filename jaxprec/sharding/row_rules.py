"""What one operation does to the rows of a batch.

A value that comes from the batch but has no dimension that runs over rows is a sum over them. It
may only be scaled, or added to other such sums.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxprec.programs.marked import marked_p

_SUMS = {"reduce_sum", "dot_general", "scatter-add", "ragged_dot_general", "conv_general_dilated"}
_JOINS = {"add", "add_any", "sub", "concatenate", "stack", "pad", "optimization_barrier"}
_COPIES = {
    *("convert_element_type", "reshape", "broadcast_in_dim", "squeeze", "transpose", "slice"),
    *("split", "unstack", "neg", "copy", "stop_gradient", "name", "reduce_precision", "reduce_sum"),
    *("sharding_constraint", "reshard", "mesh_cast"),
}
_ALONG = {"sort", "top_k", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_OTHER_TERM = "it adds a term that is no sum over rows"


class Mixing(NamedTuple):
    """Why results would depend on how rows are grouped.

    Attributes:
      is_certain: Whether values of different rows are seen to meet. Otherwise the grouping only
        changes random draws or the model's variables, or what it changes could not be told.
    """

    what: str
    where: str = ""
    is_certain: bool = False

    def __str__(self) -> str:
        return f"{self.what} ({self.where})" if self.where else self.what


class Kind(enum.IntEnum):
    """What a value depends on."""

    ZERO = 0
    FIXED = 1
    COUNT = 2
    """The number of rows."""
    DATA = 3


class Value(NamedTuple):
    """Attributes:

    mixings: Of all that it came from, the first that is certain and the first that is not.
    is_placed: Whether it came from an `arange` over the rows, as an index into one's own row does.
    """

    kind: Kind
    mixings: tuple[Mixing, ...] = ()
    is_placed: bool = False


def joined(*values: Value) -> Value:
    first: dict[bool, Mixing] = {}
    for mixing in itertools.chain(*(value.mixings for value in values)):
        first.setdefault(mixing.is_certain, mixing)
    kind = max((value.kind for value in values), default=Kind.FIXED)
    return Value(kind, tuple(first.values()), any(value.is_placed for value in values))


def result_of(name: str, inputs: list[Value]) -> Value:
    result, kinds = joined(*inputs), [value.kind for value in inputs]
    if name in ("mul", "div") and Kind.ZERO in kinds[: 2 if name == "mul" else 1]:
        result = result._replace(kind=Kind.ZERO)
    elif name not in _COPIES | _JOINS:
        result = joined(result, Value(Kind.FIXED))
    return result


def judge(
    equation: Any,
    twin: Any,
    where: str,
    inputs: list[Value],
    result: Value,
    rows: int,
    is_averaged: bool = False,
) -> Value:
    """`result`, with what a first-order operation adds to it.

    Args:
      is_averaged: Whether the groups' results are to be averaged, as `microbatches` does, and not
        added. Then a sum may be shifted, and random numbers are drawn as for the whole batch.
    """
    name = equation.primitive.name
    ins = list(map(row_dims, equation.invars, twin.invars))
    outs = list(map(row_dims, equation.outvars, twin.outvars))
    is_float = any(jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in equation.outvars)
    kinds = [Kind.DATA if dims else x.kind for x, dims in zip(inputs, ins, strict=True)]
    operands = list(zip(kinds, ins, equation.invars, strict=True))
    # Integers that count the rows serve to wrap and to offset indices.
    totals = [
        kind
        for kind, dims, v in operands
        if not dims and kind > Kind.FIXED
        if kind == Kind.DATA or jnp.issubdtype(v.aval.dtype, jnp.inexact) or name in ("rem", "sub")
    ]
    what, is_certain = None, is_float
    if any(len(dims) > 1 for dims in ins + outs):
        what = "it pairs each row with others"
    elif any(outs):
        odd = _odd_sizes(equation.outvars, outs, rows) - _odd_sizes(equation.invars, ins, rows)
        if name == "iota" and equation.params["dimension"] in outs[0]:
            result = result._replace(is_placed=True)
        # Comparing with zero only wraps an index.
        is_compared = name in _COMPARISONS and all(x.kind > Kind.ZERO for x in inputs)
        if draws_for_rows(equation, twin):
            what, is_certain = (
                None if is_averaged else "it draws random numbers for each row",
                False,
            )
        elif totals:
            what = "it scales or shifts rows by a statistic of the batch, or by its size"
            is_certain &= name != "ragged_dot_general"
        elif odd or _runs_along(equation, ins):
            what = "it works along the rows"
            # Regrouping and padding them need not mix them.
            is_certain &= not odd or name in ("slice", "split", "dynamic_slice")
        elif _indexes_rows(equation, ins) and not inputs[1].is_placed:
            what, is_certain = "it looks up other rows", False
        elif name == marked_p.name and ins[1] and not inputs[0].is_placed:
            what = "it looks up other rows"
        elif result.is_placed and result.kind < Kind.DATA and (is_float or is_compared):
            what, is_certain = "it uses a row's place in the batch", False
    elif any(ins):
        result = result._replace(kind=max(result.kind, Kind.COUNT))
        if name not in _SUMS or totals:
            what = f"it takes {name} over the rows"
        elif name == "scatter-add" and kinds[0] == Kind.FIXED:
            what = _OTHER_TERM
    elif Kind.DATA in kinds or (Kind.COUNT in kinds and is_float):
        what = _nonlinearity(name, kinds)
        if is_averaged and what == _OTHER_TERM:
            what = None
        elif not is_float and _rounds_to_integer(equation):
            what = "it rounds a total over the rows"
    return joined(result, Value(Kind.ZERO, (Mixing(what, where, is_certain),))) if what else result


def draws_for_rows(equation: Any, twin: Any) -> bool:
    """Whether it makes random numbers or keys for each row, from one key."""
    is_random = equation.primitive.name.startswith(("random_", "rng_"))
    ins, outs = zip(equation.invars, twin.invars, strict=True), (equation.outvars, twin.outvars)
    return is_random and any(map(row_dims, *outs)) and not any(row_dims(*pair) for pair in ins)


def _rounds_to_integer(equation: Any) -> bool:
    name, operand = equation.primitive.name, equation.invars[0].aval
    return name == "div" or (name == "convert_element_type" and operand.dtype.kind not in "iub")


def _nonlinearity(name: str, kinds: list[Kind]) -> str | None:
    """What keeps an operation on sums over rows from giving another such sum."""
    varying = [index for index, kind in enumerate(kinds) if kind > Kind.FIXED]
    if name in _JOINS or (name == "select_n" and 0 not in varying):
        terms = kinds[name == "select_n" :]
        return _OTHER_TERM if Kind.FIXED in terms else None
    if name in ("mul", "dot_general") and len(varying) == 1:
        return None
    if name in _COPIES | {"div", "gather", "dynamic_slice"} and varying == [0]:
        return None
    if name == "div":
        return "it takes a mean over the rows, or divides by another total of them"
    return f"it takes {name} of a total over the rows"


def _odd_sizes(variables: Sequence[Any], dims_of_rows: list[set[int]], rows: int) -> set[int]:
    """Those that do not have as many elements for each row."""
    pairs = zip(variables, dims_of_rows, strict=True)
    return {v.aval.shape[dim] for v, dims in pairs for dim in dims if v.aval.shape[dim] % rows}


def _runs_along(equation: Any, ins: list[set[int]]) -> bool:
    name, params = equation.primitive.name, equation.params
    if name in _ALONG:
        dims = params.get("dimensions", [params.get("dimension", params.get("axis"))])
    elif name == "conv_general_dilated":
        dims = params["dimension_numbers"].lhs_spec[2:]
    else:
        dims = [dim for dim, size in enumerate(params.get("window_dimensions", ())) if size > 1]
    return bool(ins and ins[0] & set(dims))


def _indexes_rows(equation: Any, ins: list[set[int]]) -> bool:
    numbers = equation.params.get("dimension_numbers")
    dims = getattr(numbers, "start_index_map", getattr(numbers, "scatter_dims_to_operand_dims", ()))
    return bool(dims and ins[0] & set(dims))


def row_dims(own: Any, other: Any) -> set[int]:
    shapes = (getattr(variable.aval, "shape", ()) for variable in (own, other))
    return {dim for dim, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b}
