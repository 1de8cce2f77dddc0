"""A use of a weight as one equation, so that whoever traces a function can find and replace it.

An equation that is left in place computes, batches and differentiates as its op does.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

marked_p = Primitive("jaxprec_marked")
# Part of jit's cache key, so a function that was traced without marks is traced again.
_marking = jax.make_user_context(False)


class Op(Protocol):
    """A hashable function of an input and a weight."""

    @property
    def batch(self) -> int:
        """The input's leading dimensions that the weight shares. Any number of rows may follow."""

    @property
    def takes_key(self) -> bool:
        """Whether its gradient is rounded stochastically."""

    def __call__(self, x: Array, w: Array, /) -> Array: ...


def marking(on: bool = True) -> contextlib.AbstractContextManager:
    return _marking(on)


def is_marking(takes_key: bool = False) -> bool:
    """Inside a `shard_map`, whose author has chosen the collectives, only to hand out keys."""
    return _marking.value and (takes_key or not jax.sharding.get_abstract_mesh().manual_axes)


def call_marked(op: Op, x: Array, w: Array) -> Array:
    return marked_p.bind(x, w, op=op) if is_marking(op.takes_key) else op(x, w)


def _call(x: Array, w: Array, *, op: Op) -> Array:
    with _marking(False):
        return op(x, w)


def _call_static(op: Op, x: Array, w: Array) -> Array:
    return _call(x, w, op=op)


def _abstract_eval(x: Any, w: Any, *, op: Op) -> Any:
    return jax.make_jaxpr(_call_static, static_argnums=0)(op, x, w).out_avals[0]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, op: Op) -> tuple[Array, Array]:
    moving = {at: t for at, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def call(given: dict[int, Array]) -> Array:
        return _call(*(given.get(at, x) for at, x in enumerate(primals)), op=op)

    return jax.jvp(call, ({at: primals[at] for at in moving},), (moving,))


def _batch(_: Any, operands: Sequence[Array], dims: Sequence[int | None], *, op: Op) -> Any:
    (x, w), (x_dim, w_dim) = operands, dims
    if w_dim is not None:
        return jax.vmap(functools.partial(_call, op=op), tuple(dims))(x, w), 0
    if x_dim is None:
        return marked_p.bind(x, w, op=op), None
    return marked_p.bind(jnp.moveaxis(x, x_dim, op.batch), w, op=op), op.batch


marked_p.def_impl(_call)
marked_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(marked_p, mlir.lower_fun(_call, multiple_results=False))
ad.primitive_jvps[marked_p] = _jvp
batching.fancy_primitive_batchers[marked_p] = _batch
