"""Putting a model under a policy."""

import warnings
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxprec import nn
from jaxprec.errors import InputError, suggest
from jaxprec.nn.flax_options import Unquantized, unsupported_options
from jaxprec.policy import Policy, covers

Path = tuple[Any, ...]

_REPLACEMENTS: dict[type, type] = {
    nnx.Linear: nn.Linear,
    nnx.Embed: nn.Embed,
    nnx.RMSNorm: nn.RMSNorm,
    nnx.LayerNorm: nn.LayerNorm,
}
_OURS = (*_REPLACEMENTS.values(), Unquantized, nn.GroupedLinear)
_HEAD_NAMES = {"head", "lm_head"}


def apply_policy(model: nnx.Module, policy: Policy) -> None:
    """Set the precision of an NNX model's layers, in place. Parameter names and shapes stay.

    It reaches `jaxprec.nn`'s layers, and Flax's Linear, Embed, RMSNorm and LayerNorm, which become
    their `jaxprec.nn` namesakes. Other layers with a `dtype` of their own are named in a warning.

    The output head is whatever is called `head` or `lm_head`. The first and last layers are
    counted in each `Stack`, and in each list called `layers`.
    """
    modules = dict(nnx.iter_modules(model))
    layers = {path: module for path, module in modules.items() if _is_reachable(module)}
    _check_overrides(policy, [path_name(path) for path in layers])
    exempt_layers = _exempt_layers(modules, policy)

    for path, layer in layers.items():
        layer.__class__ = _REPLACEMENTS.get(type(layer), type(layer))
        exempt = (
            isinstance(layer, nn.Embed | Unquantized)
            or not _HEAD_NAMES.isdisjoint(path)
            or any(path[: len(prefix)] == prefix for prefix in exempt_layers)
        )
        _set_precision(layer, policy, path_name(path), exempt)

    others = [path for path, module in modules.items() if _is_passed_over(module)]
    if others:
        names = ", ".join(f"{path_name(at)} ({type(modules[at]).__name__})" for at in others[:5])
        warnings.warn(
            f"The policy does not reach {len(others)} layer(s), which keep their own precision: "
            f"{names}{', ...' if len(others) > 5 else ''}.",
            stacklevel=2,
        )


def path_name(path: Path) -> str:
    return "/".join(map(str, path))


def _is_reachable(module: nnx.Module) -> bool:
    if type(module) in _REPLACEMENTS:
        return not unsupported_options(module, type(module))
    return isinstance(module, _OURS)


def _is_passed_over(module: nnx.Module) -> bool:
    owns_params = any(isinstance(value, nnx.Param) for value in vars(module).values())
    return owns_params and hasattr(module, "dtype") and not _is_reachable(module)


def _set_precision(layer: Any, policy: Policy, name: str, exempt: bool) -> None:
    layer.dtype, matmul = policy.at(name, exempt=exempt)
    if isinstance(layer, nn.Linear | nn.GroupedLinear):
        layer.matmul = matmul
    for param in vars(layer).values():
        if isinstance(param, nnx.Param):
            layer.param_dtype = policy.param_dtype
            if param.dtype != policy.param_dtype:
                param.set_value(jnp.asarray(param.get_value(), policy.param_dtype))


def _check_overrides(policy: Policy, names: list[str]) -> None:
    for pattern in policy.overrides:
        if not any(covers(pattern, name) for name in names):
            hint = suggest(pattern, names[:200]) if names else "The model has none that it can set."
            raise InputError(f"The policy's path {pattern!r} matches no layer. {hint}")


def _exempt_layers(modules: dict[Path, nnx.Module], policy: Policy) -> list[Path]:
    first, last = policy.exempt_first_layers, policy.exempt_last_layers
    lengths = {
        path: len(module)
        for path, module in modules.items()
        if isinstance(module, nn.Stack)
        or (isinstance(module, nnx.List) and path[-1:] == ("layers",))
    }
    if (first or last) and not lengths:
        raise InputError(
            "The policy exempts first or last layers, but the model has no jaxprec.nn.Stack and no "
            "list called `layers`. Name those layers in the policy's overrides instead."
        )
    return [
        (*path, index)
        for path, length in lengths.items()
        for index in range(length)
        if index < first or index >= length - last
    ]
