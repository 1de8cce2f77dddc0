"""Tokens to their experts and back, with none dropped.

Both ways, and both gradients, are permutations followed by an FP32 sum over a token's experts.
There is no scatter, so the order of the additions is fixed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul.slabs import NOWHERE, Slabs, permute, take
from jaxprec.parallel.explicit import dims_of, with_output


class Order(NamedTuple):
    """A pair is a token with one of its experts. Rows are the pairs, sorted by expert."""

    pair_of_row: Int[Array, " rows"]
    row_of_pair: Int[Array, "B T k"]


def sort_by_expert(experts: Int[Array, "B T k"]) -> Order:
    def run(experts: Array) -> Order:
        pairs = jnp.argsort(experts.ravel(), stable=True)
        return Order(pairs, jnp.argsort(pairs).reshape(experts.shape))

    return with_output(run, Order._make([[()], dims_of(experts)]), experts)


def dispatch(x: Float[Array, "B T width"], order: Order) -> Float[Array, "rows width"]:
    return with_output(_dispatch, [(), ()], x, order)


def combine(
    rows: Float[Array, "rows width"], weights: Float[Array, "B T k"], order: Order
) -> Float[Array, "B T width"]:
    """The weighted sum of each token's rows, in the weights' dtype."""

    def run(rows: Array, weights: Array, order: Order) -> Array:
        return (_collect(rows, order).astype(weights.dtype) * weights[..., None]).sum(2)

    return with_output(run, [*dims_of(weights)[:2], ()], rows, weights, order)


def in_slabs(order: Order, slabs: Slabs) -> Order:
    """For the three functions below. Empty slots, and the pairs of padding, point nowhere."""
    pairs = order.pair_of_row.at[slabs.row_of_slot()].get(mode="fill", fill_value=NOWHERE)
    return Order(pairs, slabs.slot_of(order.row_of_pair))


def weights_of_rows(weights: Float[Array, "B T k"], order: Order) -> Float[Array, " rows"]:
    return permute(weights.ravel(), order.pair_of_row, order.row_of_pair.ravel())


@jax.custom_vjp
def spread(x: Float[Array, "B T width"], order: Order) -> Float[Array, "rows width"]:
    """`dispatch`, with zeros for a row that is no pair's."""
    return take(x.reshape(-1, x.shape[-1]), order.pair_of_row // order.row_of_pair.shape[-1])


@jax.custom_vjp
def add_up(rows: Float[Array, "rows width"], order: Order) -> Float[Array, "B T width"]:
    """The sum of each token's rows, rounded once. It is `spread`'s transpose."""
    return take(rows, order.row_of_pair).astype(wide_dtype(rows.dtype)).sum(2).astype(rows.dtype)


spread.defvjp(lambda x, order: (spread(x, order), order), lambda order, d: (add_up(d, order), None))
add_up.defvjp(lambda x, order: (add_up(x, order), order), lambda order, d: (spread(d, order), None))


def _take(rows: Array, indices: Array) -> Array:
    return rows.reshape(-1, rows.shape[-1]).at[indices].get(mode="promise_in_bounds")


@jax.custom_vjp
def _dispatch(x: Array, order: Order) -> Array:
    return _take(x, order.pair_of_row // order.row_of_pair.shape[-1])


def _dispatch_backward(order: Order, d_rows: Array) -> tuple[Array, None]:
    pairs = _take(d_rows, order.row_of_pair)
    return pairs.astype(wide_dtype(pairs.dtype)).sum(2).astype(pairs.dtype), None


@jax.custom_vjp
def _collect(rows: Array, order: Order) -> Array:
    return _take(rows, order.row_of_pair)


_dispatch.defvjp(lambda x, order: (_dispatch(x, order), order), _dispatch_backward)
_collect.defvjp(
    lambda rows, order: (_collect(rows, order), order),
    lambda order, d_pairs: (_take(d_pairs, order.pair_of_row), None),
)
