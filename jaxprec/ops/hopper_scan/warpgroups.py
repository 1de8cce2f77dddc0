"""What the kernels share: a ring of stages that one warpgroup loads, and tiles in registers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxprec.ops.hopper_scan.decays import COARSE, FINE
from jaxprec.ops.hopper_scan.tiles import CHUNK
from jaxprec.programs.mosaic import Ref, swizzled

ROWS, COLUMNS = 0, 1
SQUARE = CHUNK, CHUNK

_LAYOUT = plgpu.Layout.WGMMA
# 128 x (24 + 2 x 240) registers are what three warpgroups of 168 start with.
_LOADER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


@dataclasses.dataclass(frozen=True)
class Ring:
    """The last warpgroup fills a stage for each step, and each of the others releases it."""

    steps: int
    stages: int
    consumers: int
    full: Ref
    empty: Ref

    @staticmethod
    def barriers(stages: int, consumers: int, copies: int) -> list[Any]:
        return [plgpu.Barrier(num_arrivals=n, num_barriers=stages) for n in (copies, consumers)]

    def run(self, load: Callable[[Array, Array, Ref], None], consume: Callable) -> None:
        """Call `load(step, stage, barrier)` for each step, and `consume(warpgroup)` once each."""
        warpgroup = lax.axis_index("warpgroup")

        def fill(step: Array, _: None) -> None:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(self.empty.at[stage])
            load(step, stage, self.full.at[stage])

        def loader() -> None:
            if self.consumers > 1:
                plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
            lax.fori_loop(0, self.steps, fill, None)
            for stage in range(self.stages):
                plgpu.barrier_wait(self.empty.at[stage])

        def consumer() -> None:
            if self.consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            for stage in range(self.stages):
                plgpu.barrier_arrive(self.empty.at[stage])
            consume(warpgroup)

        lax.cond(warpgroup == self.consumers, loader, consumer)

    def fold(self, visit: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
        """A consumer's loop of `carry = visit(step, stage, carry)`."""

        def turn(step: Array, carry: Any) -> Any:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(self.full.at[stage])
            carry = visit(step, stage, carry)
            # Orders this warpgroup's reads before the copy that overwrites them.
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.empty.at[stage])
            return carry

        return lax.fori_loop(0, self.steps, turn, carry)


def shared(*shape: int) -> Any:
    """BF16 matrices in shared memory, as `wgmma` reads them."""
    return swizzled(shape, jnp.bfloat16, tiled=True)


def span(index: Array | int) -> Any:
    return pl.ds(index * CHUNK, CHUNK)


def transposed(matrix: Ref) -> Ref:
    return matrix.transpose((1, 0))


def zeros(shape: tuple[int, int]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _LAYOUT)


def indices(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, SQUARE, axis, layout=_LAYOUT)


def widened(matrix: Ref) -> Array:
    return plgpu.load(matrix, layout=_LAYOUT).astype(jnp.float32)


def along(axis: int, vector: Ref) -> Array:
    """A square with one of the vector's values for each of its ROWS, or each of its COLUMNS."""
    values = plgpu.load(vector, layout=_LAYOUT.reduce(1 - axis))
    return plgpu.layout_cast(lax.broadcast_in_dim(values, SQUARE, (axis,)), _LAYOUT)


def decay_matrix(table: Ref, readers: int) -> Array:
    """From each token of a chunk to itself and each later one. Those lie along `readers`."""
    coarse, fine = (
        along(readers, table.at[row]) - along(1 - readers, table.at[row]) for row in (COARSE, FINE)
    )
    return jnp.where(indices(readers) >= indices(1 - readers), jnp.exp2(coarse + fine), 0.0)


def products(*pairs: tuple[Ref | Array, Ref]) -> list[Array]:
    """In FP32, all on their way through the tensor cores at once."""

    def multiply(*totals: Ref) -> list[Array]:
        for total, (a, b) in zip(totals, pairs, strict=True):
            plgpu.wgmma(total, a, b)
        return [total[...] for total in totals]

    return pl.run_scoped(multiply, *(plgpu.ACC((CHUNK, b.shape[1]), jnp.float32) for _, b in pairs))


def plus_products(*terms: tuple[Array, Ref | Array, Ref]) -> list[Array]:
    """Each `total + a @ b`, likewise."""

    def multiply(totals: list[Ref]) -> None:
        for total, (_, a, b) in zip(totals, terms, strict=True):
            plgpu.wgmma(total, a, b)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total, _, _ in terms])
