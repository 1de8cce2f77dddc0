"""One use of a weight on a user's mesh, with our collectives in place of the partitioner's.

Rows stay where they are. Over the axes that shard them, the weight is all-gathered for the use, and
its gradient crosses narrow and is added in FP32. Its other axes stay, as in tensor parallelism.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul import Weight
from jaxprec.matmul.dither import Draws
from jaxprec.matmul.weight import Prepared
from jaxprec.parallel.collectives import Axes, all_gather, all_reduce, reduce_scatter
from jaxprec.parallel.explicit import Dims, dims_of
from jaxprec.parallel.mesh import count_devices, dividing_axes, split_axes
from jaxprec.parallel.per_device import Labels, Local, is_one_device, per_device
from jaxprec.sharding.quantized_ahead import Blocks
from jaxprec.sharding.replica_sums import Sum
from jaxprec.sharding.uses import Matmul, Use, labelled


@dataclasses.dataclass(frozen=True)
class _Split:
    """Attributes:

    axes: Those that shard each label during the use.
    stored: For each of the weight's dimensions, the further axes that shard it at rest.
    spare: Its dimensions that are whole at rest, and sharded only because the activations' are.
    """

    use: Use
    axes: dict[str, Axes]
    stored: Dims
    spare: list[int]

    @classmethod
    def of(
        cls, use: Use, mesh: AbstractMesh, sizes: dict[str, int], x: Dims, w: Dims, y: Dims
    ) -> "_Split":
        axes: dict[str, Axes] = dict.fromkeys(sizes, ())
        taken: set[str] = set()

        def claim(label: str, wanted: Sequence[str]) -> None:
            if label not in use.whole:
                free = [axis for axis in wanted if axis not in taken]
                axes[label] = dividing_axes(mesh, sizes[label], free, axes[label])
                taken.update(axes[label])

        activations = [*zip(use.x, x, strict=True), *zip(use.y, y, strict=True)]
        for label, own in activations:
            if label not in use.w and not axes[label]:
                claim(label, own)
        # Beside Explicit axes, nothing says how the Auto ones are used.
        for label in use.y if mesh.explicit_axes else ():
            claim(label, () if label in use.w else split_axes(mesh, mesh.auto_axes))
        stored = []
        for label, own in zip(use.w, w, strict=True):
            claim(label, own)
            both = dividing_axes(mesh, sizes[label], own, axes[label])
            stored.append(both[len(axes[label]) :])
        taken.update(*stored)
        whole = [label for at, label in enumerate(use.w) if not (axes[label] or stored[at])]
        for label, own in activations:
            if label in whole and not axes[label]:
                claim(label, own)
        return cls(use, axes, stored, [use.w.index(label) for label in whole if axes[label]])

    def dims(self, labels: Labels) -> Dims:
        return [self.axes[label] for label in labels]

    @property
    def weight(self) -> Dims:
        return [a + b for a, b in zip(self.dims(self.use.w), self.stored, strict=True)]

    @property
    def gradient(self) -> Dims:
        return [() if dim in self.spare else axes for dim, axes in enumerate(self.weight)]

    def summed_into(self, labels: Labels) -> Axes:
        """The axes over which devices hold partial sums of an array with these labels."""
        return sum((axes for label, axes in self.axes.items() if label not in labels), ())

    def finish(self, gradient: Array, dtype: DTypeLike) -> Array:
        """From a device's gradient of the gathered weight to the batch's, sharded as at rest."""
        rows = self.summed_into(self.use.w)
        for dim, stored in enumerate(self.stored):
            for is_summed, group in itertools.groupby(stored, rows.__contains__):
                if is_summed:
                    gradient = reduce_scatter(gradient.astype(dtype), tuple(group), dim)
                else:
                    size = gradient.shape[dim] // lax.axis_size(axes := tuple(group))
                    gradient = lax.dynamic_slice_in_dim(
                        gradient, lax.axis_index(axes) * size, size, dim
                    )
        replicas = tuple(axis for axis in rows if not any(axis in own for own in self.stored))
        gradient = Sum(None, replicas, dtype)(gradient) if replicas else gradient
        for dim in self.spare:
            gradient = all_gather(gradient.astype(dtype), self.weight[dim], dim)
        return gradient


@dataclasses.dataclass(frozen=True)
class ShardedUse:
    """Attributes:

    result: The abstract value of `y`.
    """

    use: Use
    result: Any
    grad_dtype: DTypeLike

    def __call__(
        self, x: Array, w: Array, ahead: Prepared | None = None, draws: Draws | None = None
    ) -> Array:
        """`ahead` is `w` as `quantize_ahead` gives it."""
        is_local = is_one_device() or jax.sharding.get_abstract_mesh().manual_axes
        if is_local and isinstance(self.use, Matmul):
            return self.use.apply(x, Weight(w, ahead, draws=draws), {})
        return _apply(self, x, w, ahead, draws)

    def _splitter(self, x: Array, w: Array) -> Any:
        labels, shapes = self.use.x + self.use.w + self.use.y, x.shape + w.shape + self.result.shape
        sizes = dict(zip(labels, shapes, strict=True))
        return functools.partial(_Split.of, self.use, jax.sharding.get_abstract_mesh(), sizes)

    def _weight(self, w: Array, ahead: Prepared | None) -> list[tuple[Array, Labels]]:
        """Labelled apart from the activations, or XLA might shard those as the weight is."""
        own = tuple(f"weight_{label}" for label in self.use.w)
        arrays = enumerate(jax.tree.leaves(ahead))
        return [(w, own), *((x, labelled(f"array{at}_", x.ndim)) for at, x in arrays)]

    def _gatherer(
        self, split: _Split, shape: Sequence[int], ahead: list[Dims], mesh: AbstractMesh
    ) -> tuple[Callable[..., Weight], list[Dims]]:
        """What gives the use its weight from a device's shards, and how those must be sharded.

        Args:
          ahead: How the arrays that were quantized ahead are sharded now.
        """
        use, blocks = self.use, None
        if ahead and isinstance(use, Matmul):
            whole = Blocks.of(use, shape)
            # Where a shard splits a block, XLA drops what was quantized ahead as unused.
            if whole.as_weights(dims := whole.dims(mesh, split.weight)) == split.weight:
                blocks, ahead = whole, whole.of_each(dims)

        def gather(w: Array, arrays: Sequence[Array], *, again: bool = False) -> Weight:
            if again and any(split.stored):
                # Or XLA would see the forward pass's gather again, and keep its result.
                w, arrays = (w, _apart(arrays)) if blocks else (_apart(w), arrays)
            prepared = blocks.gather(arrays, split.stored) if blocks else None
            return use.gather(w, prepared, split.stored, self.grad_dtype)

        return gather, [split.weight, *ahead]

    def _sends_rows(self, x: Array, w: Array) -> bool:
        """Whether it looks up so few rows that they are fewer bytes than the table's gradient."""
        sizes = (
            self.result.size * self.result.dtype.itemsize,
            w.size * jnp.finfo(self.grad_dtype).bits,
        )
        return jnp.issubdtype(x.dtype, jnp.integer) and sizes[0] < sizes[1] // 8

    def _identity(self, name: str) -> str:
        return f"{name} {self.use.identity} {jnp.dtype(self.grad_dtype)}"

    def forward(self, x: Array, w: Array, ahead: Prepared | None) -> Array:
        use, splitter, mesh = self.use, self._splitter(x, w), jax.sharding.get_abstract_mesh()

        def choose(operands: list[Dims], results: list[Dims]) -> Local:
            split = splitter(operands[0], operands[2], results[0])
            gather, of_weight = self._gatherer(split, w.shape, operands[3:], mesh)

            def on_device(x: Array, _: Array, w: Array, *arrays: Array) -> list[Array]:
                y = use.apply(x, gather(w, arrays), split.axes)
                return [all_reduce(y, split.summed_into(use.y))]

            given = [split.dims(use.x), operands[1], *of_weight]
            return Local(on_device, given, [split.dims(use.y)])

        # The weight's axes do reach the result, but through this, which is never computed. XLA
        # propagates through a broadcast last of all, so the rows get any axis that both want.
        hint = lax.broadcast(w.max([at for at, x in enumerate(use.w) if x not in use.y]), (2,))
        kept = ("hint", *(label for label in use.w if label in use.y))
        operands = [(x, use.x), (hint, kept), *self._weight(w, ahead)]
        result = dims_of(self.result), use.y
        return per_device(choose, operands, [result], self._identity("forward"))[0]

    def backward(
        self, x: Array, w: Array, ahead: Prepared | None, draws: Draws | None, dy: Array
    ) -> tuple:
        use, splitter, mesh = self.use, self._splitter(x, w), jax.sharding.get_abstract_mesh()
        has_dx, sends_rows = jnp.issubdtype(x.dtype, jnp.inexact), self._sends_rows(x, w)
        words, kind = jax.tree.flatten(draws)

        def choose(operands: list[Dims], _: list[Dims]) -> Local:
            operands = operands[len(words) :]
            x_dims, y_dims = ([()] * len(dims) if sends_rows else dims for dims in operands[:2])
            split = splitter(x_dims, operands[2], y_dims)
            gather, of_weight = self._gatherer(split, w.shape, operands[3:], mesh)

            def on_device(*shards: Array) -> list[Array]:
                own, (x, dy, w, *arrays) = shards[: len(words)], shards[len(words) :]
                weight, draws = gather(w, arrays, again=True), jax.tree.unflatten(kind, own)

                def apply(x: Array, value: Array) -> Array:
                    return use.apply(x, Weight(value, weight.prepared, draws=draws), split.axes)

                dx, dw = jax.vjp(apply, x, weight.value)[1](dy)
                dw = split.finish(dw, self.grad_dtype).astype(w.dtype)
                return [dw, all_reduce(dx, split.summed_into(use.x))] if has_dx else [dw]

            given = [split.dims(use.x), split.dims(use.y), *of_weight]
            whole: list[Dims] = [[()] * word.ndim for word in words]
            return Local(on_device, whole + given, [split.gradient, given[0]][: 1 + has_dx])

        weight = self._weight(w, ahead)
        results = [(dims_of(w), weight[0][1]), (dims_of(x), use.x)][: 1 + has_dx]
        operands = [(word, labelled("key", word.ndim)) for word in words]
        operands += [(x, use.x), (dy, use.y), *weight]
        dw, *dx = per_device(choose, operands, results, self._identity(f"backward {kind}"))
        return dx[0] if dx else None, dw, None, None


_apart = lax.optimization_barrier


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(
    use: ShardedUse, x: Array, w: Array, ahead: Prepared | None, draws: Draws | None
) -> Array:
    return use.forward(x, w, ahead)


_apply.defvjp(
    lambda use, x, w, ahead, draws: (use.forward(x, w, ahead), (x, w, ahead, draws)),
    lambda use, operands, dy: use.backward(*operands, dy),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def broadcast(result: Any, dims: tuple[int, ...], grad_dtype: DTypeLike, w: Array) -> Array:
    """`w` for every row, as a bias is. `dims` are its own among those of the aval `result`."""
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    sharding = result.sharding if is_explicit else None
    return lax.broadcast_in_dim(w, result.shape, dims, out_sharding=sharding)


def _sum_rows(
    result: Any, dims: tuple[int, ...], grad_dtype: DTypeLike, w: Array, dy: Array
) -> tuple[Array]:
    y = tuple(f"dim{dim}" for dim in range(dy.ndim))
    pairs = zip(dims, w.shape, strict=True)
    own = tuple(y[dim] if size == dy.shape[dim] else f"one{dim}" for dim, size in pairs)
    use, mesh = Use(jnp.add, (), own, y, w.dtype), jax.sharding.get_abstract_mesh()
    sizes = dict(zip(own + y, w.shape + dy.shape, strict=True))
    rows = [dim for dim, label in enumerate(y) if label not in own]

    def choose(operands: list[Dims], _: list[Dims]) -> Local:
        split = _Split.of(use, mesh, sizes, [], operands[1], operands[0])

        def on_device(dy: Array, w: Array) -> list[Array]:
            shape = [sizes[label] // count_devices(mesh, split.axes[label]) for label in own]
            total = dy.astype(wide_dtype(dy.dtype)).sum(rows).reshape(shape)
            return [split.finish(total, grad_dtype).astype(w.dtype)]

        return Local(on_device, [split.dims(y), split.weight], [split.gradient])

    apart = tuple(f"weight_{label}" for label in own)
    identity = f"broadcast {dims} {jnp.dtype(grad_dtype)}"
    return (per_device(choose, [(dy, y), (w, apart)], [(dims_of(w), apart)], identity)[0],)


broadcast.defvjp(lambda *arguments: (broadcast(*arguments), arguments[-1]), _sum_rows)
