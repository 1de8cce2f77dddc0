"""`autocast`: a function is traced, planned, and run again as the plan says."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxprec.convert.autocast.arguments import Call, Weights, holds_weights
from jaxprec.convert.autocast.caster import run_as_planned
from jaxprec.convert.autocast.choice import Choice, names_scope, unmatched
from jaxprec.convert.autocast.plan import Plan
from jaxprec.convert.autocast.provenance import OWN
from jaxprec.convert.autocast.report import Report
from jaxprec.errors import InputError
from jaxprec.policy import Policy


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
      >>> import jax
      >>> import jax.numpy as jnp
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


class Autocast:
    """A function under a policy."""

    def __init__(self, fn: Callable, weights: Weights, plan: Callable[[Call], Plan]):
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._weights, self._plan = fn, weights, plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._fn, args, kwargs, self._weights)
        return call.finish(run_as_planned(self._plan(call), call.program, call.inputs))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method's decorator, it gets the module as its first argument."""
        return self if instance is None else functools.partial(self, instance)

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would change. It runs nothing, so shapes will do."""
        return Report.of(self._plan(Call(self._fn, args, kwargs, self._weights)))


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
