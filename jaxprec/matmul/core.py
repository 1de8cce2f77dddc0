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

from jaxprec.matmul.backend import Backend, Operand
from jaxprec.matmul.weight import Shard, Weight
from jaxprec.parallel.collectives import vary_together

Prepared = tuple[Operand, Operand] | None


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend
    shard: Shard | None
    prepared: bool
    w_shape: tuple[int, ...]
    x_dtype: DTypeLike
    w_dtype: DTypeLike
    y_dtype: DTypeLike
    widths: tuple[int, ...]
    mean_factor: float

    def gather(self, operand: Operand) -> Operand:
        block = self.backend.block if self.prepared else 1
        return self.shard.gather(operand, block) if self.shard else operand


def matmul(
    x: Float[Array, "m k"], w: Array | Weight, backend: Backend, dtype: DTypeLike
) -> Float[Array, "m n"]:
    """`x @ w` in `dtype`. Each gradient has the dtype of its operand."""
    return split_matmul(x, w, backend, dtype, w.shape[1:])[0]


def split_matmul(
    x: Float[Array, "m k"],
    w: Array | Weight,
    backend: Backend,
    dtype: DTypeLike,
    widths: Sequence[int],
    mean_factor: float = 1,
) -> list[Array]:
    """`matmul`'s result in segments of columns. `mean_factor` multiplies `w`'s gradient only."""
    weight = w if isinstance(w, Weight) else Weight(w)
    x, value = vary_together(x, weight.value)
    prepared, dtypes = weight.prepared is not None, (x.dtype, value.dtype, dtype)
    call = _Call(backend, weight.shard, prepared, weight.shape, *dtypes, tuple(widths), mean_factor)
    return _matmul(call, x, value, weight.prepared)


def prepare(weight: Weight, backend: Backend) -> Weight:
    """Quantize a weight's shard ahead of its uses, so that it is done once and travels compact."""
    if weight.shard and weight.value.shape[weight.shard.dim] % backend.block:
        # A block would straddle two devices. Each use quantizes after its gather instead.
        return weight

    def quantize(value: Array) -> tuple[Operand, Operand]:
        if value.ndim == 2:
            return quantize_padded(backend, value, stored=True)
        # Stacked layers. In a loop, XLA:CPU would convert the whole FP8 stack for each layer.
        return lax.map(quantize, value) if backend.custom_calls else jax.vmap(quantize)(value)

    return dataclasses.replace(weight, prepared=quantize(weight.value))


def quantize_padded(
    backend: Backend, x: Array, *, columns: bool = True, stored: bool = False
) -> tuple[Operand, Operand]:
    return backend.quantize(_padded(backend, x), columns=columns, stored=stored)


def _padded(backend: Backend, x: Array) -> Array:
    return jnp.pad(x.astype(backend.dtype), [(0, -size % backend.block) for size in x.shape])


def _quantize_segments(backend: Backend, segments: Sequence[Array]) -> tuple[Operand, Operand]:
    if len(segments) > 1 and not any(x.shape[1] % backend.block for x in segments[:-1]):
        return backend.quantize_joined([_padded(backend, x) for x in segments])
    # A block would straddle two segments.
    return quantize_padded(backend, jnp.concatenate(segments, axis=1))


def _forward(
    call: _Call, x: Array, w: Array, prepared: Prepared, for_backward: bool = True
) -> tuple[list[Array], tuple[Operand, Operand]]:
    backend = call.backend
    if prepared:
        kept, w_columns = prepared[0], call.gather(prepared[1])
    else:
        w = w.astype(backend.dtype)
        w_rows, w_columns = quantize_padded(backend, call.gather(w))
        # Keeping a gathered weight would undo the sharding; backward gathers it again.
        kept = w if call.shard else w_rows
    x_rows, x_columns = quantize_padded(backend, x, columns=for_backward)
    y = backend.gemm(x_rows, w_columns, (1, 0), call.y_dtype)
    edges = itertools.pairwise(itertools.accumulate(call.widths, initial=0))
    return [y[: len(x), start:end] for start, end in edges], (x_columns, kept)


def _backward(
    call: _Call, residuals: tuple[Operand, Operand], dy: list[Array]
) -> tuple[Array, Array, None]:
    backend, shard, (k, n) = call.backend, call.shard, call.w_shape
    x_columns, kept = residuals
    if shard and not call.prepared:
        # Or XLA would see the forward pass's gather again, and keep its result until now.
        kept = lax.optimization_barrier(kept)
    w_rows = call.gather(kept)
    if shard and not call.prepared:
        w_rows, _ = quantize_padded(backend, w_rows, columns=False)
    dy_rows, dy_columns = _quantize_segments(backend, dy)
    dx = backend.gemm(dy_rows, w_rows, (1, 1), call.x_dtype)[: len(dy[0]), :k]
    dw_dtype = shard.grad_dtype if shard else call.w_dtype
    dw = backend.gemm(x_columns, dy_columns, (0, 0), dw_dtype, call.mean_factor)[:k, :n]
    return dx, shard.reduce(dw, call.w_dtype) if shard else dw, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(call: _Call, x: Array, w: Array, prepared: Prepared) -> list[Array]:
    return _forward(call, x, w, prepared, for_backward=False)[0]


_matmul.defvjp(_forward, _backward)
