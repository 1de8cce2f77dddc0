"""A sum over rounds whose number is known only at run time, and is nearly always one.

JAX cannot differentiate a loop of unknown length, and a loop of the worst case's length would keep
residuals for every round. Here the first round is differentiated as any other code is. The rest
keep nothing: the backward pass computes each again. An optimistic program has only the first. For
use inside `shard_map`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend import core
from jaxtyping import Int

from jaxprec.dtypes import wide_dtype
from jaxprec.ops.assumptions import assume
from jaxprec.ops.recompute import keep_choice
from jaxprec.parallel.collectives import Axes

_Round = Callable[[Sequence[Any], Array], Array]
"""Called with what the round closed over, and its index."""


def sum_over_rounds(
    one_round: Callable[[Array], Array], needed: Int[Array, ""], agreed_over: Axes
) -> tuple[Array, Int[Array, ""]]:
    """`one_round(0) + one_round(1) + ...`, and how many rounds ran. Gradients too add in FP32.

    Args:
      one_round: Gives zeros from index `needed` on. It may close over anything.
      agreed_over: The mesh axes along which `needed` is already the same on every device.
    """
    if assume(needed <= 1):
        return one_round(jnp.int32(0)), jnp.int32(1)
    program = jax.make_jaxpr(one_round)(jnp.int32(0))
    # A device that left the loop early would leave its peers waiting in a collective.
    # Only the mesh's axes count: a kernel names those of its own grid too.
    used = set(_collective_axes(program.jaxpr)) & set(jax.sharding.get_abstract_mesh().manual_axes)
    if others := tuple(sorted(used - set(agreed_over))):
        needed = lax.pmax(needed, others)
    count = keep_choice(needed)

    def run(operands: Sequence[Any], index: Array) -> Array:
        return jax.core.eval_jaxpr(program.jaxpr, operands, index)[0]

    return _sum(run, list(program.consts), count), count


def _collective_axes(jaxpr: core.Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        named = equation.params.get("axis_name", equation.params.get("axes"))
        axes = named if isinstance(named, tuple) else (named,)
        yield from (axis for axis in axes if isinstance(axis, str))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _collective_axes(inner)


def _add_further_rounds(first: Any, one_round: Callable[[Array], Any], count: Array) -> Any:
    def add(index: Array, totals: Any) -> Any:
        return jax.tree.map(
            lambda total, x: total + x.astype(total.dtype), totals, one_round(index)
        )

    def add_all(_: Array, first: Any) -> Any:
        wide = jax.tree.map(lambda x: x.astype(wide_dtype(x.dtype)), first)
        totals = lax.fori_loop(jnp.int32(1), count, add, wide)
        return jax.tree.map(lambda total, x: total.astype(x.dtype), totals, first)

    # Runs once or never, so that a single round widens nothing. A `cond` would copy `first`.
    return lax.fori_loop(jnp.int32(1), jnp.minimum(count, 2), add_all, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(run: _Round, operands: list[Any], count: Array) -> Array:
    return _add_further_rounds(run(operands, jnp.int32(0)), functools.partial(run, operands), count)


def _vjp(run: _Round, active: list[Any], fixed: list[Any], index: Array) -> tuple[Array, Any]:
    """With respect to `active`. Each operand is in one of the two lists, and None in the other."""

    def of_active(active: list[Any]) -> Array:
        return run([y if x is None else x for x, y in zip(active, fixed, strict=True)], index)

    return jax.vjp(of_active, active)


def _forward(
    run: _Round, primals: list[CustomVJPPrimal], count: CustomVJPPrimal
) -> tuple[Array, tuple]:
    # Indices, and a kernel's quantized bytes, need no accumulator.
    active = [
        x.value if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact) else None
        for x in primals
    ]
    operands = [x.value for x in primals]
    fixed = [x if own is None else None for x, own in zip(operands, active, strict=True)]
    first, pull = _vjp(run, active, fixed, jnp.int32(0))
    total = _add_further_rounds(first, functools.partial(run, operands), count.value)
    return total, (pull, active, fixed, count.value)


def _backward(run: _Round, residuals: tuple, gradient: Array) -> tuple[list[Any] | None, None]:
    pull, active, fixed, count = residuals
    if isinstance(gradient, SymbolicZero):
        return None, None

    def gradients_of(index: Array) -> list[Any]:
        return _vjp(run, active, fixed, index)[1](gradient)[0]

    return _add_further_rounds(pull(gradient)[0], gradients_of, count), None


_sum.defvjp(_forward, _backward, symbolic_zeros=True)
