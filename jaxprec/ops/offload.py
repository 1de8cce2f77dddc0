"""Keeping large activations in host memory until the backward pass."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def offloading(fn: Callable, above: int) -> Callable:
    """`fn`, of whose residuals each matrix, or stack of them, of over `above` elements is moved.

    A remat policy can offload too, but only by name, and only what it would otherwise keep.
    """

    def call(*args: Any) -> Any:
        # A custom derivative must close over nothing that is traced.
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)

        def run(constants: list[Array], inputs: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(program.jaxpr, constants, *inputs)

        def forward(*operands: list[Array]) -> tuple[list[Array], Any]:
            results, pull = jax.vjp(run, *operands)
            given = {id(x) for x in jax.tree.leaves(operands)}

            def put_away(x: Any) -> Any:
                is_large = id(x) not in given and math.prod(getattr(x, "shape", ())[-2:]) > above
                return jax.device_put(x, jax.memory.Space.Host) if is_large else x

            return results, jax.tree.map(put_away, pull)

        moved = jax.custom_vjp(run)
        moved.defvjp(forward, lambda pull, gradients: jax.tree.map(_fetch, pull)(gradients))
        results = moved(list(program.consts), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _fetch(x: Any) -> Any:
    on_host = isinstance(x, Array) and jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if on_host else x
