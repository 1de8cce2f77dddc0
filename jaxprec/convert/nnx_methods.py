"""Running an NNX layer's own methods under autocast, with their effects on the model kept."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxprec import nn
from jaxprec.convert import own_code, report, subclasses
from jaxprec.convert.exemptions import Rule
from jaxprec.convert.own_code import Tracing, UntraceableError
from jaxprec.convert.report import Path
from jaxprec.errors import JaxprecError
from jaxprec.nn.flax_attention import MultiHeadAttention
from jaxprec.parallel.declarations import is_sequence_parallel
from jaxprec.programs import marks

_LIBRARIES = "flax.", "collections.", "typing"
_MUTABLE = nnx.Pytree, nnx.Variable, dict, list


def own_params(layer: nnx.Module) -> list[nnx.Param]:
    """With those in its lists and dicts, and without its layers'."""
    held = [value for name, value in vars(layer).items() if not name.startswith("_pytree__")]
    params: list[Any] = []
    for x in jax.tree.leaves(held, is_leaf=lambda x: isinstance(x, nnx.Variable | nnx.Pytree)):
        params += own_params(x) if isinstance(x, nnx.List | nnx.Dict) else [x]
    return [x for x in params if isinstance(x, nnx.Param)]


def methods_of(cls: type, *, with_ours: bool = False) -> dict[str, Any]:
    """Those that may compute. Of a library's that is `__call__`; of ours, none unless asked."""
    found: dict[str, Any] = {}
    for own in reversed(cls.__mro__):
        if own in nnx.Module.__mro__ or "_made" in vars(own):
            continue
        is_library = own is MultiHeadAttention or own.__module__.startswith(_LIBRARIES)
        is_open = with_ours or is_library or not subclasses.is_ours(own)
        for name, member in vars(own).items():
            is_method = callable(member) and hasattr(type(member), "__get__")
            computes = name == "__call__" or not (is_library or name.startswith("__"))
            wanted = is_open and is_method and computes and not isinstance(member, staticmethod)
            found[name] = member if wanted else None
    return {name: member for name, member in found.items() if member is not None}


def wrap(layer: nnx.Module, rule: Rule | None) -> None:
    """Its methods then follow `rule`. With None, the autocast of its callers leaves them alone."""
    layer.__class__ = _wrapped(unwrapped(layer), rule, bool(is_sequence_parallel(layer)))


def unwrapped(layer: nnx.Module) -> type:
    return vars(type(layer)).get("_unwrapped", type(layer))


@functools.cache
def _wrapped(cls: type, rule: Rule | None, is_parallel: bool) -> type:
    methods = methods_of(cls, with_ours=rule is None)
    body: dict[str, Any] = {
        name: _following(rule, name, method) if rule else _settled(method)
        for name, method in methods.items()
    }
    # A wrapper is no new code that could look across tokens.
    body |= {"sequence_parallel": True} if is_parallel else {}
    recipe = _wrapped, (cls, rule, is_parallel)
    return subclasses.named_as(cls, (cls,), body | {"_unwrapped": cls}, recipe)


def _settled(method: Any) -> Callable:
    @functools.wraps(method, updated=())
    def wrapper(layer: Any, /, *args: Any, **options: Any) -> Any:
        with marks.settled():
            return method.__get__(layer, type(layer))(*args, **options)

    return wrapper


def _following(rule: Rule, name: str, method: Any) -> Callable:
    def marked(layer: Any, args: tuple, options: dict) -> Any:
        call = functools.partial(method.__get__(layer, type(layer)), *args, **options)
        if name != "__call__":
            with marks.marked_as(rule):
                return call()
        has_params = bool(own_params(layer))
        is_flaxs = own_code.casts_like_flax(layer) and not subclasses.extends_ours(layer)
        return own_code.call_layer(
            layer,
            rule,
            call,
            args,
            casts=has_params and is_flaxs,
            keeps_dtypes=(marks.reader.value or Tracing()).keeps_dtypes,
            has_params=lambda: has_params,
        )

    @functools.wraps(method, updated=())
    def wrapper(layer: Any, /, *args: Any, **options: Any) -> Any:
        if marks.reader.value or not own_code.arrays_in((args, options)):
            return marked(layer, args, options)
        for tracing in (Tracing(), Tracing(keeps_dtypes=True)):
            try:
                return _traced(marked, (layer, args, options), tracing)
            except UntraceableError as failure:
                error: Any = failure.__cause__
            if not report.is_carry_error(error):
                break
        else:
            raise report.carry_error(error) from error
        if isinstance(error, JaxprecError):
            raise error
        # If the error is not the trace's doing, it comes again.
        result = marked(layer, args, options)
        report.warn_of_untraced(layer, name, error)
        return result

    return wrapper


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands for a node of the copy, which outside the trace is the original's."""

    path: Path


def _traced(call: Callable, nodes: tuple, tracing: Tracing) -> Any:
    """`call(*nodes)` on a copy. Unlike Flax's transforms, it writes back only what changed.

    So a model that a jitted function closes over can still be called.
    """
    split: Any = nnx.split(nodes, nnx.Param, ..., graph=True)
    graphdef, params, others = split

    def on_a_copy(params: nnx.State, others: nnx.State, kernels: Sequence[Any] = ()) -> Any:
        copy = nnx.merge(graphdef, params, others, copy=True)
        _widen_routers(copy, kernels)
        mutable = dict(_mutable_nodes(copy))
        before = {path: _contents(node) for path, node in mutable.items()}
        result = call(*copy)
        changes = [
            (node, *change)
            for path, node in mutable.items()
            if (change := _change(node, before[path]))
        ]
        places = {id(node): _Place(path) for path, node in mutable.items()}
        return jax.tree.map(
            lambda x: places.get(id(x), x), (result, changes), is_leaf=lambda x: id(x) in places
        )

    outputs = own_code.under_autocast(on_a_copy, params, others, nodes[1:], tracing, on_a_copy)
    originals = functools.cache(lambda: dict(_mutable_nodes(nodes)))
    result, changes = jax.tree.map(
        lambda x: originals()[x.path] if isinstance(x, _Place) else x,
        outputs,
        is_leaf=lambda x: isinstance(x, _Place),
    )
    for change in changes:
        _write(*change)
    return result


def _widen_routers(root: Any, kernels: Sequence[Any]) -> None:
    for _, layer in nnx.iter_graph(root, graph=True) if kernels else ():
        if isinstance(layer, nn.Linear | nn.LinearGeneral | nn.Einsum):
            kernel = layer.kernel.get_raw_value()
            array = kernel.value if isinstance(kernel, nn.Weight) else kernel
            if any(array is x for x in kernels):
                layer.dtype, layer.matmul = jnp.dtype(jnp.float32), "native"
                if vars(layer).get("by_layer"):
                    vars(layer)["by_layer"] = None
                layer.kernel.set_raw_value(own_code.unprepared(kernel))


def _mutable_nodes(root: Any) -> Iterator[tuple[Path, Any]]:
    return (
        (path, node)
        for path, node in nnx.iter_graph(root, graph=True)
        if isinstance(node, _MUTABLE)
    )


def _contents(node: Any) -> dict[Any, Any]:
    if isinstance(node, nnx.Variable):
        return dict(jax.tree.leaves_with_path(node.get_raw_value()))
    if isinstance(node, nnx.Pytree):
        return {name: x for name, x in vars(node).items() if not name.startswith("_pytree__")}
    return dict(node if isinstance(node, dict) else enumerate(node))


def _change(node: Any, before: dict[Any, Any]) -> tuple[Any, list[str]] | None:
    """What to write into `node`'s original, and the attributes to delete."""
    after = _contents(node)
    new = {key: x for key, x in after.items() if key not in before or x is not before[key]}
    if not new and len(after) == len(before):
        return None
    if isinstance(node, nnx.Pytree):
        return new, [name for name in before if name not in after]
    if isinstance(node, nnx.Variable):
        return node.get_raw_value(), []
    return [*(node.items() if isinstance(node, dict) else node)], []


def _write(node: Any, new: Any, deleted: list[str]) -> None:
    if isinstance(node, nnx.Variable):
        node.set_raw_value(new)
    elif isinstance(node, nnx.Pytree):
        for name, value in new.items():
            setattr(node, name, nnx.data(value) if own_code.arrays_in(value) else value)
        for name in deleted:
            delattr(node, name)
    elif isinstance(node, dict):
        node.clear()
        node.update(new)
    else:
        node[:] = new
