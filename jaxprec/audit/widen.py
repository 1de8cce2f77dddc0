"""Running a program again with every narrow float in FP32, and comparing the results."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from jaxprec.audit.primitives import CALLS, body_of, constants_of, is_opaque, scan_counts
from jaxprec.audit.tracing import Traced
from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.matmul import Native
from jaxprec.matmul.format import standing_in
from jaxprec.ops.kernels import use_kernels

_STOOD_IN = "jaxprec_stood_in"


@dataclasses.dataclass(frozen=True)
class _Exact(Native):
    """Stands in for every format, and marks where it did."""

    def gemm(self, *args: Any, **options: Any) -> jax.Array:
        return checkpoint_name(super().gemm(*args, **options), _STOOD_IN)


class Measured(NamedTuple):
    """A program's outputs beside those of its FP32 reference.

    Attributes:
      errors: For floats, relative in the L2 norm; infinite for a NaN, for no finite number, or for
        an infinity that the reference lacks. For other dtypes, the fraction that differs.
      only_noise: The outputs that should be zero, and are negligible beside the largest.
      left_narrow: The operations that had to stay narrow in the reference.
      is_quantized: Whether the program has a matmul in a format.
    """

    errors: dict[str, float]
    only_noise: set[str]
    left_narrow: list[str]
    is_quantized: bool


def measure_errors(traced: Traced) -> Measured:
    results = traced.stage.lower().compile()(*traced.inputs)
    # A format is made of integer arithmetic, which no change of dtypes would take out, and nothing
    # can widen a fused kernel.
    with (
        standing_in(_Exact(jnp.float32)),
        use_kernels(attention="tiled", experts="loop", scan="xla"),
    ):
        program = traced.trace().jaxpr
    widener = _Widener()
    references = jax.jit(functools.partial(widener.run, program))(*traced.inputs)
    triples = zip(traced.output_names, results, references, strict=True)
    pairs = {name: (a, b) for name, a, b in triples if not _is_key(a)}
    errors = {name: _error(*pair) for name, pair in pairs.items()}
    return Measured(errors, _only_noise(pairs), sorted(widener.left_narrow), widener.is_quantized)


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _exact(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else np.float64).ravel()


def _size(x: np.ndarray) -> float:
    return float(np.linalg.norm(x[np.isfinite(x)]))


def _error(result: Any, reference: Any) -> float:
    if not result.size:
        return 0.0
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return float(np.mean(np.asarray(result) != np.asarray(reference)))
    a, b = _exact(result), _exact(reference)
    # Equal infinities, such as a mask's, are right.
    differences = a[a != b] - b[a != b]
    if not (np.isfinite(a).any() and np.isfinite(differences).all()):
        return math.inf
    if not differences.size:
        return 0.0
    return _size(differences) / scale if (scale := _size(b)) else math.inf


def _only_noise(pairs: dict[str, tuple[Any, Any]]) -> set[str]:
    """Such as the gradient of a key's bias: each run gives nothing but its own rounding."""
    sizes = {
        name: (_size(_exact(a)), _size(_exact(b)), np.isfinite(_exact(a)).all())
        for name, (a, b) in pairs.items()
        if jnp.issubdtype(a.dtype, jnp.inexact)
    }
    largest = max((exact for _, exact, _ in sizes.values()), default=0)
    return {
        name
        for name, (own, exact, is_finite) in sizes.items()
        if is_finite and 2**10 * exact < own < 2**-5 * largest
    }


def _widened(x: Any) -> Any:
    return jnp.asarray(x).astype(jnp.float32) if is_narrow(jax.typeof(x).dtype) else x


class _Widener:
    def __init__(self) -> None:
        self.left_narrow: set[str] = set()
        self.is_quantized = False

    def run(self, program: Any, *inputs: Any) -> list[Any]:
        jaxpr = body_of(program)
        variables, values = (*jaxpr.constvars, *jaxpr.invars), (*constants_of(program), *inputs)
        known = dict(zip(variables, map(_widened, values), strict=True))

        def find(variable: Any) -> Any:
            return _widened(variable.val) if isinstance(variable, core.Literal) else known[variable]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, [find(v) for v in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [find(variable) for variable in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        op, params = equation.primitive.name, dict(equation.params)
        self.is_quantized |= op == "name" and params["name"] == _STOOD_IN
        if op in CALLS:
            return self.run(params[CALLS[op]], *inputs)
        if op in ("scan", "while", "cond", "shard_map"):
            return getattr(self, f"_{op}")(equation, inputs)
        if op == "reduce_precision":
            return inputs
        avals = [v.aval for v in (*equation.invars, *equation.outvars)]
        if not any(is_narrow(getattr(aval, "dtype", bool)) for aval in avals):
            return _bind(equation, inputs, params)
        if op.startswith("scatter") and params["update_jaxpr"] is not None:
            names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
            scatter = getattr(lax, op.replace("-", "_"))
            return [scatter(*inputs, **{name: params[name] for name in names})]
        if op == "bitcast_convert_type" or is_opaque(op) or any(core.jaxprs_in_params(params)):
            # These depend on the narrow bits, or hold code of their own for them.
            if op != "bitcast_convert_type":
                self.left_narrow.add(op)
            narrow = [
                x.astype(a.dtype) if is_narrow(a.dtype) else x
                for x, a in zip(inputs, avals, strict=False)
            ]
            return [_widened(result) for result in _bind(equation, narrow, params)]
        for name in ("new_dtype", "dtype", "preferred_element_type"):
            if params.get(name) is not None:
                params[name] = wide_dtype(params[name])
        if "precision" in params:
            params["precision"] = (lax.Precision.HIGHEST,) * 2
        return _bind(equation, inputs, params)

    def _scan(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        (fixed, carried), params = scan_counts(equation), equation.params

        def step(carry: list[Any], each: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(params["jaxpr"], *inputs[:fixed], *carry, *each)
            return results[:carried], results[carried:]

        first, each = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        last, stacked = lax.scan(step, first, each, params["length"], params["reverse"])
        return [*last, *stacked]

    def _while(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params = equation.params
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self.run(params["cond_jaxpr"], *inputs[:start], *carry)[0],
            lambda carry: self.run(params["body_jaxpr"], *inputs[start:end], *carry),
            inputs[end:],
        )

    def _cond(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        branches = [functools.partial(self.run, body) for body in equation.params["branches"]]
        if platforms := equation.params.get("branches_platforms"):
            pairs = list(zip(platforms, branches, strict=True))
            named = {name: branch for names, branch in pairs for name in names or ["default"]}
            return lax.platform_dependent(*inputs[1:], **named)
        return lax.switch(inputs[0], branches, *inputs[1:])

    def _shard_map(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params = equation.params
        return jax.shard_map(
            functools.partial(self.run, params["jaxpr"]),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=list(params["out_specs"]),
            axis_names=params.get("newly_manual_axes", params.get("manual_axes", frozenset())),
            check_vma=params["check_vma"],
        )(*inputs)


def _bind(equation: Any, inputs: Sequence[Any], params: dict[str, Any]) -> Sequence[Any]:
    result = equation.primitive.bind(*inputs, **params)
    return result if equation.primitive.multiple_results else [result]
