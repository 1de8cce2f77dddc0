"""The experts' matmul from a back end's dense GEMM.

`lax.ragged_dot` multiplies every row by every kernel. This visits each group's own rows, a tile at
a time, so the work is that of a dense matmul and at most one padded tile a group. Tiles start at
their group's first row, so no block of a quantized operand mixes two groups.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul.backend import Backend, Groups, Native, Role
from jaxprec.matmul.twins import with_derivatives_of
from jaxprec.matmul.weight import Operand

_TALLEST = 1024


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """`GroupedKernels` in tiles of `size` rows."""

    backend: Backend
    size: int
    is_one_tile: bool = False
    """Whether a tile is known to hold any group. Reverse mode cannot go through a loop of them."""

    @classmethod
    def of(cls, backend: Backend, mean_group: int) -> Self:
        # About a mean group, in whole blocks: smaller tiles cost calls, and larger ones padding.
        unit = math.lcm(32, backend.block, backend.rows_per_scale)
        return cls(backend, max(min(mean_group, _TALLEST) // unit, 1) * unit)

    def grouped_forward(
        self, x: Array, w: Operand, groups: Groups, dtype: DTypeLike
    ) -> tuple[Array, Any]:
        rows = len(x)
        residual = self._padded(x), self.backend.group_statistics(x, groups)
        forward = functools.partial(TileLoop._forward, rows=rows, dtype=dtype)
        return self._run(forward, rows, residual, w, groups), residual

    def grouped_backward(
        self, residual: Any, w: Operand, dy: Array, groups: Groups, dtypes: Sequence[DTypeLike]
    ) -> tuple[Array, Array]:
        backward = functools.partial(TileLoop._backward, dtypes=dtypes)
        return self._run(backward, len(dy), residual, w, dy, groups)

    def _run(self, one_pass: Callable, rows: int, residual: Any, *operands: Any) -> Any:
        """`one_pass`, which a second derivative can go through unless it is quantized."""
        if not isinstance(self.backend, Native):
            return one_pass(self, residual, *operands)
        whole = TileLoop(self.backend, rows, is_one_tile=True)

        def twin(residual: Any, *operands: Any) -> Any:
            return one_pass(whole, (whole._padded(residual[0][:rows]), None), *operands)

        return with_derivatives_of(twin, functools.partial(one_pass, self))(residual, *operands)

    def _forward(
        self, residual: Any, w: Operand, groups: Groups, rows: int, dtype: DTypeLike
    ) -> Array:
        backend, (x, statistics), n = self.backend, residual, jax.tree.leaves(w)[0].shape[2]

        def group(y: Array, operands: tuple[Operand, Groups, Any]) -> tuple[Array, None]:
            kernel, (first, end), of_x = operands
            w_columns = self._expert(kernel, along_rows=False)

            def tile(start: Array, y: Array) -> Array:
                x_rows, _ = self._quantize(x, start, end, "x", statistic=of_x, columns=False)
                return self._write(y, backend.gemm(x_rows, w_columns, (1, 0), dtype), start, end)

            return self._fold(tile, y, first, end), None

        zeros = jnp.zeros_like(x, dtype, shape=(len(x), n))
        return lax.scan(group, zeros, (w, groups, statistics))[0][:rows]

    def _backward(
        self, residual: Any, w: Operand, dy: Array, groups: Groups, dtypes: Sequence[DTypeLike]
    ) -> tuple[Array, Array]:
        backend, rows, (x, x_statistics) = self.backend, len(dy), residual
        dy, dy_statistics = self._padded(dy), backend.group_statistics(dy, groups)
        (dx_dtype, dw_dtype), (_, k, n) = dtypes, jax.tree.leaves(w)[0].shape
        wide = wide_dtype(dw_dtype)

        def group(dx: Array, operands: tuple[Operand, Groups, Any, Any]) -> tuple[Array, Array]:
            kernel, (first, end), of_x, of_dy = operands
            w_rows = self._expert(kernel, along_rows=True)

            def tile(start: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                dx, dw = carry
                _, x_columns = self._quantize(x, start, end, "x", statistic=of_x, rows=False)
                dy_rows, dy_columns = self._quantize(dy, start, end, "dy", statistic=of_dy)
                dx = self._write(dx, backend.gemm(dy_rows, w_rows, (1, 1), dx_dtype), start, end)
                return dx, dw + backend.gemm(x_columns, dy_columns, (0, 0), wide)[:k, :n]

            dx, dw = self._fold(tile, (dx, jnp.zeros_like(x, wide, shape=(k, n))), first, end)
            return dx, dw.astype(dw_dtype)

        operands = w, groups, x_statistics, dy_statistics
        dx, dw = lax.scan(group, jnp.zeros_like(x, dx_dtype), operands)
        return dx[:rows], dw

    def _expert(self, kernel: Operand, *, along_rows: bool) -> Operand:
        if self.backend.one_weight_layout:
            return kernel
        padded = self.backend.pad(kernel)
        rows, columns = self.backend.quantize(padded, "w", rows=along_rows, columns=not along_rows)
        return rows if along_rows else columns

    def _padded(self, x: Array) -> Array:
        return jnp.pad(x, ((0, self.size), (0, 0)))

    def _quantize(self, x: Array, start: Array, end: Array, role: Role, **options: Any) -> Any:
        tile = _masked(lax.dynamic_slice_in_dim(x, start, self.size), end - start)
        return self.backend.quantize(tile, role, **options)

    def _write(self, y: Array, tile: Array, start: Array, end: Array) -> Array:
        # Groups go in order, so the next one writes over the zeros past this one's end.
        tile = _masked(tile[:, : y.shape[1]], end - start)
        return lax.dynamic_update_slice_in_dim(y, tile, start, 0)

    def _fold(
        self, visit: Callable[[Array, Any], Any], carry: Any, start: Array, end: Array
    ) -> Any:
        """Fold `visit(first row, carry)` over the tiles of rows `start` to `end`."""
        if self.is_one_tile:
            return jax.checkpoint(visit)(start, carry)
        count = (end - start + self.size - 1) // self.size
        return lax.fori_loop(0, count, lambda i, carry: visit(start + i * self.size, carry), carry)


def _masked(tile: Array, rows: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, tile.shape, 0) < rows, tile, 0)
