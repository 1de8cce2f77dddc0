"""`autocast`: a function is traced, planned, and run again as the plan says."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from jaxprec.convert.autocast.arguments import Call, Weights, holds_weights
from jaxprec.convert.autocast.choice import Choice, names_scope, unmatched
from jaxprec.convert.autocast.plan import Choose, Plan, has_custom_gradient
from jaxprec.convert.autocast.primitives import CAST
from jaxprec.convert.autocast.products import Product
from jaxprec.convert.autocast.provenance import OWN
from jaxprec.convert.autocast.report import Report
from jaxprec.dtypes import is_narrow
from jaxprec.errors import InputError
from jaxprec.policy import Policy
from jaxprec.programs.dataflow import Value
from jaxprec.programs.interpreter import (
    Interpreter,
    Part,
    cast,
    dtype_of,
    in_dtype,
    is_float,
)
from jaxprec.programs.replay import bind


def autocast(
    fn: Callable, policy: Policy, weights: Weights = 0, *, exempt: str | Sequence[str] = ()
) -> "Autocast":
    """`fn` under `policy`. Its arguments, its results and its loops' carries keep their dtypes.

    Matmuls against weights run in the policy's format, forward and in both gradients, but for the
    output head and routers. Other matmuls and convolutions run in its dtype. What every policy
    keeps in FP32 is computed so, even where `fn` narrows it.

    Args:
      fn: Any function that `jax.jit` can trace. Arguments that are not arrays are static.
      weights: The position or the keyword of the argument that holds them, or several. A weight is
        whatever derives from these alone.
      exempt: Named scopes, or paths of weights, to leave as they are written.

    Example:
      >>> def model(params, x):
      ...     return jax.nn.gelu(x @ params["hidden"]) @ params["out"]
      >>> params, x = {"hidden": jnp.ones((8, 32)), "out": jnp.ones((32, 4))}, jnp.ones((2, 8))
      >>> report = autocast(model, Policy.named("fp8")).report(params, x)
      >>> [(matmul.weight, matmul.kind, matmul.precision) for matmul in report.matmuls]
      [('hidden', 'weight', 'fp8'), ('out', 'head', 'bfloat16')]
    """
    if not callable(fn):
        raise InputError(f"autocast takes a function, not {fn!r:.80}.")
    if not isinstance(policy, Policy):
        raise InputError(
            f'autocast takes a Policy, such as Policy.named("bf16"), not {policy!r:.80}.'
        )
    if holds_weights(fn):
        raise InputError(
            "autocast finds the weights among a function's arguments, but was given a model that "
            "holds its own. Write autocast(lambda model, x: model(x), policy), and pass the model."
        )
    patterns = (exempt,) if isinstance(exempt, str) else tuple(exempt)

    def plan(call: Call) -> Plan:
        chooser = functools.partial(Choice, policy, patterns)
        made = Plan(call.program, call.weights, chooser, functools.partial(_is_among, patterns))
        _check_exemptions(made, patterns)
        _warn_if_idle(made, policy, weights)
        return made

    return Autocast(fn, weights, plan)


def rewrite(fn: Callable, choose: Choose, weights: Weights = 0) -> "Autocast":
    """As `autocast`, with `choose` in place of a policy. A router is FP32 unless it says None."""

    def plan(call: Call) -> Plan:
        return Plan(call.program, call.weights, lambda sites: choose, lambda scope: False)

    return Autocast(fn, weights, plan)


class Autocast:
    """A function under a policy."""

    def __init__(self, fn: Callable, weights: Weights, plan: Callable[[Call], Plan]):
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._weights, self._plan = fn, weights, plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._fn, args, kwargs, self._weights)
        outputs = _Caster(self._plan(call)).run(call.program, *call.inputs)
        return call.finish([*_restored(call.program, outputs)])

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method's decorator, it gets the module as its first argument."""
        return self if instance is None else functools.partial(self, instance)

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would change. It runs nothing, so shapes will do."""
        return Report.of(self._plan(Call(self._fn, args, kwargs, self._weights)))


class _Caster(Interpreter):
    def __init__(self, plan: Plan):
        self._plan = plan
        self._casts: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self._results: dict[Any, Any] = {}
        self._call_of_rule: tuple[Any, ...] = ()
        self._residuals: Sequence[Value] = ()

    def run(self, program: Any, *inputs: Any) -> list[Any]:
        # A loop's body may be traced twice, and a cast belongs to one trace.
        fresh = copy.copy(self)
        fresh._casts = {}
        return Interpreter.run(fresh, program, *inputs)

    def enter(self, equation: Any, program: Any, part: Part = "body") -> Self:
        inner = super().enter(equation, program, part)
        inner._results = {}
        if part != "body":
            call = self._call_of_rule if part == "backward" else inner.around
            inner.around, outputs = self._plan.add_rule(call, program, part, self._residuals)
            inner._call_of_rule, inner._residuals = call, outputs[len(equation.outvars) :]
        return inner

    def settle(self, variable: Any, value: Any) -> Any:
        return cast(value, self._results.get(variable, dtype_of(variable)))

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        origin = (equation, *self.around)
        if origin in self._plan.entered:
            if _draws_narrow_noise(equation, origin, self._plan):
                return [_wide_uniform(equation.outvars[0].aval, *inputs)]
            if has_custom_gradient(equation):
                dtypes = self._plan.result_dtypes(origin)
                self._results |= zip(equation.outvars, dtypes, strict=True)
            return super().apply(equation, inputs)
        step = self._plan.steps.get(origin)
        if step is None:
            return bind(equation, [*map(self._cast, inputs, map(dtype_of, equation.invars))])
        if isinstance(step, Product):
            return [step.run(equation, inputs, self._cast)]
        inputs = [self._cast(x, step) for x in inputs]
        op, params = equation.primitive.name, equation.params
        if op == CAST and params["sharding"] is None and _has_only_floats(equation):
            return inputs
        exact = {"precision": (lax.Precision.HIGHEST,) * 2} if op == "dot_general" else {}
        return in_dtype(equation, inputs, step, **exact)

    def _cast(self, value: Any, dtype: Any) -> Any:
        """Once, however many read it."""
        own = getattr(value, "dtype", None)
        if not is_float(dtype) or (own is not None and (own == dtype or not is_float(own))):
            return value
        if not isinstance(value, jax.Array):
            return value if isinstance(value, int) else np.asarray(value).astype(dtype)
        if (key := (id(value), dtype)) not in self._casts:
            self._casts[key] = value, cast(value, dtype)
        return self._casts[key][1]


def _has_only_floats(equation: Any) -> bool:
    return all(is_float(dtype_of(x)) for x in (*equation.invars, *equation.outvars))


def _draws_narrow_noise(equation: Any, origin: tuple, plan: Plan) -> bool:
    """BF16 has 128 uniform numbers, too few to sample with, and no cast would add any."""
    if equation.params.get("name") != "_uniform" or len(equation.invars) != 3:
        return False
    is_wanted = any(
        x.origin[1:] == origin and why.endswith("sampling") for x, why in plan.widened.items()
    )
    return is_wanted and is_narrow(dtype_of(equation.outvars[0]))


def _wide_uniform(aval: Any, key: Any, *bounds: Any) -> Any:
    # Their order depends on whether they were given by keyword.
    a, b = (jnp.asarray(x, jnp.float32) for x in bounds)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    ends = jnp.minimum(a, b), jnp.maximum(a, b)
    return jax.random.uniform(key, aval.shape, jnp.float32, *ends, out_sharding=sharding)


def _restored(program: Any, outputs: Sequence[Any]) -> Iterator[Any]:
    """Each result as an array of the dtype that it had. A cast takes the line that made it."""
    makers = {x: equation for equation in program.eqns for x in equation.outvars}
    for variable, x in zip(program.jaxpr.outvars, outputs, strict=True):
        dtype = dtype_of(variable)
        if not isinstance(x, jax.Array):
            yield x if dtype == jax.dtypes.float0 else cast(jnp.asarray(x), dtype)
        elif x.dtype == dtype:
            yield x
        else:
            with source_info_util.user_context(makers[variable].source_info.traceback):
                x = cast(x, dtype)
            yield x


def _is_among(patterns: Sequence[str], scope: str) -> bool:
    return any(names_scope(pattern, scope) for pattern in patterns)


def _check_exemptions(plan: Plan, patterns: Sequence[str]) -> None:
    if not patterns:
        return
    scopes = (plan.known.place(value.origin).scope for value in plan.values)
    names = [
        *filter(
            None, dict.fromkeys([*(name for site in plan.sites for name in site.weights), *scopes])
        )
    ]
    for pattern in patterns:
        if not any(names_scope(pattern, name) for name in names):
            raise unmatched("The exemption", pattern, "operation", names)


def _warn_if_idle(plan: Plan, policy: Policy, weights: Weights) -> None:
    """A function that runs in another precision than the one asked for should not do so quietly."""
    chosen = plan.sites.values()
    if chosen and all(x == OWN for x in chosen):
        problem = "has only jaxprec's own layers, which it leaves as they are. Use apply_policy."
    elif chosen and policy.formats and not any(site.weights for site in plan.sites):
        problem = (
            f"has no matmul against weights={weights!r}, so none runs in {policy.formats[0]}. "
            "Pass the weights as that argument, and the data as another."
        )
    else:
        return
    warnings.warn(f"The function given to autocast {problem}", stacklevel=4)
