"""Where a step that was skipped first went non-finite."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxprec.nn.stacked_paths import Path
from jaxprec.train.numerics import parameters
from jaxprec.train.numerics.layers import Layers, name_of
from jaxprec.train.numerics.taps import tap
from jaxprec.train.numerics.watch import Table, Watch, with_floats
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.tasks.task import Batch

_INPUT, _OUTPUT, _OUTPUT_GRADIENT, _INPUT_GRADIENT = range(4)


class Fault(NamedTuple):
    """Attributes:

    where: The path of a module, a parameter or a variable; or "loss", or "optimizer".
    what: Words for the first value that was not finite.
    """

    where: str
    what: str


class FaultFinder:
    """Goes through the step again, on its whole batch. Nothing is compiled before it is needed."""

    def __init__(self, compiled: Steps):
        self._compiled = compiled
        self._passes = jax.jit(self._both_passes, compiler_options=compiled.options)
        self._update = jax.jit(self._spoilt_by_update, compiler_options=compiled.options)

    def __call__(
        self, state: TrainState, batch: Batch, loss: float, gradient_squares: np.ndarray
    ) -> Fault:
        """`state` is the one that the step began with, and left unchanged."""
        with np.errstate(over="ignore"):
            has_gradient = np.isfinite(gradient_squares.sum())
        if math.isfinite(loss) and has_gradient:
            return self._in_update(state, batch)
        table, weights = jax.device_get(self._passes(state, batch))
        if not math.isfinite(loss):
            spoilt = _where(parameters.leaf_paths(state.params), ~np.isfinite(weights))
            return _in_forward_pass(table, spoilt)
        if fault := _in_backward_pass(table):
            return fault
        # Every activation's gradient is finite, so it is a parameter's own, or only its square.
        paths = Layers(self._compiled.abstract_model).parameters
        sizes = np.nan_to_num(gradient_squares, nan=np.inf, posinf=np.inf)
        turn = {path: at for at, path in enumerate(table.paths)}
        last = max(_where(paths, sizes == sizes.max()), key=lambda path: turn.get(path[:-1], -1))
        return _fault(last, "the norm of the gradient of {}")

    def _both_passes(self, state: TrainState, batch: Batch) -> tuple[Table, Array]:
        def measure(loss: Any, model: nnx.Module, rows: Batch, counts: Any) -> tuple[Table, tuple]:
            tables = _Checking().tables(loss, model, rows, counts)
            return tables.get("ends", Table(jnp.zeros((0, 4), jnp.float32), ())), ()

        compiled = self._compiled
        table, _ = compiled.measure(measure, state, batch, batch, compiled.microbatches)
        return table, parameters.largest_magnitudes(state.params, compiled.layout)

    def _spoilt_by_update(self, state: TrainState, batch: Batch) -> Any:
        old = state.params, state.variables, state.optimizer
        new = self._compiled.propose(state, batch)
        return jax.tree.map(_is_spoilt, new, old)

    def _in_update(self, state: TrainState, batch: Batch) -> Fault:
        params, variables, optimizer = jax.device_get(self._update(state, batch))
        for tree, what in ((params, "the update of {}"), (variables, "the new value of {}")):
            if spoilt := _where(parameters.leaf_paths(tree), jax.tree.leaves(tree)):
                return _fault(spoilt[0], what)
        owners: list[Any] = []
        self._compiled.layout.map_with_parameter(
            lambda path, flag: owners.append(path) if path and flag else None, optimizer
        )
        if owners:
            return _fault(owners[0], "the optimizer's state for {}")
        return Fault("optimizer", "the optimizer's state")


class _Checking(Watch):
    """Counts the calls of each module whose input, output or their gradients are not finite."""

    sizes: ClassVar[Mapping[str, int]] = {"ends": 4}

    def call(self, path: Path, method: Callable, /, *args: Any, **options: Any) -> Any:
        def checked(tree: Any, value: int, gradient: int) -> Any:
            def both(known: Array, dy: list[Array]) -> Array:
                return known + _flag(dy, gradient)

            return with_floats(tree, lambda xs: tap(self.probe("ends"), xs, _flag(xs, value), both))

        # Only the first argument, since a mask among the others may hold infinities.
        result = method(*checked(args[:1], _INPUT, _INPUT_GRADIENT), *args[1:], **options)
        return checked(result, _OUTPUT, _OUTPUT_GRADIENT)


def _flag(arrays: list[Array], column: int) -> Array:
    is_finite = jnp.stack([jnp.isfinite(lax.stop_gradient(x)).all() for x in arrays]).all()
    return (~is_finite & (jnp.arange(4) == column)).astype(jnp.float32)


def _in_forward_pass(table: Table, spoilt_weights: list[Path]) -> Fault:
    ends = table.values.T
    if made := _innermost(table.paths, ends[_OUTPUT] > ends[_INPUT]):
        own = [path for path in spoilt_weights if path[: len(made[0])] == made[0]]
        cause = f", whose parameter {own[0][-1]} is not finite" if own else ""
        return Fault(name := name_of(made[0]), f"the output of {name}{cause}")
    if spoilt_weights:
        return _fault(spoilt_weights[0], "the parameter {}")
    if given := _where(table.paths, ends[_INPUT] > 0):
        return _fault(given[0], "the input of {}")
    return Fault("loss", "the loss, which came after every layer")


def _in_backward_pass(table: Table) -> Fault | None:
    ends = table.values.T
    if made := _innermost(table.paths, ends[_INPUT_GRADIENT] > ends[_OUTPUT_GRADIENT]):
        return _fault(made[-1], "the gradient that {} passed back")
    if given := _innermost(table.paths, ends[_OUTPUT_GRADIENT] > 0):
        return _fault(given[-1], "the gradient that came back to {}")
    return None


def _where(paths: Sequence[Path], flags: Any) -> list[Path]:
    return [path for path, flag in zip(paths, flags, strict=True) if flag]


def _innermost(paths: Sequence[Path], flags: Any) -> list[Path]:
    """Those flagged, less any that holds another."""
    flagged = _where(paths, flags)
    outer = {path[:end] for path in flagged for end in range(len(path))}
    return [path for path in flagged if path not in outer]


def _fault(path: Path, what: str) -> Fault:
    return Fault(name := name_of(path), what.format(name))


def _is_spoilt(x: Array, before: Array) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    return ~(jnp.isfinite(x) | (x == before)).all() if is_float else jnp.array(False)
