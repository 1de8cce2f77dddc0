"""The ways in which a loss applies a weight to its rows, each as one device computes it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxprec.dtypes import is_narrow, wide_dtype
from jaxprec.matmul import Quantizing, Shard, Weight, matmul
from jaxprec.matmul.general import Dense, Shards
from jaxprec.matmul.weight import Prepared
from jaxprec.parallel.collectives import Axes, all_gather
from jaxprec.parallel.explicit import Dims
from jaxprec.parallel.per_device import Labels
from jaxprec.programs.marked import marked_p


@dataclasses.dataclass(frozen=True)
class Use:
    """`y = fn(x, w)`, linear in `w`. Dimensions with one label are sharded alike.

    Attributes:
      whole: The labels of which `fn` cannot take a shard.
      dtype: To which the weight may be rounded before it travels.
      is_product: Whether a remat policy that keeps matmuls would keep `y`.
    """

    fn: Callable[[Array, Array], Array]
    x: Labels
    w: Labels
    y: Labels
    dtype: DTypeLike
    whole: Labels = ()
    is_product: bool = False

    @property
    def identity(self) -> str:
        return repr(self)

    def gather(
        self, w: Array, prepared: Prepared | None, over: Dims, grad_dtype: DTypeLike
    ) -> Weight:
        """What `apply` takes, from a device's shard. The gradient has the dtype of its value."""
        return Weight(gathered(w.astype(self.dtype), over).astype(wide_dtype(w.dtype)))

    def apply(self, x: Array, weight: Weight, axes: Mapping[str, Axes]) -> Array:
        """`axes` are those that shard each label."""
        return self.fn(x, weight.value)


@dataclasses.dataclass(frozen=True)
class Matmul(Use):
    """One of ours, in any format."""

    fn: Dense

    @property
    def identity(self) -> str:
        return f"{self!r} {type(self.fn.backend).__module__}"

    @property
    def is_quantized(self) -> bool:
        """And so worth quantizing before it travels."""
        return isinstance(self.fn.backend, Quantizing) and not self.fn.batch

    def as_matrix(self, w: Array) -> Array:
        """A weight, or a stack of them."""
        first = w.ndim - len(self.w)
        summed, columns = (w.shape[first:][at] for at in self._groups)
        return w.reshape(*w.shape[:first], math.prod(summed), math.prod(columns))

    @property
    def _groups(self) -> tuple[slice, slice]:
        return slice(self.fn.summed), slice(self.fn.summed, None)

    def gather(
        self, w: Array, prepared: Prepared | None, over: Dims, grad_dtype: DTypeLike
    ) -> Weight:
        backend = self.fn.backend
        dtype = backend.dtype if is_narrow(grad_dtype) else wide_dtype(backend.dtype)
        whole = gathered(w.astype(backend.dtype), over)
        if not prepared and self.is_quantized and (shard := self._shard(over, grad_dtype)):
            layouts = backend.quantize_weight(self.as_matrix(w.astype(backend.dtype)), shard)
            prepared = layouts and tuple(backend.gather_weight(x, shard) for x in layouts)
        # Beside the bytes, the value gives only a shape and a dtype, and is never gathered.
        return Weight(jnp.zeros(whole.shape, dtype) if prepared else whole.astype(dtype), prepared)

    def _shard(self, over: Dims, grad_dtype: DTypeLike) -> Shard | None:
        """If the weight's shard is some rows of its matrix, or some columns."""
        split = [dim for dim, axes in enumerate(over) if axes]
        if split not in ([0], [self.fn.summed]):
            return None
        return Shard(-2 if split[0] < self.fn.summed else -1, over[split[0]], grad_dtype)

    def apply(self, x: Array, weight: Weight, axes: Mapping[str, Axes]) -> Array:
        op, w, free = self.fn, weight.value, x.ndim - self.fn.summed
        labels = self.x[:free], self.x[free:], self.y[free:]
        shards = Shards(*([axes.get(label, ()) for label in own] for own in labels))
        if op.batch:
            return op.on_device(x, w, shards, weight.draws)
        rows, columns, matrix = x.shape[:free], w.shape[op.summed :], self.as_matrix(w)
        x = x.reshape(math.prod(rows), len(matrix))
        dither = shards.dither(op, rows, columns, weight.draws)
        y = matmul(x, Weight(matrix, weight.prepared), op.backend, op.dtype, shards.axes, dither)
        return y.reshape(rows + columns)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A primitive on shards. If `is_wide`, it computes in FP32, and so does its gradient's sum."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    position: int
    """Of the weight among its two operands."""
    dtypes: tuple[Any, Any]
    """The weight's and the result's."""
    is_wide: bool

    def __call__(self, x: Array, w: Array) -> Array:
        x = x.astype(wide_dtype(x.dtype)) if self.is_wide else x
        w = w if self.is_wide else w.astype(self.dtypes[0])
        operands = (x, w) if self.position else (w, x)
        return self.primitive.bind(*operands, **dict(self.params)).astype(self.dtypes[1])


def use_of(equation: Any, position: int) -> Use | None:
    """What an equation does with its operand at `position`, if that is a use that we know."""
    if equation.primitive is marked_p:
        return _marked(equation.params["op"], *(x.aval for x in equation.invars))
    name, params = equation.primitive.name, equation.params
    if name not in _LABELLED or (labels := _LABELLED[name](equation)) is None:
        return None
    *operands, y, whole = labels
    dtypes = equation.invars[position].aval.dtype, equation.outvars[0].aval.dtype
    is_product = name in ("dot_general", "conv_general_dilated")
    local = {key: None if key == "out_sharding" else value for key, value in params.items()}
    fn = _Bound(equation.primitive, tuple(local.items()), position, dtypes, not is_product)
    return Use(fn, operands[1 - position], operands[position], y, dtypes[0], whole, is_product)


def _marked(op: Any, x: Any, w: Any) -> Use:
    if not isinstance(op, Dense):
        rows, features = labelled("row", x.ndim), labelled("feature", w.ndim - 1)
        return Use(op, rows, ("entry", *features), rows + features, op.dtype, ("entry",))
    batch, summed = labelled("batch", op.batch), labelled("summed", op.summed)
    rows = labelled("row", x.ndim - op.batch - op.summed)
    columns = labelled("column", w.ndim - op.batch - op.summed)
    labels = batch + rows + summed, batch + summed + columns, batch + rows + columns
    return Matmul(op, *labels, op.backend.dtype, is_product=True)


Labelled = tuple[Labels, Labels, Labels, Labels]
"""The labels of two operands, those of the result, and those that must be whole."""


def _dot(equation: Any) -> Labelled:
    left, right = (labelled(f"of{at}_", x.aval.ndim) for at, x in enumerate(equation.invars))
    summed, batch = ([*zip(*dims, strict=True)] for dims in equation.params["dimension_numbers"])
    shared = {right[b]: left[a] for a, b in summed + batch}
    right = tuple(shared.get(label, label) for label in right)
    free = (label for label in left + right if label not in shared.values())
    return left, right, (*(left[a] for a, _ in batch), *free), ()


def _convolution(equation: Any) -> Labelled | None:
    """Only the batch is sharded: a window would need its neighbour's edge."""
    if equation.params["batch_group_count"] != 1:
        return None
    x, w, y = _unrelated(equation)
    numbers = equation.params["dimension_numbers"]
    x[numbers.lhs_spec[0]] = y[numbers.out_spec[0]] = "row"
    return tuple(x), tuple(w), tuple(y), tuple(label for label in x + w + y if label != "row")


def _gather(equation: Any) -> Labelled | None:
    numbers = equation.params["dimension_numbers"]
    if numbers.operand_batching_dims:
        return None
    table, indices, y = _unrelated(equation)
    rows = [label for dim, label in enumerate(y) if dim not in numbers.offset_dims]
    indices[:-1] = rows
    whole = tuple(label for label in table + indices + y if label not in rows)
    return tuple(table), tuple(indices), tuple(y), whole


def _elementwise(equation: Any) -> Labelled:
    shape = equation.outvars[0].aval.shape
    left, right = (
        tuple(
            f"dim{dim}" if size == shape[dim] else f"of{at}_{dim}"
            for dim, size in enumerate(x.aval.shape)
        )
        for at, x in enumerate(equation.invars)
    )
    return left, right, labelled("dim", len(shape)), ()


_LABELLED: dict[str, Callable[[Any], Labelled | None]] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "mul": _elementwise,
}


def _unrelated(equation: Any) -> list[list[str]]:
    arrays = [*equation.invars, *equation.outvars]
    return [list(labelled(f"of{at}_", x.aval.ndim)) for at, x in enumerate(arrays)]


def labelled(stem: str, count: int) -> Labels:
    return tuple(f"{stem}{index}" for index in range(count))


def gathered(x: Array, over: Dims) -> Array:
    split = [(axes, dim) for dim, axes in enumerate(over) if axes]
    return functools.reduce(lambda x, along: all_gather(x, *along), split, x)
