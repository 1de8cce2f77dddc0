"""What the audit knows of JAX's primitives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

CALLS = {
    **dict.fromkeys(["jit", "pjit", "remat2", "checkpoint", "compute_on"], "jaxpr"),
    **dict.fromkeys(["call", "closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    **dict.fromkeys(["custom_vmap_call", "custom_partitioning"], "call"),
}
"""Each with the parameter that holds its body."""

CASTS = {"convert_element_type", "reduce_precision"}
COPIES = {
    *("moved", "branch", "copy", "copy_p", "name", "stop_gradient", "device_put", "pvary"),
    *("sharding_constraint", "reshard", "mesh_cast", "layout_constraint"),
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
}
ELEMENTWISE = SAME_VALUES | PICKS | ARITHMETIC | FUNCTIONS
CONTRACTIONS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot"}
SCATTER_SUMS = {"scatter-add", "scatter_add", "scatter-sub", "scatter_sub"}
DEVICE_SUMS = {"psum", "psum2", "psum_invariant", "reduce_scatter", "unreduced_psum"}

_DEBUGGING = {"debug_callback", "debug_print"}
_HARMLESS = _DEBUGGING | {"platform_index", "empty", "empty2", "one_minus_square"}
_CLOSED = {"custom_linear_solve", "pallas_call", "ffi_call", "pure_callback", "io_callback"}


@functools.cache
def is_opaque(op: str) -> bool:
    """Whether it is anything but one of JAX's own operations, with a meaning that is known."""
    modules = (jax.lax, jax.lax.linalg, core.primitives)
    found = (value for module in modules for value in vars(module).values())
    known = {value.name for value in found if isinstance(value, core.Primitive)}
    known |= ELEMENTWISE | CONTRACTIONS | SCATTER_SUMS | DEVICE_SUMS | _HARMLESS
    return op in _CLOSED or op not in known


def body_of(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def constants_of(program: Any) -> Sequence[Any]:
    return getattr(program, "consts", ())


def scan_counts(equation: Any) -> tuple[int, int]:
    """Its fixed operands and its carried ones. Versions of JAX store these in different ways."""
    body = body_of(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ((len(getattr(v.aval, "shape", ())) for v in side) for side in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried
