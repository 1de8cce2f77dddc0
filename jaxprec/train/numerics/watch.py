"""Following the calls of a model's modules, in a copy of it that only a survey sees."""

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend import source_info_util

from jaxprec import nn
from jaxprec.matmul import Backend, Weight
from jaxprec.matmul.observer import observing
from jaxprec.nn.stack import Run
from jaxprec.nn.stacked_paths import Path, StackedPaths
from jaxprec.ops.context_attention import by_heads
from jaxprec.parallel.collectives import Axes
from jaxprec.programs.marks import marked_as, marks_of
from jaxprec.sharding.gradients import Batch, Loss
from jaxprec.sharding.reach import is_users_own
from jaxprec.train.numerics.logits import Visible, in_documents, under_mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A row for each module, in the order in which they gave their results."""

    values: Any
    paths: tuple[Path, ...] = dataclasses.field(metadata={"static": True})


class _Probes(nnx.Variable):
    """Those of a scanned layer's modules. The scan gives each repeat its own."""


class _Site(int):
    """A module's number. It also marks the module's equations."""


@dataclasses.dataclass(eq=False)
class _Apart:
    """A watch that jit's cache takes for another, so that no trace of one layer serves the next."""

    watch: "Watch"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.watch, name)


class Watch:
    """Serves one trace. A subclass taps what it wants of each call, matmul and attention."""

    sizes: ClassVar[Mapping[str, int]]
    """Of each kind of probe."""

    def call(self, path: Path, method: Callable, /, *args: Any, **options: Any) -> Any:
        """`path` is that of the module, or in a scan, of its first repeat."""
        return method(*args, **options)

    def product(
        self, y: Any, x: Array, w: Weight, backend: Backend, axes: Axes, group_sizes: Array | None
    ) -> Any:
        return y

    def attention(
        self, y: Array, q: Array, k: Array, visible: Visible | None, **options: Any
    ) -> Array:
        return y

    def probe(self, kind: str) -> Array:
        """Of the module that is being called, or whose equation autocast is replaying."""
        here = types.SimpleNamespace(source_info=source_info_util.current())
        site = next((int(x) for x in marks_of(here) if isinstance(x, _Site)), self._site)
        self._used[kind].setdefault(site, len(self._used[kind]))
        return self._probes[site][kind]

    def tables(self, loss: Loss, model: nnx.Module, rows: Batch, counts: Any) -> dict[str, Table]:
        """What the taps found in one pass, each way. No parameter's gradient is made."""
        stored, modules = StackedPaths(model), dict(nnx.iter_modules(model))
        sites = [()] + [
            path
            for path, module in modules.items()
            if path and callable(module) and not isinstance(module, nn.Stack)
        ]
        self._paths = [stored(path) for path in sites]
        self._used: dict[str, dict[int, int]] = collections.defaultdict(dict)
        runs = [path for path, module in modules.items() if isinstance(module, Run)]

        def watched_loss(probes: dict[int, dict[str, Array]]) -> Array:
            copies = dict(nnx.iter_modules(nnx.clone(model)))
            for site, path in enumerate(sites[1:], 1):
                _install(copies[path], site)
                if path[:-2] in runs:
                    inside = (at for at, inner in enumerate(sites) if inner[: len(path)] == path)
                    layer: Any = copies[path]
                    layer._probes = _Probes({at: probes[at] for at in inside})
            self._site, self._probes = 0, probes
            with observing(self):
                return loss(copies[()], rows, counts)[0]

        def zeros(repeats: int) -> dict[str, Array]:
            lead = (repeats,) if repeats > 1 else ()
            return {kind: jnp.zeros((*lead, n), jnp.float32) for kind, n in self.sizes.items()}

        found = jax.grad(watched_loss)({at: zeros(len(x)) for at, x in enumerate(self._paths)})
        scans = [next((run for run in runs if x[: len(run)] == run), x) for x in sites]
        return {kind: self._table(kind, found, scans) for kind in self._used}

    def _table(self, kind: str, found: Mapping[int, Any], scans: list[Path]) -> Table:
        """A scan's modules are traced once, but called in turn for each repeat."""
        began: dict[Path, int] = {}
        rows = [
            (began.setdefault(scans[site], turn), repeat, turn, path)
            for site, turn in self._used[kind].items()
            for repeat, path in enumerate(self._paths[site])
        ]
        order = sorted(range(len(rows)), key=lambda row: rows[row][:3])
        values = jnp.concatenate([jnp.atleast_2d(found[site][kind]) for site in self._used[kind]])
        return Table(values[jnp.array(order)], tuple(rows[row][3] for row in order))

    def enter(self, module: Any, method: Callable, /, *args: Any, **options: Any) -> Any:
        before = self._site, self._probes
        if module._site == self._site:  # One method of the module calls another.
            return method(*args, **options)
        self._site = module._site
        if "_probes" in vars(module):
            self._probes = module._probes.get_value()
        # A user's layer may hide a matmul in a jitted function. Ours need not be traced anew.
        observer = _Apart(self) if is_users_own(module) else self
        try:
            with observing(observer), marked_as(_Site(self._site)):
                return self.call(self._paths[self._site][0], method, *args, **options)
        finally:
            self._site, self._probes = before


def _install(module: Any, site: int) -> None:
    object.__setattr__(module, "__class__", _watched(module.__class__))
    module._site = site
    if isinstance(module, nnx.MultiHeadAttention):
        module.attention_fn = functools.partial(_flax_attention, module.attention_fn)


@functools.cache
def _watched(cls: Any) -> type:
    """A fused MLP takes no subclass, so its two matmuls are then called, and seen, one by one."""

    def wrapped(method: Callable) -> Callable:
        def call(module: Any, /, *args: Any, **options: Any) -> Any:
            if (watch := observing.value) is None:
                return method(module, *args, **options)
            return watch.enter(module, functools.partial(method, module), *args, **options)

        call.computes_as = method  # type: ignore[attr-defined]
        return call

    if issubclass(cls, nn.AttentionCore):
        cls = _Core if cls is nn.AttentionCore else type(cls)(cls.__name__, (cls, _Core), {})
    names = ("__call__", "split") if issubclass(cls, nn.Linear) else ("__call__",)
    body = {name: wrapped(getattr(cls, name)) for name in names} | {"__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), body, pytree=cls._pytree__is_pytree)


class _Core(nn.AttentionCore):
    def __call__(self, q: Array, k: Array, v: Array, segment_ids: Array | None = None) -> Array:
        y = super().__call__(q, k, v, segment_ids)
        visible, group = None, self.cp_group
        if segment_ids is not None:
            visible = in_documents(group.gather_sequence(jnp.asarray(segment_ids)))
        q, k = by_heads(group, q.astype(y.dtype), k)
        return _attended(y, q, k, visible, causal=self.causal, scale=self.scale)


def _flax_attention(attend: Callable, q: Array, k: Array, *args: Any, **options: Any) -> Array:
    y, mask = attend(q, k, *args, **options), options.get("mask")
    visible = None if mask is None else under_mask(mask, q.shape[:-3])
    return _attended(y, q, k, visible, causal=options.get("is_causal", False), scale=None)


def _attended(y: Array, *args: Any, **options: Any) -> Array:
    return y if observing.value is None else observing.value.attention(y, *args, **options)


def with_floats(tree: Any, fn: Callable[[list[Array]], list[Array]]) -> Any:
    """`tree`, with `fn`'s results in place of its arrays of floats, if it has any."""
    leaves, shape = jax.tree.flatten(tree, lambda x: isinstance(x, nnx.Module | nnx.Variable))
    places = [
        at
        for at, x in enumerate(leaves)
        if isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    if not places:
        return tree
    results = dict(zip(places, fn([leaves[at] for at in places]), strict=True))
    return jax.tree.unflatten(shape, [results.get(at, x) for at, x in enumerate(leaves)])
