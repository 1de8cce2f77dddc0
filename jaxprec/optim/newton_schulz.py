"""Muon's orthogonalisation of whole matrices, in FP32, by one device or by a few together."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxprec.parallel.collectives import Axes

_SYMMETRIC_FROM = 192
"""The shorter side from which it pays to leave out a quarter of each symmetric product."""
_PAIRED_FROM = 2
"""The ratio of the sides from which it pays to take two steps at once."""


class Iteration(NamedTuple):
    coefficients: Float[Array, "steps 3"]
    eps: ArrayLike
    rms: ArrayLike | None


class Team(NamedTuple):
    """Each `size` neighbours along `axes` have the same matrices, and share the products."""

    axes: Axes = ()
    size: int = 1

    def share(self, x: Array, dim: int) -> Array:
        length = x.shape[dim] // self.size
        return lax.dynamic_slice_in_dim(
            x, lax.axis_index(self.axes) % self.size * length, length, dim
        )

    def join(self, x: Array, dim: int) -> Array:
        return lax.all_gather(x, self.axes, axis=dim, tiled=True, axis_index_groups=self._groups())

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.axes, axis_index_groups=self._groups())

    def _groups(self) -> list[list[int]]:
        starts = range(0, lax.axis_size(self.axes), self.size)
        return [list(range(start, start + self.size)) for start in starts]


def orthogonalise(
    x: Float[Array, "count rows columns"], widths: Sequence[int], iteration: Iteration, team: Team
) -> Float[Array, "count rows columns"]:
    """Each segment of the columns apart, and scaled for its own shape."""
    widths, rows = widths or x.shape[-1:], x.shape[1]
    segments = jnp.split(x, list(itertools.accumulate(widths[:-1])), axis=-1)
    done = {}
    for width in dict.fromkeys(widths):
        alike = jnp.concatenate([own for own in segments if own.shape[-1] == width])
        # A GPU's default for FP32 operands is TF32.
        with jax.default_matmul_precision("highest"):
            if team.size == 1 and min(rows, width) < _SYMMETRIC_FROM:
                result = _by_optax(alike, iteration)
            elif rows > width:
                result = _of_wide(alike.mT, iteration, team).mT
            else:
                result = _of_wide(alike, iteration, team)
        if iteration.rms is None:
            result *= math.sqrt(max(1, width / rows))
        else:
            result *= jnp.asarray(iteration.rms, x.dtype) * math.sqrt(max(rows, width))
        done[width] = iter(jnp.split(result, widths.count(width)))
    return jnp.concatenate([next(done[width]) for width in widths], axis=-1)


def _by_optax(x: Array, iteration: Iteration) -> Array:
    """With no momentum, its public transform is just the orthogonalisation."""
    transform = optax.contrib.scale_by_muon(
        iteration.coefficients,
        len(iteration.coefficients),
        beta=0.0,
        eps=iteration.eps,
        nesterov=False,
        weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2),
    )
    with jax.numpy_dtype_promotion("standard"):
        return transform.update(x, transform.init(x))[0]


def _of_wide(x: Array, iteration: Iteration, team: Team) -> Array:
    """X <- a X + (b A + c A A) X, where A = X X^T. A team shards the columns of X."""
    _, rows, columns = x.shape
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + jnp.asarray(iteration.eps, x.dtype)

    def step(x: Array, coefficients: Array) -> tuple[Array, Any]:
        (a, b, c), gram = coefficients, _gram(x)
        if team.size == 1:
            square = _gram(gram)
        else:
            gram = team.sum(gram)
            square = team.join(team.share(gram, 1) @ gram, 1)
        return a * x + (b * gram + c * square) @ x, None

    steps = iteration.coefficients.astype(x.dtype)
    if team.size == 1:
        paired = len(steps) // 2 * 2 if columns >= _PAIRED_FROM * rows else 0
        if paired:
            x, _ = lax.scan(_two_steps, x, steps[:paired].reshape(-1, 2, 3))
        return lax.scan(step, x, steps[paired:])[0]
    # Rows and columns of zeros stay so, and change nothing else.
    x = jnp.pad(x, [(0, 0), (0, -rows % team.size), (0, -columns % team.size)])
    return team.join(lax.scan(step, team.share(x, 2), steps)[0], 2)[:, :rows, :columns]


def _two_steps(x: Array, coefficients: Float[Array, "2 3"]) -> tuple[Array, None]:
    """A step is X <- P X, so the next A is P A P, and only two products have X's longer side.

    A third step taken so would magnify A's rounding beyond that of single steps.
    """

    def polynomial(gram: Array, coefficients: Array) -> Array:
        a, b, c = coefficients
        return a * jnp.eye(x.shape[1], dtype=x.dtype)[None] + b * gram + c * _gram(gram)

    gram = x @ x.mT
    first = polynomial(gram, coefficients[0])
    return polynomial(first @ gram @ first, coefficients[1]) @ first @ x, None


def _gram(x: Array) -> Array:
    """X X^T. Its lower left block is the transpose of the upper right."""
    if x.shape[1] < _SYMMETRIC_FROM:
        return x @ x.mT
    half = x.shape[1] // 2
    upper, rest = x[:, :half] @ x.mT, x[:, half:]
    lower = jnp.concatenate([upper[:, :, half:].mT, rest @ rest.mT], axis=2)
    return jnp.concatenate([upper, lower], axis=1)
