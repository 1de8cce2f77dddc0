"""A BF16 dot with derivatives of every order and mode, all added in FP32.

`lax.dot_general` has one result dtype for all its passes. If that is FP32, the backward passes get
an FP32 operand and leave the BF16 tensor cores; if BF16, devices add a weight's gradient in BF16.
A `custom_vjp` mends that, but has no forward mode, and under `vmap` it makes each example's own
weight gradient. So the tangent is a primitive, whose transpose is this same dot.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxprec.matmul.dot import rounded_dot


class _Dot(NamedTuple):
    dimensions: Any
    dtype: Any
    sharding: Any
    """The result's, on a mesh with Explicit axes."""


def narrow_dot(
    a: Array, b: Array, dimensions: Any, dtype: DTypeLike, sharding: Any = None
) -> Array:
    """`lax.dot_general` of operands rounded to BF16. Each gradient has its operand's dtype."""
    dimensions = tuple(tuple(tuple(map(int, dims)) for dims in pair) for pair in dimensions)
    is_explicit = sharding is not None and sharding.mesh.explicit_axes
    return _dot(_Dot(dimensions, jnp.dtype(dtype), sharding if is_explicit else None), a, b)


def free_dims(rank: int, summed: Sequence[int], batch: Sequence[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in summed and dim not in batch]


def _narrow(x: Array) -> Array:
    return x if x.dtype == jnp.bfloat16 else lax.convert_element_type(x, jnp.bfloat16)


def _compute(dot: _Dot, a: Array, b: Array) -> Array:
    a, b = _narrow(a), _narrow(b)
    if dot.sharding is None:
        return rounded_dot(a, b, dot.dimensions, dot.dtype)
    options = (dot.dimensions, lax.Precision.DEFAULT, jnp.float32)
    return lax.dot_general(a, b, *options, out_sharding=dot.sharding).astype(dot.dtype)


def _jvp(dot: _Dot, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    a, b = map(_narrow, primals)
    terms = [
        _tangent_p.bind(*operands, dot=dot)
        for tangent, operands in zip(tangents, ((tangents[0], b), (a, tangents[1])), strict=True)
        if not isinstance(tangent, SymbolicZero | ad.Zero)
    ]
    return _dot(dot, a, b), functools.reduce(lax.add, terms)


_dot = jax.custom_jvp(_compute, nondiff_argnums=(0,))
_dot.defjvp(_jvp, symbolic_zeros=True)


def _abstract_eval(a: Any, b: Any, *, dot: _Dot) -> Any:
    def plain(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, dot.dimensions, out_sharding=dot.sharding)

    operands = (x.update(dtype=dot.dtype, weak_type=False) for x in (a, b))
    return jax.make_jaxpr(plain)(*operands).out_avals[0]


def _transpose(dy: Any, *operands: Any, dot: _Dot) -> list[Any]:
    side = int(ad.is_undefined_primal(operands[1]))
    aval, other = operands[side].aval.to_ct_aval(), operands[1 - side]
    if isinstance(dy, ad.Zero):
        return [None, None]
    (summed, batch), (other_summed, other_batch) = (
        (dot.dimensions[0][at], dot.dimensions[1][at]) for at in (side, 1 - side)
    )
    free, other_free = (
        free_dims(aval.ndim, summed, batch),
        free_dims(other.ndim, other_summed, other_batch),
    )
    start = len(batch) + (0 if side else len(free))
    dimensions = (
        (range(start, start + len(other_free)), other_free),
        (range(len(batch)), other_batch),
    )
    order = [*batch, *free, *(summed[at] for at in np.argsort(other_summed))]
    spec = aval.sharding.spec
    spec = spec.update(partitions=[_partitions(aval)[dim] for dim in order])
    dx = narrow_dot(dy, other, dimensions, aval.dtype, aval.sharding.update(spec=spec))
    dx = lax.transpose(dx, np.argsort(order).tolist())
    return [None, dx] if side else [dx, None]


def _batch(_: Any, operands: Sequence[Array], dims: Sequence[int | None], *, dot: _Dot) -> Any:
    if all(dim is None for dim in dims):
        return _tangent_p.bind(*operands, dot=dot), None
    summed, batch = (
        [
            tuple(own + (mapped is not None and own >= mapped) for own in side)
            for side, mapped in zip(pair, dims, strict=True)
        ]
        for pair in dot.dimensions
    )
    side = int(dims[0] is None)
    mapped: Any = dims[side]
    if None in dims:
        free = [free_dims(x.ndim, summed[at], batch[at]) for at, x in enumerate(operands)]
        place = len(batch[0]) + side * len(free[0]) + free[side].index(mapped)
    else:
        place, batch = 0, [(dim, *own) for dim, own in zip(dims, batch, strict=True)]
    if (sharding := dot.sharding) is not None:
        partitions = [*getattr(sharding.spec, "partitions", sharding.spec)]
        partitions.insert(place, _partitions(jax.typeof(operands[side]))[mapped])
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    batched = _Dot((tuple(summed), tuple(batch)), dot.dtype, sharding)
    return _tangent_p.bind(*operands, dot=batched), place


def _partitions(aval: Any) -> tuple[Any, ...]:
    return tuple(getattr(aval.sharding.spec, "partitions", aval.sharding.spec))


def _run(a: Array, b: Array, *, dot: _Dot) -> Array:
    return _compute(dot, a, b)


_tangent_p = Primitive("jaxprec_narrow_dot")
_tangent_p.def_impl(_run)
_tangent_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_tangent_p] = lambda primals, tangents, *, dot: _jvp(dot, primals, tangents)
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
