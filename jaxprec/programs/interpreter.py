"""Running a traced program again under a rule that may change dtypes.

Calls, loops, branches, remats, shard_maps and custom gradients are built again around their
interpreted bodies. Each equation keeps its source line, its scopes and its mesh.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from jaxprec.programs.bodies import CALLS, body_of, scan_counts
from jaxprec.programs.replay import bind, replay

Part = Literal["body", "jvp", "forward", "backward"]
"""An equation's body, or one of its custom rules. A rule's inputs and outputs are:

jvp:      operands, then the tangents of some  ->  results, then the tangents of the inexact ones
forward:  operands                             ->  results, then residuals
backward: residuals, then the cotangents of the inexact results  ->  those of some operands
"""

_JAX = f" at {Path(jax.__file__).parent}/"
_DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")
_SCATTER_PARAMS = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")


@functools.cache
def is_float(dtype: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.floating))


def dtype_of(variable: Any) -> Any:
    """None for a token."""
    return getattr(variable.aval, "dtype", None)


def cast(value: Any, dtype: Any) -> Any:
    """A float in another float's dtype. All else stays as it is."""
    if not is_float(dtype):
        return value
    own = value.dtype if hasattr(value, "dtype") else jax.typeof(value).dtype
    return lax.convert_element_type(value, dtype) if own != dtype and is_float(own) else value


def as_traced(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs any equation as its author wrote it, on operands cast back to the dtypes it had."""
    pairs = zip(inputs, equation.invars, strict=True)
    return bind(equation, [cast(x, dtype_of(variable)) for x, variable in pairs])


def in_dtype(equation: Any, inputs: Sequence[Any], dtype: Any, **changes: Any) -> Sequence[Any]:
    """Runs one of `lax`'s arithmetic primitives with its float operands and results in `dtype`."""
    params, inputs = equation.params, [cast(x, dtype) for x in inputs]
    if params.get("update_jaxpr") is not None and equation.primitive.name != "scatter":
        # Its way of combining updates is a program of the old dtype.
        scatter = getattr(lax, equation.primitive.name.replace("-", "_"))
        return [scatter(*inputs, **{name: params[name] for name in _SCATTER_PARAMS})]
    dtypes = {name: np.dtype(dtype) for name in _DTYPE_PARAMS if is_float(params.get(name))}
    return bind(equation, inputs, **dtypes | changes)


class Interpreter:
    """Subclass it. As it stands, it computes what the program does.

    A rule may get operands, and give results, in other float dtypes than those traced.

    Attributes:
      around: The equations whose bodies or rules this one is inside, innermost first.
    """

    around: tuple[Any, ...] = ()

    def run(self, program: Any, *inputs: Any) -> list[Any]:
        return replay(program, inputs, self.apply)

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        """Every equation comes here. Override it to keep the interpreter out of some bodies."""
        op = equation.primitive.name
        return getattr(self, _BUILDERS.get(op, "primitive"))(equation, inputs)

    def primitive(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        """The rule, for each equation whose inside is not interpreted."""
        return as_traced(equation, inputs)

    def settle(self, variable: Any, value: Any) -> Any:
        """Gives a value the one dtype that all paths to `variable` must agree on.

        That is a carry, or a result of a branch or of a function with a custom gradient.
        `variable` is among the `outvars` of the loop, branch or call.
        """
        return cast(value, dtype_of(variable))

    def enter(self, equation: Any, program: Any, part: Part = "body") -> Self:
        """The interpreter of a program inside `equation`.

        It is a shallow copy, since a custom rule runs only later, when JAX differentiates. A
        backward rule is entered from the interpreter of its forward rule.
        """
        inner = copy.copy(self)
        inner.around = self.around if part == "backward" else (equation, *self.around)
        return inner

    def _body(self, equation: Any, program: Any) -> Callable[..., list[Any]]:
        inner = self.enter(equation, program)

        def body(*inputs: Any) -> list[Any]:
            return inner.run(program, *inputs)

        body.__name__ = equation.params.get("name") or body_of(program).debug_info.func_name
        return body

    def _settled(self, equation: Any, values: Sequence[Any]) -> list[Any]:
        return [*map(self.settle, equation.outvars, values)]

    def _call(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        return self._body(equation, equation.params[CALLS[equation.primitive.name]])(*inputs)

    def _jit(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params, program = equation.params, equation.params["jaxpr"]
        given = {
            name: kind(s if isinstance(s, jax.sharding.Sharding) else None for s in params[name])
            for name, kind in (("in_shardings", tuple), ("out_shardings", list))
        }
        given = {name: shardings for name, shardings in given.items() if any(shardings)}
        if not given and _JAX in (body_of(program).debug_info.func_src_info or ""):
            # One of jax.numpy's many: a new jit for each use would triple the time to trace.
            return replay(program, inputs, self.enter(equation, program).apply, inlined=True)
        jit: Any = jax.jit
        return jit(self._body(equation, program), **given)(*inputs)

    def _remat(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params = equation.params
        options = {name: params[name] for name in ("prevent_cse", "policy")}
        body = jax.checkpoint(self._body(equation, params["jaxpr"]), **options)
        if not params["differentiated"]:
            return body(*inputs)

        # Without this flag, XLA would merge the recomputation with the forward pass.
        def flagged(remat: Any, operands: list[Any]) -> Sequence[Any]:
            return bind(remat, operands, differentiated=True)

        return replay(jax.make_jaxpr(body)(*inputs), inputs, flagged, inlined=True)

    def _scan(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        (fixed, carried), params = scan_counts(equation), equation.params
        body = self._body(equation, params["jaxpr"])

        def step(carry: list[Any], each: list[Any]) -> tuple[list[Any], list[Any]]:
            results = body(*inputs[:fixed], *carry, *each)
            return self._settled(equation, results[:carried]), results[carried:]

        first = self._settled(equation, inputs[fixed : fixed + carried])
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step, first, inputs[fixed + carried :], **options)
        return [*last, *stacked]

    def _while(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params = equation.params
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        goes_on, body = (self._body(equation, params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        return lax.while_loop(
            lambda carry: goes_on(*inputs[:start], *carry)[0],
            lambda carry: self._settled(equation, body(*inputs[start:end], *carry)),
            self._settled(equation, inputs[end:]),
        )

    def _settled_body(self, equation: Any, program: Any) -> Callable[..., list[Any]]:
        body = self._body(equation, program)
        return functools.wraps(body)(lambda *inputs: self._settled(equation, body(*inputs)))

    def _cond(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        branches = [self._settled_body(equation, body) for body in equation.params["branches"]]
        if platforms := equation.params.get("branches_platforms"):
            pairs = list(zip(platforms, branches, strict=True))
            named = {name: branch for names, branch in pairs for name in names or ["default"]}
            return lax.platform_dependent(*inputs[1:], **named)
        return lax.switch(inputs[0], branches, *inputs[1:])

    def _shard_map(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params = equation.params
        return jax.shard_map(
            self._body(equation, params["jaxpr"]),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=list(params["out_specs"]),
            axis_names=params.get("newly_manual_axes", params.get("manual_axes", frozenset())),
            check_vma=params["check_vma"],
        )(*inputs)

    def _custom_jvp(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        count = len(equation.outvars)

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            moving = _moving(equation, [not isinstance(t, SymbolicZero) for t in tangents])

            def original(xs: list[Any], dxs: list[Any]) -> tuple[list[Any], list[Any]]:
                ys, dys = jax.jvp(_varying(equation, xs, moving), [xs[i] for i in moving], dxs)
                return ys, _of_inexact(equation, dys)

            avals = [variable.aval for variable in equation.invars]
            program = _trace(equation, original, avals, [avals[i] for i in moving])
            inner = self.enter(equation, program, "jvp")
            results = inner.run(program, *primals, *(tangents[i] for i in moving))
            ys, dys = self._settled(equation, results[:count]), iter(results[count:])
            return ys, [
                cast(next(dys), jax.typeof(y).dtype)
                if _is_inexact(variable)
                else np.zeros(variable.aval.shape, jax.dtypes.float0)
                for y, variable in zip(ys, equation.outvars, strict=True)
            ]

        function = jax.custom_jvp(self._settled_body(equation, equation.params["call_jaxpr"]))
        function.defjvp(rule, symbolic_zeros=True)
        return function(*inputs)

    def _custom_vjp(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        count, is_symbolic = len(equation.outvars), equation.params["symbolic_zeros"]
        dtypes = [getattr(jax.typeof(x), "dtype", None) for x in inputs]

        def forward(*primals: Any) -> tuple[list[Any], Any]:
            moving = _moving(equation, [not is_symbolic or x.perturbed for x in primals])
            trees = []

            def original(xs: list[Any]) -> tuple[list[Any], list[Any]]:
                ys, pullback = jax.vjp(_varying(equation, xs, moving), *(xs[i] for i in moving))
                residuals, tree = jax.tree.flatten(pullback)
                trees.append(tree)
                return ys, residuals

            def original_backward(residuals: list[Any], dys: list[Any]) -> Any:
                given = iter(dys)
                return jax.tree.unflatten(trees[0], residuals)([
                    next(given) if _is_inexact(v) else np.zeros(v.aval.shape, jax.dtypes.float0)
                    for v in equation.outvars
                ])  # fmt: skip

            def backward(residuals: list[Any], dys: list[Any]) -> tuple[Any, ...]:
                avals = [v.aval.to_ct_aval() for v in _of_inexact(equation, equation.outvars)]
                rule = _trace(equation, original_backward, program.out_avals[count:], avals)
                dys = [
                    ad.zeros_like_aval(dy.aval) if isinstance(dy, SymbolicZero) else dy
                    for dy in _of_inexact(equation, dys)
                ]
                dxs = inner.enter(equation, rule, "backward").run(rule, *residuals, *dys)
                found = dict(zip(moving, dxs, strict=True))
                return tuple(
                    cast(found[i], t) if i in found else None for i, t in enumerate(dtypes)
                )

            program = _trace(equation, original, [variable.aval for variable in equation.invars])
            inner = self.enter(equation, program, "forward")
            results = inner.run(program, *(x.value if is_symbolic else x for x in primals))
            pullback = jax.tree_util.Partial(backward, results[count:])
            return self._settled(equation, results[:count]), pullback

        function = jax.custom_vjp(self._settled_body(equation, equation.params["call_jaxpr"]))
        function.defvjp(forward, lambda pullback, dys: pullback(dys), symbolic_zeros=is_symbolic)
        return function(*inputs)


_BUILDERS = {
    **{op: f"_{op}" for op in ("jit", "scan", "while", "cond", "shard_map", "call")},
    "closed_call": "_call",
    "remat2": "_remat",
    "custom_jvp_call": "_custom_jvp",
    "custom_vjp_call": "_custom_vjp",
}


def has_body(equation: Any) -> bool:
    """Whether the interpreter goes inside it."""
    return equation.primitive.name in _BUILDERS


def _trace(equation: Any, fn: Callable, *avals: Any) -> core.ClosedJaxpr:
    with equation.ctx.manager:
        return jax.make_jaxpr(fn)(*avals)


def _is_inexact(variable: Any) -> bool:
    dtype = dtype_of(variable)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def _of_inexact(equation: Any, values: Sequence[Any]) -> list[Any]:
    return [
        x for x, variable in zip(values, equation.outvars, strict=True) if _is_inexact(variable)
    ]


def _moving(equation: Any, perturbed: Sequence[bool]) -> list[int]:
    """The operands to differentiate. What the function closes over comes first, and is fixed."""
    places = range(equation.params["num_consts"], len(perturbed))
    return [i for i in places if perturbed[i] and _is_inexact(equation.invars[i])]


def _varying(equation: Any, operands: list[Any], moving: list[int]) -> Callable[..., list[Any]]:
    def call(*values: Any) -> list[Any]:
        new = dict(zip(moving, values, strict=True))
        return [*bind(equation, [new.get(i, x) for i, x in enumerate(operands)])]

    return call
