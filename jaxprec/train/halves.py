"""A step on one CPU device as two programs at once, each with half of the rows.

XLA:CPU shares each kernel among the cores, and the kernels of a small model are too short to gain
from that. Programs that different threads start run side by side. The halves are summed as two
replicas of `mesh.data` would be.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxprec.dtypes import wide_dtype
from jaxprec.hardware.allocator import Blocks
from jaxprec.sharding.gradients import GRADIENT_SQUARES, Batch
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree
from jaxprec.train.state import TrainState

LEAST_TOKENS = 1024
"""In a micro-batch. With fewer, each half spends its time on the weights."""
LEAST_WORK, MOST_WORK = 2**30, 2**34
"""Those tokens times the parameters. With less, starting three programs costs what they gain. With
more, kernels are long, and each half's own copy of the weights takes too much memory."""

# The default order keeps more alive, to run a program's kernels side by side.
_IN_TURN = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def suits_halves(layout: Layout, parameters: int, batch: Batch, microbatches: int) -> bool:
    """It does not depend on the cores, so that a run's results do not either."""
    rows, length, *_ = *jnp.shape(jax.tree.leaves(batch)[0]), 1
    tokens = rows * length // microbatches
    return (
        layout.mesh.size == 1
        and layout.mesh.devices.flat[0].platform == "cpu"
        # Only a declaration says that the rows do not mix, and a user tests theirs on one device.
        and not (layout.undeclared or layout.has_own_code)
        and rows % (2 * microbatches) == 0
        and tokens >= LEAST_TOKENS
        and LEAST_WORK <= tokens * parameters <= MOST_WORK
    )


class Halves:
    """Takes what `Steps.train` takes, and gives what it gives."""

    def __init__(
        self,
        model: nnx.Module,
        gradients: Callable[..., tuple],
        conclude: Callable[..., tuple],
        counts: Callable[[Batch], Any],
        out_shardings: Any,
        options: dict[str, Any],
    ):
        """`gradients` and `conclude` are the two parts of `Steps.train`."""
        paths = [path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))]

        def half(state: TrainState, batch: Batch, index: Array, optimistic: bool) -> tuple:
            size = len(jax.tree.leaves(batch)[0]) // 2
            rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size), batch)
            found = gradients(state, rows, dict(counts(batch)), optimistic, index * size)
            del found[3][GRADIENT_SQUARES]
            return found[:4]

        def join(state: TrainState, batch: Batch, both: Any, *step: Any, optimistic: bool) -> tuple:
            found = _summed(paths, *both)
            return conclude(state, dict(counts(batch)), found, *step, optimistic=optimistic)

        jit = functools.partial(
            jax.jit, static_argnames="optimistic", compiler_options=_IN_TURN | options
        )
        self._half = jit(half, out_shardings=out_shardings[1])
        self._join = jit(join, out_shardings=out_shardings, donate_argnums=0)
        self._compiled: dict[Any, Any] = {}
        self._other_thread = ThreadPoolExecutor(1, "jaxprec-half")

    def trace(
        self, state: TrainState, batch: Batch, *step: np.int32, optimistic: bool
    ) -> list[jax.stages.Traced]:
        """The program of a half, and the one that updates the state."""
        half = self._half.trace(state, batch, np.int32(0), optimistic=optimistic)
        found = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=state.step.sharding),
            half.out_info,
        )
        return [half, self._join.trace(state, batch, (found, found), *step, optimistic=optimistic)]

    def __call__(
        self, state: TrainState, batch: Batch, *step: np.int32, optimistic: bool
    ) -> tuple[TrainState, dict[str, Any]]:
        leaves, structure = jax.tree.flatten(batch)
        key = optimistic, structure, *map(jax.typeof, leaves)
        # Compiled here, since another thread would not see the caller's choice of kernels.
        if key not in self._compiled:
            traced = self._half.trace(state, batch, np.int32(0), optimistic=optimistic)
            compiled: Any = traced.lower().compile()
            blocks = Blocks(compiled.memory_analysis().temp_size_in_bytes)
            self._compiled[key] = compiled, blocks
        half, blocks = self._compiled[key]
        state.step.block_until_ready()
        blocks.release_stranded()
        second = self._other_thread.submit(half, state, batch, np.int32(1))
        both = half(state, batch, np.int32(0)), second.result()
        return self._join(state, batch, both, *step, optimistic=optimistic)


def _summed(paths: list[tuple], first: tuple, second: tuple) -> tuple:
    """As `GradientStep.gradients` gives for all the rows. The halves' variables are alike."""

    def add(a: Array, b: Array) -> Array:
        return (a.astype(wide_dtype(a.dtype)) + b.astype(wide_dtype(b.dtype))).astype(a.dtype)

    gradients, loss, side = (jax.tree.map(add, first[at], second[at]) for at in (0, 2, 3))
    side[GRADIENT_SQUARES] = squares = jnp.stack([_squares(gradients, path) for path in paths])
    return gradients, first[1], loss, side, jnp.sqrt(squares.sum())


def _squares(gradients: Tree, path: tuple) -> Array:
    """Zero for a frozen parameter, which has no gradient."""
    own = jax.tree.leaves(functools.reduce(lambda tree, key: tree.get(key, {}), path, gradients))
    return jnp.asarray(sum((jnp.square(x.astype(wide_dtype(x.dtype))).sum() for x in own), 0.0))
