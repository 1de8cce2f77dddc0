"""Putting an NNX model under a policy."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxprec import nn
from jaxprec.convert import exemptions, report, subclasses
from jaxprec.convert.exemptions import Authored, Dense, Exemptions, Kind
from jaxprec.convert.report import Conversion, Path, path_name
from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.errors import InputError, JaxprecError
from jaxprec.formats import FORMATS
from jaxprec.matmul import Format
from jaxprec.nn import flax_attention
from jaxprec.nn.flax_hooks import DenseHooks
from jaxprec.nn.flax_options import Unquantized, is_complex, overridden, own_hooks, value_of
from jaxprec.nn.norm import promote_wide
from jaxprec.policy import LayerPrecision, Policy

_REPLACEMENTS: dict[type, type] = {
    nnx.Linear: nn.Linear,
    nnx.LinearGeneral: nn.LinearGeneral,
    nnx.Einsum: nn.Einsum,
    nnx.Embed: nn.Embed,
    nnx.RMSNorm: nn.RMSNorm,
    nnx.LayerNorm: nn.LayerNorm,
}
_OURS = (*_REPLACEMENTS.values(), Unquantized, nn.GroupedLinear)
_DENSE: Any = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nn.GroupedLinear)
_OTHER_NORMS: Any = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm)
_NORMS = (nnx.RMSNorm, nnx.LayerNorm, *_OTHER_NORMS)
_LOOPS = frozenset({"scan", "fori_loop", "while_loop"})


def apply_policy(model: nnx.Module, policy: Policy) -> Conversion:
    """Set the precision of an NNX model's layers, in place. Parameter names and shapes stay.

    It reaches `jaxprec.nn`'s layers, and Flax's dense, einsum, attention, embedding and norm
    layers with their subclasses. Others with a `dtype` or a matrix are named in a warning.

    The output head is whatever is called `head` or `lm_head`, or else the last dense layer that is
    as wide as an embedding's vocabulary. A dense layer that its author made wider than the others
    stays so. The first and last layers are counted in each list of blocks.
    """
    if not isinstance(model, nnx.Module):
        raise InputError(
            f"apply_policy takes an NNX module, not a {type(model).__name__}. For a Linen module, "
            "use jaxprec.linen.apply_policy."
        )
    modules = {path_name(path): module for path, module in nnx.iter_modules(model)}
    casts = {path: _describe_cast(module, policy) for path, module in modules.items()}
    conversion = convert(model, policy)
    unreached = {
        path: why
        for path, why in _out_of_reach(modules).items()
        if hasattr(modules[path], "dtype")
        or (is_narrow(policy.dtype) and _has_matrix(modules[path]))
    }
    report.warn_of_unchanged(unreached)
    report.warn_of_casts({at: how for at in conversion.changed if (how := casts[at])}, policy)
    return conversion


def convert(model: nnx.Module, policy: Policy) -> Conversion:
    modules = _in_order(model)
    layers = {path: module for path, module in modules.items() if _obstacle(module) is None}
    report.check_overrides(policy, [path_name(path) for path in layers])
    exempt = _find_exemptions(modules, layers, policy)

    changed, unchanged = {}, _out_of_reach({path_name(at): x for at, x in modules.items()})
    for module in modules.values():
        # With an attention_fn of its own, it must still cache what its converted layers give.
        if isinstance(module, nnx.MultiHeadAttention):
            _replace_class(module, flax_attention.MultiHeadAttention)
    for path, layer in layers.items():
        kind = _kind(layer)
        precision = exempt.precision(policy, path, kind)
        if (own := exempt.own_dtype(path, kind)) is not None:
            unchanged[path_name(path)] = exemptions.describe_wide(layer, own)
            _set_precision(layer, precision)
            continue
        notes = exempt.note(path), _describe_cast(layer, policy)
        changed[path_name(path)] = report.describe(layer, precision, kind == "dense", *notes)
        _set_precision(layer, precision)
        _cast_params(layer, policy.param_dtype)
    if callable(model) and any(map(_shows_a_loop, modules.values())):
        _explain_carry_errors(model)
    return Conversion(changed, unchanged)


def formats_of(model: nnx.Module) -> list[Format]:
    """Those that its layers use, the most common first."""
    dense: list[Any] = [x for _, x in nnx.iter_modules(model) if _is_our_dense(x)]
    used = collections.Counter(layer.matmul for layer in dense)
    return [FORMATS[name] for name, _ in used.most_common() if name in FORMATS]


def _in_order(model: nnx.Module) -> dict[Path, Any]:
    """The modules in the order in which they were assigned. Flax sorts them by name."""
    modules = dict(nnx.iter_modules(model))
    names = {path: list(vars(module)) for path, module in modules.items()}

    def place(path: Path) -> list:
        siblings = (names.get(path[:depth], ()) for depth in range(len(path)))
        return [
            own.index(name) if name in own else name
            for name, own in zip(path, siblings, strict=True)
        ]

    return {path: modules[path] for path in sorted(modules, key=place)}


def _is_our_dense(module: nnx.Module) -> bool:
    return isinstance(module, _DENSE) and isinstance(module, _OURS)


def _kind(layer: nnx.Module) -> Kind:
    if isinstance(layer, nnx.MultiHeadAttention):
        return "attention"
    if isinstance(layer, _DENSE):
        return "dense"
    return "norm" if isinstance(layer, _NORMS) else "unquantized"


def _flax_base(module: nnx.Module) -> type | None:
    return next(
        (base for base in (*_REPLACEMENTS, *_OTHER_NORMS) if isinstance(module, base)), None
    )


def _obstacle(module: Any) -> str | None:
    base = _flax_base(module)
    if base is None and not isinstance(module, (*_OURS, nnx.MultiHeadAttention)):
        return report.UNKNOWN
    dtypes: list[Any] = [getattr(module, name, None) for name in ("dtype", "param_dtype")]
    if any(map(is_complex, dtypes + [getattr(x, "dtype", None) for x in _params(module)])):
        return "which is complex"
    if isinstance(module, nnx.MultiHeadAttention):
        is_stock = module.attention_fn in (nnx.dot_product_attention, flax_attention.attention)
        return None if is_stock else "which has its own attention_fn"
    if isinstance(module, nnx.Embed) and jnp.issubdtype(dtypes[0], jnp.integer):
        return "which holds integers"
    if base is None or isinstance(module, _OURS):
        return None
    if subclasses.replaces_call(type(module), base):
        return "which has its own __call__"
    own = [name for name in own_hooks(module) if getattr(module, name) is not promote_wide]
    own += ["matmul"] * (isinstance(module, _DENSE) and hasattr(module, "matmul"))
    return f"which has its own {' and '.join(own)}" if own else None


def _out_of_reach(modules: dict[str, Any]) -> dict[str, str]:
    return {
        path: f"{type(module).__name__}, {obstacle}"
        for path, module in modules.items()
        if (obstacle := _obstacle(module)) and (_params(module) or obstacle != report.UNKNOWN)
    }


def _find_exemptions(
    modules: dict[Path, Any], layers: dict[Path, Any], policy: Policy
) -> Exemptions:
    dense = {path: _survey(layer) for path, layer in layers.items() if isinstance(layer, _DENSE)}
    stacks = {path: len(module) for path, module in modules.items() if isinstance(module, nn.Stack)}
    attentions = [path for path, x in modules.items() if isinstance(x, nnx.MultiHeadAttention)]
    head = None
    if not any(
        getattr(module, "_has_own_head", False) or not exemptions.HEAD_NAMES.isdisjoint(path)
        for path, module in modules.items()
    ):
        inner = {*stacks, *attentions}
        head = exemptions.find_head(
            {at: x for at, x in dense.items() if inner.isdisjoint(at[:n] for n in range(len(at)))},
            {module.num_embeddings for module in modules.values() if isinstance(module, nnx.Embed)},
        )
    if (ends := exemptions.find_ends(dense, policy, head, stacks, attentions)) is None:
        raise InputError(exemptions.NO_LIST)
    return Exemptions(head, exemptions.find_wide(dense, policy), ends)


def _survey(layer: Any) -> Dense:
    kernel = value_of(layer.kernel)
    features, rank = kernel.shape[-1], 3 if isinstance(layer, nn.GroupedLinear) else 2
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    if isinstance(layer, nnx.Einsum):
        features = exemptions.einsum_features(layer.einsum_str, kernel.shape)
        rank = len(layer.kernel_shape)
    return Dense(_authored(layer), features, is_stacked=len(kernel.shape) > rank)


def _authored(layer: Any) -> Authored:
    """What an earlier policy has set is not the author's."""
    return vars(layer).get("_authored") or Authored.of(layer.dtype, value_of(layer.kernel).dtype)


def _params(layer: nnx.Module) -> list[nnx.Param]:
    return [value for value in vars(layer).values() if isinstance(value, nnx.Param)]


def _float_params(layer: nnx.Module) -> list[nnx.Param]:
    params = (x for x in _params(layer) if hasattr(x.get_raw_value(), "dtype"))
    return [param for param in params if jnp.issubdtype(param.dtype, jnp.floating)]


def _describe_cast(layer: nnx.Module, policy: Policy) -> str | None:
    return report.describe_cast((x.dtype for x in _float_params(layer)), policy.param_dtype)


def _replace_class(layer: nnx.Module, ours: type, wrap_call: Callable | None = None) -> None:
    if not isinstance(layer, ours):
        is_stock = _REPLACEMENTS.get(type(layer)) is ours
        layer.__class__ = ours if is_stock else subclasses.extended(type(layer), ours, wrap_call)


def _set_precision(layer: Any, precision: LayerPrecision) -> None:
    if (base := _flax_base(layer)) in _REPLACEMENTS:
        skips_ours = subclasses.skips_super(type(layer), base)
        _replace_class(layer, _REPLACEMENTS[base], _with_our_hooks if skips_ours else None)
    if isinstance(layer, _DENSE):
        layer._authored, layer.matmul = _authored(layer), precision.matmul
        if is_narrow(getattr(layer, "preferred_element_type", None) or jnp.float32):
            layer.preferred_element_type = None
    if isinstance(layer, _OTHER_NORMS):
        layer.use_fast_variance, layer.promote_dtype = False, promote_wide
    if isinstance(layer, nnx.MultiHeadAttention):
        layer.attention_fn = flax_attention.attention
    layer.dtype = precision.dtype


def _cast_params(layer: Any, dtype: Any) -> None:
    for param in _float_params(layer):
        layer.param_dtype = dtype
        # The raw value, or a hook on reading it would be applied for good.
        if (value := param.get_raw_value()).dtype != dtype:
            is_abstract = isinstance(value, jax.ShapeDtypeStruct)
            param.set_raw_value(value.update(dtype=dtype) if is_abstract else value.astype(dtype))


def _with_our_hooks(call: Callable) -> Callable:
    """For a subclass that calls Flax's method by name, and so passes ours by."""

    def wrapper(layer: Any, *args: Any, **options: Any) -> Any:
        dtype = layer.dtype
        hooks: dict[str, Any] = {"promote_dtype": promote_wide, "use_fast_variance": False}
        if isinstance(layer, _DENSE):
            hooks = DenseHooks(dtype, layer.matmul, layer.preferred_element_type).for_nnx()
            dtype = layer.preferred_element_type or dtype
        elif isinstance(layer, nnx.Embed):
            hooks = {"promote_dtype": lambda x, **_: promote_wide(x, dtype=dtype)}
        with overridden(layer, **hooks):
            y = call(layer, *args, **options)
        # But for a norm's, Flax's method has left its result wide.
        is_wide = not isinstance(layer, _NORMS) and getattr(y, "dtype", None) == wide_dtype(dtype)
        return y.astype(dtype) if is_wide else y

    return wrapper


def _has_matrix(module: nnx.Module) -> bool:
    """A router, say, declares `keeps_fp32 = True`: it is wide on purpose."""
    on_purpose = getattr(module, "keeps_fp32", False)
    return not on_purpose and any(len(param.shape) > 1 for param in _float_params(module))


def _shows_a_loop(module: nnx.Module) -> bool:
    if _is_our_dense(module) and _survey(module).is_stacked:
        return True
    own = subclasses.own_classes(type(module), nnx.Module)
    return any(_LOOPS & names for cls in own for names in subclasses.names_used(cls))


def _explain_carry_errors(model: Any) -> None:
    cls: Any = type(model)
    if not hasattr(cls.__call__, "explains_carry_errors"):
        model.__class__ = subclasses.extended(cls, None, _naming_layers)


def _naming_layers(call: Callable) -> Callable:
    def wrapper(model: nnx.Module, /, *args: Any, **options: Any) -> Any:
        try:
            return call(model, *args, **options)
        except TypeError as error:
            if isinstance(error, JaxprecError) or not report.is_carry_error(error):
                raise
            modules: dict[str, Any] = {path_name(at): x for at, x in nnx.iter_modules(model)}
            changed = {
                path: f"{type(layer).__name__}, {layer.dtype}"
                for path, layer in modules.items()
                if _obstacle(layer) is None
            }
            raise report.carry_error(error, Conversion(changed, _out_of_reach(modules))) from error

    wrapper.explains_carry_errors = True  # type: ignore[attr-defined]
    return wrapper
