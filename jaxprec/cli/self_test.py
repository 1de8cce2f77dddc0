"""The kernels that `jaxprec doctor` finds, against the portable ones."""

import functools
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxprec as jp
from jaxprec.errors import JaxprecError
from jaxprec.ops import kernels


def check_kernels(backend: str, attention: str) -> None:
    ours, definition = _project(backend), _by_definition()
    checks: list[tuple] = [
        (f"{backend} against the format's definition", ours[0], definition, 1e-5)
    ]
    if backend != "portable":
        checks += [(f"{backend} against portable", ours, _project("portable"), 2**-7)]
    if attention != "tiled":
        checks += [
            (f"{attention} attention against tiled", _attend("auto"), _attend("tiled"), 0.02)
        ]
    click.echo("Self-test, as relative errors")
    passed = [_compare(*check) for check in checks]
    if not all(passed):
        raise JaxprecError(
            "A kernel gives wrong results here. Train with precision.backend=portable and "
            "kernels.attention=tiled, and report this output."
        )


def _normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16))


def _project(backend: str) -> list[jax.Array]:
    """A split projection and both of its gradients, which use every kernel of a back end."""

    def project(x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
        options = {"kernel_init": lambda *_: kernel, "preferred_element_type": jnp.float32}
        layer = jp.nn.Linear(256, 384, matmul="mxfp8", use_bias=False, rngs=nnx.Rngs(0), **options)
        return layer.split(x, [256, 128])

    @jax.jit
    def run(*operands: jax.Array) -> list[jax.Array]:
        segments, pullback = jax.vjp(project, *operands)
        return [jnp.concatenate(segments, axis=1), *pullback(segments)]

    with jp.mxfp8.use_backend(backend):
        return run(_normal(0, 128, 256), _normal(1, 256, 384))


def _by_definition() -> np.ndarray:
    operands = (
        jp.mxfp8.quantize(_normal(0, 128, 256), 1),
        jp.mxfp8.quantize(_normal(1, 256, 384), 0),
    )
    x, kernel = (np.asarray(operand.dequantize(), np.float64) for operand in operands)
    return x @ kernel


def _attend(kernel: Any) -> list[jax.Array]:
    segments = jnp.array([[1] * 50 + [2] * 70 + [0] * 8])

    @jax.jit
    def run(*qkv: jax.Array) -> list[jax.Array]:
        out, pullback = jax.vjp(
            functools.partial(jp.nn.AttentionCore(), segment_ids=segments), *qkv
        )
        return [out, *pullback(out)]

    with kernels.use_kernels(attention=kernel):
        return run(*(_normal(seed, 1, 128, 2, 64) for seed in range(3)))


def _compare(label: str, actual: Any, expected: Any, tolerance: float) -> bool:
    def error(a: Any, b: Any) -> float:
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        return float(np.linalg.norm(a - b) / np.linalg.norm(b))

    worst = float(np.max(jax.tree.leaves(jax.tree.map(error, actual, expected))))
    click.echo(f"  {label}: {worst:.1e}, {'passed' if worst <= tolerance else 'FAILED'}")
    return worst <= tolerance
