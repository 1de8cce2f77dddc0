"""How a policy reaches the layers that it does not know by class. NNX and Linen share it.

The outermost such layer is traced, and goes through autocast once, which so sees what each result
feeds. The layers inside only mark their equations with their own precision.
"""

import dataclasses
import enum
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprec.convert import routers
from jaxprec.convert.autocast import Site
from jaxprec.convert.autocast.arguments import Call
from jaxprec.convert.autocast.caster import run_as_planned
from jaxprec.convert.autocast.plan import Plan
from jaxprec.convert.exemptions import HEAD_NAMES, Rule
from jaxprec.dtypes import is_narrow
from jaxprec.matmul import Weight
from jaxprec.nn.flax_options import overridden
from jaxprec.ops.assumptions import assume, is_optimistic, noting_assumptions
from jaxprec.ops.flops import repeated
from jaxprec.policy import LayerPrecision
from jaxprec.programs import marks
from jaxprec.programs.kernel_calls import noting_calls

_PLAIN = (str, bytes, numbers.Number, np.generic, np.dtype, enum.Enum, type)


class UntraceableError(Exception):
    """The user's code failed under a trace, perhaps since it needs values. Its cause says how."""


@dataclasses.dataclass(frozen=True)
class Tracing:
    """The value of `marks.reader` while a layer is traced for autocast.

    Attributes:
      keeps_dtypes: Whether each layer gives back its input's dtype, as a loop's body must.
    """

    keeps_dtypes: bool = False


def under_autocast(
    fn: Callable[[Any, Any], Any],
    weights: Any,
    others: Any,
    inputs: Any,
    tracing: Tracing,
    for_routers: Callable[[Any, Any, list[Any]], Any] | None = None,
) -> Any:
    """`fn(weights, others)`, in which marks give the precision.

    Args:
      inputs: The layer's own arguments.
      for_routers: Stands in for `fn` if converted layers are routers, and also gets their kernels.
    """
    (weight_arrays, with_weights), (other_arrays, with_others) = map(_arrays, (weights, others))
    optimistic, rebuild = is_optimistic(), []
    first = next(iter(arrays_in(inputs)), None)
    takes_tokens = first is not None and jnp.issubdtype(first.dtype, jnp.integer)

    def trace(run: Callable[[Any, Any, dict[str, Any]], Any]) -> Call:
        def pure(weight_arrays: dict[str, Any], other_arrays: dict[str, Any]) -> Any:
            try:
                with marks.reader(tracing), noting_assumptions(optimistic) as assumed:
                    trees = with_weights(weight_arrays), with_others(other_arrays)
                    result = run(*trees, weight_arrays)
                for leaf in jax.tree.leaves(result):
                    if not (is_array(leaf) or isinstance(leaf, _PLAIN)):
                        raise TypeError(f"it gives a {type(leaf).__name__}, which is not a pytree")
            except Exception as error:
                raise UntraceableError from error
            arrays, with_arrays = _arrays(result)
            rebuild.append(with_arrays)
            return arrays, assumed.failed()

        return Call(pure, (weight_arrays, other_arrays), {}, 0)

    def choose(site: Site) -> LayerPrecision | None:
        rule = next((mark for mark in marks_at(site) if isinstance(mark, Rule)), None)
        return _precision(rule, site, takes_tokens) if rule else None

    with marks.settled():
        call = trace(lambda weights, others, _: fn(weights, others))
        if for_routers and routers.may_route(call.program):
            with routers.plain_matmuls(), noting_calls(), repeated(0):
                plain = trace(lambda weights, others, _: fn(unprepared(weights), others))
            found = routers.find_routers(plain.program, plain.weights)
            if names := [site.weight for site in found if site.weight and site.place.left]:
                with repeated(0):
                    call = trace(lambda w, x, arrays: for_routers(w, x, [arrays[n] for n in names]))
        plan = Plan(call.program, call.weights, lambda sites: choose, lambda scope: False)
        arrays, failed = call.finish(run_as_planned(plan, call.program, call.inputs))
    if failed is not None:
        assume(~failed)
    return rebuild[-1](arrays)


def marks_at(site: Site) -> list[Any]:
    """Innermost first."""
    return [mark for x in (site.equation, *site.around) for mark in marks.marks_of(x)]


def unprepared(tree: Any) -> Any:
    """Without the quantized forms that a training step has made of its kernels."""
    return jax.tree.map(
        lambda x: dataclasses.replace(x, prepared=None) if isinstance(x, Weight) else x,
        tree,
        is_leaf=lambda x: isinstance(x, Weight),
    )


def _precision(rule: Rule, site: Site, takes_tokens: bool) -> LayerPrecision:
    if site.kind in ("weight", "head", "router"):
        # A layer's last matmul also feeds nothing but its result.
        is_logits = takes_tokens or not rule.vocabularies.isdisjoint(site.shape[-1:])
        is_head = site.kind == "head" and (is_logits or not site.by_result)
        is_named = not HEAD_NAMES.isdisjoint((site.weight or "").split("/"))
        return rule.exempt if is_head or is_named else rule.usual
    precision = rule.usual if site.kind == "convolution" else rule.exempt
    return precision._replace(matmul="native")


def call_layer(
    layer: Any,
    rule: Rule,
    call: Callable[[], Any],
    inputs: tuple,
    *,
    casts: bool,
    keeps_dtypes: bool,
    has_params: Callable[[], bool],
) -> Any:
    """A layer's `__call__`, on the arguments `inputs`, with its result in the dtype that is due.

    Args:
      casts: Whether it is written as Flax's are, to compute and give its result in its `dtype`.
      keeps_dtypes: Whether a result of its first input's shape gets that input's dtype.
      has_params: Asked afterwards, since a Linen layer makes them as it is called.
    """
    dtype = rule.usual.dtype
    # Left wide, its bias's gradient is added in FP32. Autocast narrows what may be narrowed.
    fields = {"dtype": None if marks.reader.value else dtype} if casts else {}
    with marks.marked_as(rule):
        with overridden(layer, **fields):
            result = call()
        if casts and _is_float(result):
            return result.astype(getattr(layer, "preferred_element_type", None) or dtype)
        if not inputs:
            return result
        # An FP32 parameter would widen BF16 activations.
        narrows = keeps_dtypes or has_params()
        if type(result) in (tuple, list) and len(result) == 2:
            # It has the form of a recurrent cell, whose carry would not fit its loop once narrowed.
            return type(result)([_like(result[0], inputs[0], narrows, widens=True), result[1]])
        return _like(result, inputs[0], narrows, widens=keeps_dtypes)


def casts_like_flax(layer: Any) -> bool:
    return hasattr(layer, "promote_dtype") and hasattr(layer, "dtype")


def arrays_in(tree: Any) -> list[Any]:
    return [*filter(is_array, jax.tree.leaves(tree))]


def _like(new: Any, old: Any, narrows: bool, widens: bool) -> Any:
    """`new` in the dtypes of `old`, if they have one structure, and where they have one shape."""
    flat: Any = jax.tree.flatten(new), jax.tree.flatten(old)
    (leaves, tree), (olds, old_tree) = flat

    def is_cast(x: Any, old: Any) -> bool:
        differs = _is_float(x) and _is_float(old) and x.shape == old.shape and x.dtype != old.dtype
        return differs and (narrows if is_narrow(old.dtype) else widens and is_narrow(x.dtype))

    if tree != old_tree or not any(map(is_cast, leaves, olds)):
        return new
    return jax.tree.map(lambda x, old: x.astype(old.dtype) if is_cast(x, old) else x, new, old)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSU")


def _is_float(x: Any) -> bool:
    return is_array(x) and bool(jnp.issubdtype(x.dtype, jnp.floating))


def _arrays(tree: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """A pytree's arrays by name, and what makes the pytree again from such a dict."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    named = {
        f"{index}/{jax.tree_util.keystr(path, simple=True, separator='/')}": leaf
        for index, (path, leaf) in enumerate(pairs)
    }
    rest = {name: None if is_array(leaf) else leaf for name, leaf in named.items()}
    arrays = {name: leaf for name, leaf in named.items() if is_array(leaf)}
    return arrays, lambda arrays: jax.tree.unflatten(structure, (rest | arrays).values())
