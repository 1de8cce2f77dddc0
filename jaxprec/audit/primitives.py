"""What the audit knows of JAX's primitives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxprec.programs import bodies

CALLS = {
    **bodies.CALLS,
    **dict.fromkeys(["custom_vmap_call", "custom_partitioning"], "call"),
    "compute_on": "jaxpr",
    "custom_linear_solve": "jaxprs",
}
"""Each with the parameter that holds its body."""

CASTS = {"convert_element_type", "reduce_precision"}
COPIES = {
    *("moved", "branch", "copy", "copy_p", "name", "stop_gradient", "device_put", "pvary"),
    *("sharding_constraint", "reshard", "mesh_cast", "layout_constraint", "relayout"),
    *("stage", "preduced", "reduced_vary_cast", "vary_unreduced_cast"),
}
RESHAPES = {"reshape", "squeeze", "expand_dims", "transpose", "broadcast_in_dim", "rev"}
PICKS = {
    *("slice", "dynamic_slice", "gather", "split", "concatenate", "pad", "select_n", "stack"),
    *("unstack", "tile", "dynamic_update_slice", "all_gather"),
}
SAME_VALUES = CASTS | COPIES | RESHAPES
"""Each element of the result is one of the first operand's, but for rounding."""
SUMS = {"add", "add_any", "sub"}
ARITHMETIC = SUMS | {"mul", "div", "neg", "max", "min", "abs", "clamp"}
FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sqrt", "rsqrt", "erf", "erfc"),
    *("pow", "integer_pow", "square", "rem", "floor", "ceil", "round", "sign", "complex"),
    "log2",
}
ELEMENTWISE = SAME_VALUES | PICKS | ARITHMETIC | FUNCTIONS
CONTRACTIONS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot"}
SCATTER_SUMS = {"scatter-add", "scatter_add", "scatter-sub", "scatter_sub"}
DEVICE_SUMS = {"psum", "psum2", "psum_invariant", "reduce_scatter", "unreduced_psum"}
RUNNING = {"cumsum", "cumprod", "cumlogsumexp"}
BY_HAND = CASTS | {"bitcast_convert_type", "nextafter"}
"""With these, a program works on a narrow float's bits on purpose."""
DEBUGGING = {"debug_callback", "debug_print"}

_HARMLESS = DEBUGGING | {"platform_index", "empty", "empty2", "one_minus_square"}
_CLOSED = {"pallas_call", "ffi_call", "pure_callback", "io_callback"}


@functools.cache
def is_opaque(op: str) -> bool:
    """Whether it is anything but one of JAX's own operations, with a meaning that is known."""
    modules = (jax.lax, jax.lax.linalg, core.primitives)
    found = (value for module in modules for value in vars(module).values())
    known = {value.name for value in found if isinstance(value, core.Primitive)}
    known |= ELEMENTWISE | CONTRACTIONS | SCATTER_SUMS | DEVICE_SUMS | _HARMLESS
    return op in _CLOSED or op not in known


def called(equation: Any, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The body of one of `CALLS`, and the operands that it gets."""
    body = equation.params[CALLS[equation.primitive.name]]
    if equation.primitive.name != "custom_linear_solve":
        return body, operands
    lengths = equation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return body.solve, [*operands[first : first + lengths.solve], *operands[sum(lengths) :]]
