"""A sequence of layers that a training step can scan."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxprec.errors import check_choice
from jaxprec.matmul import Weight
from jaxprec.nn.frozen import is_frozen
from jaxprec.nn.staged import Staged, cannot_cut
from jaxprec.ops.assumptions import assume, is_optimistic, noting_assumptions
from jaxprec.ops.flops import repeated
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.ops.offload import offloading
from jaxprec.ops.recompute import EXPERT_PRODUCT_NAME, all_but_wide_arithmetic, choices_and
from jaxprec.programs.marks import marked_as, settled
from jaxprec.programs.xla_cpu import widens_bf16_in_loops

Remat = Literal["none", "keep_matmuls", "keep_dense", "full"]
Call = Callable[[Any, Any], tuple[Any, Any]]
IN_RUN = "in a run"
"""Marks the equations that may take a `Run`'s variables for the stacks that they are."""
_SAVED = {
    "none": all_but_wide_arithmetic,
    "keep_matmuls": choices_and(PRODUCT_NAME, EXPERT_PRODUCT_NAME),
    "keep_dense": choices_and(PRODUCT_NAME),
    "full": choices_and(),
}


class Run(nnx.Module):
    """`length` repeats of the layers in `body`, whose variables have a leading axis for them."""

    def __init__(self, body: nnx.List, length: int):
        self.body = body
        self.length = length

    @property
    def layer_count(self) -> int:
        return self.length * len(self.body)


class Deferred(abc.ABC):
    """A pytree in place of a parameter of a `Run`. The scan makes each layer's value from it."""

    @abc.abstractmethod
    def resolve(self) -> Any:
        """Called on a layer's slice, in the scan."""


class Stack(nnx.List):
    """Layers applied in turn, each as `layer(x, *shared)`.

    Parameters are stored per layer. In a training step's working copy, each repeating pattern of
    layers, equal in structure and precision, is stacked and scanned, so it compiles once.
    `mesh.pipeline` splits a model's largest stack into stages.

    Args:
      scan: Whether the step scans. Layers that are scanned must keep x's shape and dtype. On a
        CPU, unrolled layers are up to 6% faster, and take up to 60% more temporaries.
      remat: What each layer computes again in the backward pass instead of keeping it: nothing
        ("none"), all but its matmuls' products ("keep_matmuls"), the routed experts' products too
        ("keep_dense"), or everything ("full"). The result of a top-k, a sort or an argmax is
        always kept.
      offload_above: A kept activation with more elements than this waits in host memory.
    """

    sequence_parallel = True

    def __init__(
        self,
        layers: Iterable[nnx.Module],
        *,
        scan: bool = True,
        remat: Remat = "none",
        offload_above: int | None = None,
    ):
        check_choice("remat", remat, _SAVED)
        super().__init__(layers)
        self.scan = scan
        self.remat = remat
        self.offload_above = offload_above

    @property
    def entries(self) -> list[Any]:
        """Its layers. In a working copy, a `Run` or a `Staged` stands for several."""
        return [*super().__iter__()]

    def refill(self, entries: Iterable[nnx.Module]) -> None:
        del self[:]
        self.extend(entries)

    def __len__(self) -> int:
        return sum(x.layer_count if isinstance(x, Run | Staged) else 1 for x in self.entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers())

    def __getitem__(self, index: Any) -> Any:
        return self._layers()[index]

    def _layers(self) -> list[Any]:
        """Code that looks for layers would pass over what stands for them."""
        entries = self.entries
        if any(isinstance(x, Staged) for x in entries):
            raise cannot_cut(
                "the layers of its nn.Stack are read or called one by one",
                "Call it as `self.layers(x, ...)`",
            )
        if any(isinstance(x, Run) for x in entries):
            raise RuntimeError("These layers are stacked for a scan. Give their Stack scan=False.")
        return entries

    @settled()
    def __call__(self, x: Any, *shared: Any) -> Any:
        return self._apply(
            self.entries, lambda layer, x: (layer(x, *shared), None), x, outermost=True
        )[0]

    @settled()
    def with_side_outputs(self, x: Any, *shared: Any) -> tuple[Any, list[Any]]:
        """For layers that return `(x, side)`: the last x, and each layer's side output."""
        return self._apply(self.entries, lambda layer, x: layer(x, *shared), x, outermost=True)

    def _apply(
        self, entries: Sequence, call: Call, x: Any, *, outermost: bool = False
    ) -> tuple[Any, list[Any]]:
        sides: list[Any] = []
        # Nothing else stops XLA from gathering the weights of all these layers at once.
        paced = len(entries) > 1 and any(map(_gathers_weights, entries))
        offload = []
        if outermost and self.offload_above is not None:
            offload = [functools.partial(offloading, above=self.offload_above)]
        for index, entry in enumerate(entries):
            if paced and index + 1 < len(entries):
                x = _hold_back(entries[index + 1], until=x)
            if isinstance(entry, Staged):
                return entry.apply(functools.partial(self._apply_one, call), x)
            if isinstance(entry, Run):
                scan = functools.partial(_scanned, length=entry.length)
                with marked_as(IN_RUN):
                    x, side = _purely(
                        [*offload, scan], lambda body, x: self._apply(body, call, x), entry.body, x
                    )
                    sides += itertools.chain(*_unstack(side, entry.length))
                continue
            # Outside the remat, so that the backward pass does not do this again.
            for param in _params(entry):
                if isinstance(value := param.get_value(), Deferred):
                    param.set_value(value.resolve())
            remat = []
            if self.remat != "none" or paced:
                # Alone in a scan, a layer needs no barrier to be computed again when it is due.
                # That barrier also holds back the gathers of its backward pass.
                options: dict[str, Any] = {"prevent_cse": outermost or len(entries) > 1}
                remat = [functools.partial(jax.checkpoint, policy=_SAVED[self.remat], **options)]
            x, side = _purely([*remat, *offload], call, entry, x)
            sides.append(side)
        return x, sides

    def _apply_one(self, call: Call, layer: nnx.Module, x: Any) -> tuple[Any, Any]:
        x, (side,) = self._apply([layer], call, x)
        return x, side


def _params(layer: nnx.Module) -> list[nnx.Param]:
    return [node for _, node in nnx.iter_graph(layer) if isinstance(node, nnx.Param)]


def _gathers_weights(layer: nnx.Module) -> bool:
    values = (param.get_value() for param in _params(layer))
    return any(isinstance(x, Deferred) or (isinstance(x, Weight) and x.shard) for x in values)


def _hold_back(layer: nnx.Module, until: Any) -> Any:
    """Let nothing read `layer`'s parameters before `until`, the input of the one before, exists.

    In the backward pass it works the other way: their gradients are reduced before that of `until`
    is used.
    """
    if isinstance(layer, Run):
        return until
    until, params = lax.optimization_barrier((until, nnx.state(layer, nnx.Param)))
    nnx.update(layer, params)
    # Before JAX 0.12, all that passes a barrier gets a gradient if any of it does.
    for param in filter(is_frozen, _params(layer)):
        param.set_value(lax.stop_gradient(param.get_value()))
    return until


def _scanned(fn: Callable, *, length: int) -> Callable:
    # There each layer would convert what all layers keep for the backward pass.
    unroll = length <= 8 and widens_bf16_in_loops()
    scan = functools.partial(lax.scan, fn, length=length, unroll=unroll)
    return repeated(length)(lambda x, variables: scan(x, variables))


def _purely(transforms: list[Callable], call: Call, layer: nnx.Module, x: Any) -> tuple[Any, Any]:
    """`call(layer, x)` as a pure function under `transforms`, innermost first."""
    if not transforms:
        return call(layer, x)
    graphdef, variables = nnx.graphdef(layer), nnx.state(layer, nnx.Param, ...)
    optimistic = is_optimistic()

    def pure(x: Any, variables: tuple[nnx.State, ...]) -> tuple[Any, Any]:
        layer = nnx.merge(graphdef, *variables, copy=True)
        with noting_assumptions(optimistic) as assumed:
            x, side = call(layer, x)
        return x, (side, nnx.state(layer, nnx.Not(nnx.Param)), assumed.failed())

    transformed = functools.reduce(lambda fn, transform: transform(fn), transforms, pure)
    x, (side, state, failed) = transformed(x, variables)
    if failed is not None:
        assume(~failed)
    nnx.update(layer, state)
    return x, side


def _unstack(tree: Any, length: int) -> list[Any]:
    leaves, treedef = jax.tree.flatten(tree)
    columns: list[Sequence[Array]] = [jnp.unstack(leaf) for leaf in leaves]
    return [
        jax.tree.unflatten(treedef, [column[index] for column in columns])
        for index in range(length)
    ]
