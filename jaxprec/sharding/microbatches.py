"""Micro-batches of a loss that was written for a whole batch, with the whole batch's result.

What needs no trained weight, such as a count of labels, is computed first from the whole batch. In
a micro-batch, each other sum over rows is multiplied by the number of micro-batches, and so
estimates the whole batch's. A loss that is linear in those sums is the mean of its estimates.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprec.dtypes import wide_dtype
from jaxprec.errors import InputError
from jaxprec.parallel.explicit import Dims, dims_of, to_spec
from jaxprec.parallel.mesh import count_devices, nearest_divisor
from jaxprec.programs.edits import Editor, Place, part_of, variables
from jaxprec.programs.replay import bind, replay
from jaxprec.sharding.row_flow import Body, Op, differ, find
from jaxprec.sharding.row_rules import Kind, Mixing, Value, draws_for_rows, joined, row_dims


class Microbatches:
    """Micro-batch i has every `count`th row from row i, so that no row leaves its device."""

    def __init__(
        self,
        program: Any,
        trace: Callable[[list[Any]], Any],
        wanted: Sequence[int],
        is_batch: Sequence[bool],
        is_trained: Sequence[bool],
        count: int,
    ):
        """Args:

        program: The loss for the whole batch.
        trace: Gives it for other abstract inputs.
        wanted: The results to compute. The first is the loss.
        is_batch, is_trained: For each input.
        """
        self.count, self._is_batch = count, is_batch
        batch = [x for x, has_rows in zip(program.in_avals, is_batch, strict=True) if has_rows]
        self._rows = _check_rows(batch, count)
        avals = [
            x.update(shape=(self._rows // count, *x.shape[1:])) if has_rows else x
            for x, has_rows in zip(program.in_avals, is_batch, strict=True)
        ]
        try:
            micro = trace(avals)
        except Exception as error:
            raise InputError(
                f"With microbatches={count}, the loss must take {self._rows // count} rows for "
                f"its {self._rows}, but it raised {type(error).__name__}. Each array argument with "
                f"{self._rows} rows is split: pass all of the batch so, and close over the rest."
            ) from error
        self._whole, micro = _inlined(program), _inlined(micro)
        whole, self._micro = self._whole.jaxpr, micro.jaxpr
        self._body = Body.of(self._micro, is_averaged=True)
        _refuse(self._body.pair_with(Body.of(whole, is_averaged=True)))
        constants = self._micro.constvars, whole.constvars
        if len(constants[0]) != len(constants[1]) or any(map(row_dims, *constants)):
            _refuse(Mixing("it has a NumPy array with a value for each row"))
        self._twins = dict(zip(self._micro.invars, whole.invars, strict=True))
        for op in self._body.ops:
            self._twins.update(zip(op.equation.outvars, op.twin.outvars, strict=True))

        self._trained = {x for x, flag in zip(self._micro.invars, is_trained, strict=True) if flag}
        self._known: list[Any] = []
        self._values = self._follow()
        self._loss, *others = (self._micro.outvars[index] for index in wanted)
        if self._loss in variables([self._loss]) and self._loss in self._trained:
            _refuse(*self._values[self._loss].mixings)
        self._results = [whole.outvars[index] for index in wanted]
        self._collected = self._nearest_sound([self._loss, *others])

    def _follow(self) -> dict[Any, Value]:
        pairs = zip(self._micro.invars, self._is_batch, strict=True)
        values = {x: Value(Kind.DATA if has_rows else Kind.FIXED) for x, has_rows in pairs}
        for op in self._body.ops:
            results = op.run([find(values, x) for x in op.equation.invars], self._rows)
            if not self._trained.isdisjoint(variables(op.equation.invars)):
                self._trained.update(op.equation.outvars)
                if op.has_authors_gradient and (mixing := _mixing_in_gradient(op)):
                    results = [joined(x, Value(Kind.DATA, (mixing,))) for x in results]
            for x, value in zip(op.equation.outvars, results, strict=True):
                sizes, is_untrained = self._row_sizes(x), x not in self._trained
                if is_untrained and not sizes and value.kind > Kind.FIXED:
                    self._known.append(x)
                    value = Value(Kind.COUNT if value.kind == Kind.COUNT else Kind.FIXED)
                elif is_untrained and sizes == [self._rows] and value.mixings:
                    # Rows that meet before they reach a weight, as in mixup.
                    self._known.append(x)
                    value = Value(Kind.DATA)
                values[x] = value
        return values

    def _row_dims(self, x: Any) -> list[int]:
        return [*row_dims(x, self._twins[x])]

    def _row_sizes(self, x: Any) -> list[int]:
        """In the whole batch."""
        return [self._twins[x].aval.shape[dim] for dim in self._row_dims(x)]

    def _nearest_sound(self, results: Sequence[Any]) -> list[Any]:
        """What the micro-batches must give. A result such as a perplexity is made from it later."""
        needed, sound = set(variables(results)), []
        for equation in reversed(self._micro.eqns):
            for x in (x for x in equation.outvars if x in needed and x in self._trained):
                if self._values[x].mixings or self._row_sizes(x) not in ([], [self._rows]):
                    needed.update(variables(equation.invars))
                else:
                    sound.append(x)
        return sound

    def before(self, inputs: Sequence[Any]) -> list[Any]:
        """What every micro-batch needs to know of the whole batch."""
        return self._on_whole_batch(inputs, {}, [self._twins[x] for x in self._known])

    def one(self, inputs: Sequence[Any], known: Sequence[Any], index: Array) -> list[Any]:
        """Micro-batch `index`'s part of the loss, and then what `after` needs."""
        take = functools.partial(_take, rows=self._rows, count=self.count, index=index)
        own = (
            take(x, 0) if has_rows else x
            for x, has_rows in zip(inputs, self._is_batch, strict=True)
        )
        given = dict(zip(self._micro.constvars, self._whole.consts, strict=True))
        given |= zip(self._micro.invars, own, strict=True)
        for x, value in zip(self._known, known, strict=True):
            given[x] = take(value, *dims) if (dims := self._row_dims(x)) else value
        part = part_of(self._micro.eqns, [*given], [self._loss, *self._collected], effects=True)
        editor = _Estimator(self._body, self.count, take)
        loss, *collected = replay(part, [*given.values()], editor.apply, given.get)
        return [loss / self.count, *collected]

    def after(self, inputs: Sequence[Any], collected: Sequence[Array]) -> list[Any]:
        """The wanted results, from those of `one`, stacked."""
        given = {}
        for x, stack in zip(self._collected, collected, strict=True):
            if dims := self._row_dims(x):
                given[self._twins[x]] = _interleaved(stack, dims[0])
            else:
                given[self._twins[x]] = (
                    _mean(stack) if self._values[x].kind > Kind.FIXED else stack[0]
                )
        return self._on_whole_batch(inputs, given, self._results)

    def _on_whole_batch(
        self, inputs: Sequence[Any], given: dict[Any, Any], wanted: Sequence[Any]
    ) -> list[Any]:
        jaxpr = self._whole.jaxpr
        given = given | dict(zip(jaxpr.constvars, self._whole.consts, strict=True))
        given |= zip(jaxpr.invars, inputs, strict=True)
        return replay(part_of(jaxpr.eqns, [*given], wanted), [*given.values()], store=given.get)


class _Estimator(Editor):
    """Gives a micro-batch the whole batch's counts, its own random numbers, and estimated sums."""

    def __init__(self, body: Body, count: int, take: Callable[[Array, int], Array]):
        self._ops, self._count, self._take = dict(_edited(body, ())), count, take
        super().__init__(self._ops)

    def edit(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        op = self._ops[self.place(equation)]
        pairs = zip(inputs, equation.invars, op.twin.invars, strict=True)
        inputs = [other.val if differ(own, other) else x for x, own, other in pairs]
        if draws_for_rows(equation, op.twin):
            dims = map(row_dims, equation.outvars, op.twin.outvars)
            drawn = zip(bind(op.twin, inputs), dims, strict=True)
            return [self._take(x, *dims) if dims else x for x, dims in drawn]
        results = self.unedited(equation, inputs)
        if not op.totals:
            return results
        return [
            x * self._count if is_total else x
            for x, is_total in zip(results, op.totals, strict=True)
        ]


def _edited(body: Body, around: Place) -> Iterator[tuple[Place, Op]]:
    for op in (op for op in body.ops if op.is_averaged):
        place, equation = (id(op.equation), *around), op.equation
        counts = any(map(differ, equation.invars, op.twin.invars))
        if counts or any(op.totals) or draws_for_rows(equation, op.twin):
            yield place, op
        for inner in op.bodies:
            yield from _edited(inner, place)


def _inlined(program: Any) -> Any:
    """Without its outer `jit`s, such as `jnp.mean`'s, inside which a count would be hidden."""

    def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive.name != "jit":
            return bind(equation, inputs)
        return replay(equation.params["jaxpr"], inputs, apply, inlined=True)

    return jax.make_jaxpr(lambda *inputs: replay(program, inputs, apply))(*program.in_avals)


def _mixing_in_gradient(op: Op) -> Mixing | None:
    """A backward pass of the author's own may mix rows that the forward pass keeps apart."""
    atoms, twins = op.equation.invars, op.twin.invars
    if not any(map(row_dims, atoms, twins)):
        return None

    def traced(equation: Any) -> Any:
        def pullback(*operands: Any) -> Any:
            results, backward = jax.vjp(lambda *xs: [*bind(equation, [*xs])], *operands)
            return jax.tree.leaves(backward(results))

        return jax.make_jaxpr(pullback)(*(x.aval for x in equation.invars)).jaxpr

    body = Body.of(traced(op.equation))
    if unlike := body.pair_with(Body.of(traced(op.twin))):
        return unlike
    inputs = [
        Value(Kind.DATA if row_dims(*pair) else Kind.FIXED)
        for pair in zip(atoms, twins, strict=True)
    ]
    return next((mixing for x in body.run(inputs, 1) for mixing in x.mixings), None)


def _refuse(mixing: Mixing | None = None, *others: Mixing) -> None:
    if mixing:
        raise InputError(
            f"Micro-batches would change this loss: {mixing}. Set microbatches to 1, or make the "
            "loss a sum or a mean over the rows, in which no row's term depends on another row."
        )


def _check_rows(batch: Sequence[Any], count: int) -> int:
    if not batch:
        raise InputError(
            f"With microbatches={count}, the batch must be an argument of the loss, but it has no "
            "array with rows. Pass the batch after the model, in place of closing over it."
        )
    rows = batch[0].shape[0]
    shards = max(count_devices(x.sharding.mesh, dims_of(x)[0]) for x in batch)
    if rows % (shards * count):
        own = f"Each device's {rows // shards}" if shards > 1 else f"The batch's {rows}"
        raise InputError(
            f"{own} rows do not divide into {count} micro-batches. The nearest number that works "
            f"is microbatches={nearest_divisor(rows // shards, count)}."
        )
    return rows


def _take(x: Array, dim: int, *, rows: int, count: int, index: Array) -> Array:
    """A micro-batch's part of a dimension that has as many elements for each row."""
    size, dims = x.shape[dim], dims_of(x)
    parts = [rows // count, count, size // rows]
    split = _reshaped(x, dim, dim + 1, parts, [*dims[: dim + 1], (), (), *dims[dim + 1 :]])
    own = lax.dynamic_index_in_dim(split, index, dim + 1, keepdims=False)
    return _reshaped(own, dim, dim + 2, [size // count], dims)


def _interleaved(stack: Array, dim: int) -> Array:
    """The inverse of `_take`, from all the micro-batches' parts."""
    x = jnp.moveaxis(stack, 0, dim + 1)
    return _reshaped(x, dim, dim + 2, [x.shape[dim] * len(stack)], dims_of(stack)[1:])


def _reshaped(x: Array, start: int, end: int, sizes: Sequence[int], dims: Dims) -> Array:
    shape = (*x.shape[:start], *sizes, *x.shape[end:])
    return lax.reshape(x, shape, out_sharding=to_spec(dims) if any(dims) else None)


def _mean(stack: Array) -> Array:
    if jnp.issubdtype(stack.dtype, jnp.inexact):
        return stack.astype(wide_dtype(stack.dtype)).mean(0).astype(stack.dtype)
    whole, rest = jnp.divmod(stack, len(stack))
    return (whole.sum(0) + rest.sum(0) // len(stack)).astype(stack.dtype)
