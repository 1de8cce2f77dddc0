"""y = x w on one device: the weight's gather, three GEMMs and the gradient's reduction.

    y = row(x) col(w)        dx = row(dy) row(w)^T        dw = col(x)^T col(dy)

row() and col() quantize in blocks along a matrix's rows and columns, so each GEMM's blocks run
along the dimension that it contracts.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul.backend import Backend, Role
from jaxprec.matmul.weight import Operand, Prepared, Shard, Weight
from jaxprec.parallel.collectives import Axes, vary_together
from jaxprec.programs.kernel_calls import MatmulCall, note_call


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend
    shard: Shard | None
    w_shape: tuple[int, ...]
    x_dtype: DTypeLike
    w_dtype: DTypeLike
    y_dtype: DTypeLike
    widths: tuple[int, ...]
    mean_factor: float
    axes: Axes
    layouts: int
    """How many quantized forms of the weight were made ahead."""

    def gather(self, operand: Operand) -> Operand:
        if not self.shard:
            return operand
        if self.layouts:
            return self.backend.gather_weight(operand, self.shard)
        return self.shard.gather(operand)

    def quantize(self, x: Array, role: Role, *, columns: bool = True) -> tuple[Operand, Operand]:
        return self.backend.quantize(self.backend.pad(x), role, columns=columns, axes=self.axes)


def matmul(
    x: Float[Array, "m k"], w: Array | Weight, backend: Backend, dtype: DTypeLike, axes: Axes = ()
) -> Float[Array, "m n"]:
    """`x @ w` in `dtype`. Each gradient has the dtype of its operand.

    `axes` names the mesh or `vmap` axes over which the operands are shards of larger ones.
    """
    return split_matmul(x, w, backend, dtype, w.shape[1:], axes=axes)[0]


def split_matmul(
    x: Float[Array, "m k"],
    w: Array | Weight,
    backend: Backend,
    dtype: DTypeLike,
    widths: Sequence[int],
    mean_factor: float = 1,
    axes: Axes = (),
) -> list[Array]:
    """`matmul`'s result in segments of columns. `mean_factor` multiplies `w`'s gradient only."""
    note_call(MatmulCall(backend, is_grouped=False))
    weight = w if isinstance(w, Weight) else Weight(w)
    x, value = vary_together(x, weight.value)
    dtypes, layouts = (x.dtype, value.dtype, dtype), len(weight.prepared or ())
    call = _Call(
        backend, weight.shard, weight.shape, *dtypes, tuple(widths), mean_factor, axes, layouts
    )
    return _matmul(call, x, value, weight.prepared)


def prepare(weight: Weight, backend: Backend) -> Weight:
    """Quantize a weight's shard ahead of its uses, so that it is done once and travels compact."""
    return dataclasses.replace(weight, prepared=backend.quantize_weight(weight.value, weight.shard))


def _quantize_segments(call: _Call, segments: Sequence[Array]) -> tuple[Operand, Operand]:
    backend = call.backend
    if len(segments) > 1 and not any(x.shape[1] % backend.block for x in segments[:-1]):
        return backend.quantize_joined([backend.pad(x) for x in segments])
    # A block would straddle two segments.
    return call.quantize(jnp.concatenate(segments, axis=1), "dy")


def _forward(
    call: _Call, x: Array, w: Array, prepared: Prepared | None, for_backward: bool = True
) -> tuple[list[Array], tuple[Operand, Operand]]:
    backend = call.backend
    if prepared:
        kept, w_columns = prepared[0], call.gather(prepared[-1])
    else:
        w = w.astype(backend.dtype)
        w_rows, w_columns = call.quantize(call.gather(w), "w")
        # Keeping a gathered weight would undo the sharding; backward gathers it again.
        kept = w if call.shard else w_rows
    x_rows, x_columns = call.quantize(x, "x", columns=for_backward)
    y = backend.gemm(x_rows, w_columns, (1, 0), call.y_dtype)
    edges = itertools.pairwise(itertools.accumulate(call.widths, initial=0))
    return [y[: len(x), start:end] for start, end in edges], (x_columns, kept)


def _weight_gradient(
    backend: Backend, x: Operand, dy: Operand, dtype: DTypeLike, factor: float
) -> Array:
    if (scaled := x if factor == 1 else backend.rescale(x, factor)) is not None:
        return backend.gemm(scaled, dy, (0, 0), dtype)
    return (backend.gemm(x, dy, (0, 0), wide_dtype(dtype)) * factor).astype(dtype)


def _backward(
    call: _Call, residuals: tuple[Operand, Operand], dy: list[Array]
) -> tuple[Array, Array, None]:
    backend, shard, (k, n) = call.backend, call.shard, call.w_shape
    x_columns, kept = residuals
    if shard and call.layouts < 2:
        # Or XLA would see the forward pass's gather again, and keep its result until now.
        kept = lax.optimization_barrier(kept)
    w_rows = call.gather(kept)
    if shard and not call.layouts:
        w_rows, _ = call.quantize(w_rows, "w", columns=False)
    dy_rows, dy_columns = _quantize_segments(call, dy)
    dx = backend.gemm(dy_rows, w_rows, (1, 1), call.x_dtype)[: len(dy[0]), :k]
    dw_dtype = shard.grad_dtype if shard else call.w_dtype
    dw = _weight_gradient(backend, x_columns, dy_columns, dw_dtype, call.mean_factor)[:k, :n]
    return dx, shard.reduce(dw, call.w_dtype) if shard else dw, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(call: _Call, x: Array, w: Array, prepared: Prepared | None) -> list[Array]:
    return _forward(call, x, w, prepared, for_backward=False)[0]


_matmul.defvjp(_forward, _backward)
