"""Running each of a Linen module's layers at the precision that a policy gives it."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import linen

from jaxprec.convert import own_code, subclasses
from jaxprec.convert.exemptions import Exemptions, Kind, Rule
from jaxprec.convert.report import Path
from jaxprec.dtypes import is_narrow
from jaxprec.linen import layers
from jaxprec.nn.by_layer import ByLayer
from jaxprec.nn.flax_attention import full_precision, fused, wide_scores
from jaxprec.nn.flax_options import is_complex, layer_dtype, overridden, own_hooks
from jaxprec.policy import LayerPrecision, Policy
from jaxprec.programs import marks

Attention = linen.MultiHeadDotProductAttention
DENSE = (linen.Dense, linen.DenseGeneral, linen.Einsum)
_NORMS = (linen.RMSNorm, linen.LayerNorm, linen.GroupNorm, linen.BatchNorm, linen.InstanceNorm)
KNOWN = (*DENSE, *_NORMS, linen.Embed, Attention)
_CACHES = {"key": "cached_key", "key_ln": "cached_key", "value": "cached_value"}

# Part of jit's cache key, so that `linen.jit` does not reuse what it traced under another policy.
_in_force = jax.make_user_context(None)
active: contextvars.ContextVar["Interceptor | None"] = contextvars.ContextVar(
    "active", default=None
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What must be known of the whole module before its first layer runs.

    Attributes:
      keeps_dtypes: Whether each layer gives back its input's dtype, as a loop's body must.
    """

    exemptions: Exemptions = dataclasses.field(default_factory=Exemptions)
    keeps_dtypes: bool = False


class Interceptor:
    def __init__(self, policy: Policy, plan: Plan):
        self.policy, self.plan = policy, plan
        self._places: dict[Path, Path] = {}
        self._computing: list[linen.Module] = []

    def run(self, method: Callable, module: linen.Module, args: tuple, options: dict) -> Any:
        self._places, token = _places(module, ()), active.set(self)
        try:
            with linen.intercept_methods(self), _in_force((type(module), self.plan)):
                return method(module, *args, **options)
        finally:
            active.reset(token)

    def path_of(self, module: linen.Module) -> Path:
        path = module.path
        known = (end for end in range(len(path), -1, -1) if path[:end] in self._places)
        return path if (end := next(known, None)) is None else self._places[path[:end]] + path[end:]

    def precision(self, module: linen.Module) -> LayerPrecision:
        precision = self.plan.exemptions.precision(self.policy, self.path_of(module), kind(module))
        # Autocast splits a scan whose layers differ, and `init` does not go through it.
        if module.is_initializing() and isinstance(cast(Any, precision.matmul), ByLayer):
            return precision._replace(matmul="native")
        return precision

    def rule(self, module: linen.Module) -> Rule:
        return self.plan.exemptions.rule(self.policy, self.path_of(module), kind(module))

    def __call__(self, call: Callable, args: tuple, options: dict, context: Any) -> Any:
        module = context.module
        # A policy that was applied further in wins, and our own layers are handled once.
        if (
            active.get() is not self
            or module.scope is None
            or any(module is m for m in self._computing)
        ):
            return call(*args, **options)
        return self.call_method(call, args, options, context)

    def call_method(self, call: Callable, args: tuple, options: dict, context: Any) -> Any:
        module, method = context.module, context.method_name
        path = self.path_of(module)
        if obstacle(module):
            with marks.settled():
                return call(*args, **options)
        fields: dict[str, Any] = {}
        if is_known(module) or own_code.casts_like_flax(module):
            fields["dtype"] = self.precision(module).dtype
            if self.plan.exemptions.own_dtype(path, kind(module)) is None:
                fields["param_dtype"] = self.policy.param_dtype
            if is_narrow(getattr(module, "preferred_element_type", None) or jnp.float32):
                fields["preferred_element_type"] = None
        # A subclass's own method is its own code, until it calls its parent's.
        is_stock = context.orig_method.func.__module__.startswith(("flax.", "jaxprec."))
        with overridden(module, **fields):
            if not (is_known(module) and is_stock and method in ("__call__", "attend")):
                return self._own_code(
                    module, method, functools.partial(call, *args, **options), args
                )
            self._computing.append(module)
            try:
                with marks.settled():
                    y = _compute(module, method, call, self.precision(module), args, options)
                return _as_cached(module, y)
            finally:
                self._computing.pop()

    def _own_code(self, module: linen.Module, method: str, call: Callable, args: tuple) -> Any:
        if method != "__call__":
            with marks.marked_as(self.rule(module)):
                return call()
        return own_code.call_layer(
            module,
            self.rule(module),
            call,
            args,
            casts=own_code.casts_like_flax(module) and not is_known(module),
            keeps_dtypes=self.plan.keeps_dtypes,
            has_params=lambda: bool(own_params(module)),
        )


def _places(module: linen.Module, place: Path) -> dict[Path, Path]:
    """Paths below the converted module, for it and for what it holds but its parent made."""
    places = {module.path: place}
    for field in dataclasses.fields(module):
        held = getattr(module, field.name) if field.init and field.name != "parent" else None
        for keys, part in jax.tree.leaves_with_path(held):
            if isinstance(part, linen.Module) and part.scope and part.path[:-1] != module.path:
                suffix = jax.tree_util.keystr(keys, simple=True, separator="_")
                places = _places(part, (*place, f"{field.name}_{suffix}".rstrip("_"))) | places
    return places


def kind(module: linen.Module) -> Kind:
    if isinstance(module, Attention):
        return "attention"
    if isinstance(module, _NORMS):
        return "norm"
    return "unquantized" if isinstance(module, linen.Embed) else "dense"


def obstacle(module: Any) -> str | None:
    """Why it keeps the precision that it has."""
    if not (isinstance(module, KNOWN) or own_code.casts_like_flax(module)):
        return None
    param_dtype = getattr(module, "param_dtype", jnp.float32)
    if is_complex(module.dtype) or is_complex(param_dtype):
        return "which is complex"
    if jnp.issubdtype(module.dtype or param_dtype, jnp.integer):
        return "which holds integers"
    hooks = [name for name in own_hooks(module) if name != "promote_dtype"]
    return f"which has its own {' and '.join(hooks)}" if hooks else None


def is_known(module: Any) -> bool:
    """Whether a function of ours computes it. Autocast reaches the others."""
    base = next((base for base in KNOWN if isinstance(module, base)), None)
    if base is Attention:
        return module.attention_fn is linen.dot_product_attention
    return not (base is None or subclasses.replaces_call(type(module), base) or own_hooks(module))


def has_own_code(module: linen.Module) -> bool:
    return not is_known(module) or _is_users(type(module))


def is_listed(module: linen.Module) -> bool:
    """Not Flax's layers with nothing to set, such as `Sequential` and `Dropout`."""
    return hasattr(module, "param_dtype") or _is_users(type(module))


def own_params(module: linen.Module) -> list[Any]:
    params = module.variables.get("params", {}).values()
    return jax.tree.leaves([value for value in params if not hasattr(value, "keys")])


def _is_users(cls: type) -> bool:
    # A lifted transform's class is made in Flax, around the user's.
    homes = (own.__module__ for own in cls.__mro__ if issubclass(own, linen.Module))
    return not all(home.startswith(("flax.", "jaxprec.")) for home in homes)


def _compute(
    module: Any, method: str, call: Callable, precision: LayerPrecision, args: tuple, options: dict
) -> Any:
    if isinstance(module, layers.Dense | layers.DenseGeneral | layers.Einsum):
        with overridden(module, matmul=precision.matmul):
            return call(*args, **options)
    if isinstance(module, linen.Einsum):
        return layers.call_einsum(module, precision.matmul, *args, **options)
    if isinstance(module, DENSE):
        return layers.call_dense(module, call, precision.matmul, *args, **options)
    if isinstance(module, linen.Embed):
        return (layers.attend if method == "attend" else layers.look_up)(module, *args, **options)
    if isinstance(module, _NORMS):
        return layers.call_norm(module, call, *args, **options)
    with overridden(module, attention_fn=_attention):
        return call(*args, **options)


def _as_cached(module: Any, y: Any) -> Any:
    """Keys and values in the dtype of a cache, which the unconverted module may have made."""
    parent, name = module.parent, _CACHES.get(module.name)
    if isinstance(parent, Attention) and name and parent.has_variable("cache", name):
        return y.astype(parent.get_variable("cache", name).dtype)
    return y


@functools.wraps(linen.dot_product_attention)  # Flax passes only the arguments that it sees.
def _attention(*operands: Any, dtype: Any = None, **options: Any) -> Any:
    """Flax's, with its softmax in FP32 and its two products in `dtype`."""

    def weigh(equation: str, weights: Any, values: Any) -> Any:
        return jnp.einsum(equation, weights.astype(values.dtype), values)

    dtype = layer_dtype(dtype, *operands[:3])
    if len(operands) == 3 and (mixed := fused(*operands, dtype=dtype, **options)) is not None:
        return mixed
    if options.get("qk_attn_weights_einsum") is None and is_narrow(dtype):
        options |= {"qk_attn_weights_einsum": wide_scores, "attn_weights_value_einsum": weigh}
        options["precision"] = None
    options |= {"dtype": dtype, "force_fp32_for_softmax": is_narrow(dtype)}
    with jax.numpy_dtype_promotion("standard"), full_precision(dtype):
        return linen.dot_product_attention(*operands, **options).astype(dtype)
