"""Launching a Mosaic GPU kernel, on a GPU or in the interpreter."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
LINE = 128
"""Bytes: the width of the swizzle."""

# Older ones have no `store`, and take no cost estimate.
_IS_RECENT = jax.__version_info__ >= (0, 12, 1)
_H100_SMS = 132
# Few enough that a small product still sends each SM round its loop of tiles.
_INTERPRETED_SMS = 2
_INTERPRETER = ThreadPoolExecutor(1)


def sm_count(interpret: bool) -> int:
    """The size of a persistent grid. Any count gives the same result."""
    if interpret:
        return _INTERPRETED_SMS
    return getattr(jax.local_devices()[0], "core_count", _H100_SMS)


def swizzled(shape: tuple[int, ...], dtype: Any, *, tiled: bool) -> Any:
    """Shared memory in lines of 128 bytes, free of bank conflicts.

    `wgmma` needs it `tiled`, but then a TMA copy can only start at every eighth row.
    """
    tile = 8, LINE // jnp.dtype(dtype).itemsize
    tiling = [plgpu.TilingTransform(tile)] if tiled else []  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(*tiling, swizzle))


def store(target: Ref, value: Array, *, optimized: bool = True) -> None:
    """Unless `optimized`, the target may be global memory, or have bank conflicts."""
    if _IS_RECENT:
        plgpu.store(target, value, optimized=optimized)
    else:
        target[...] = value


def launch(
    body: Callable[..., None],
    operands: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    flops: int,
    interpret: bool,
    **options: Any,
) -> list[Array]:
    """Run `body(operands, outputs, **scratch)`, each array a reference to global memory."""
    arrays, tree = jax.tree.flatten(operands)

    def kernel(*refs: Ref, **scratch: Ref) -> None:
        body(jax.tree.unflatten(tree, refs[: len(arrays)]), refs[len(arrays) :], **scratch)

    moved = sum(x.size * x.dtype.itemsize for x in (*arrays, *outputs))
    if _IS_RECENT:
        cost = pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=moved)
        options["cost_estimate"] = cost
    call = plgpu.kernel(
        kernel,
        out_type=tuple(outputs),
        kernel_name=name,
        # Layouts are ours to choose, not inferred: the register budget depends on them.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            approx_math=True,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )
    if interpret:
        call = functools.partial(_interpreted, jax.jit(call), outputs)
    # An empty array has no TMA descriptor. The kernels' indices are 32-bit whatever JAX's are.
    is_empty = not all(x.size for x in (*arrays, *outputs))
    with jax.named_scope(name), jax.enable_x64(False):
        results = [jnp.zeros(y.shape, y.dtype) for y in outputs] if is_empty else call(*arrays)
    varying = frozenset().union(*(jax.typeof(x).mat.varying for x in arrays))
    return [
        lax.pcast(y, tuple(varying - jax.typeof(y).mat.varying), to="varying") if varying else y
        for y in results
    ]


def _interpreted(call: Callable, outputs: Sequence[jax.ShapeDtypeStruct], *arrays: Array) -> Any:
    """As a program of its own, one at a time.

    The interpreter keeps global state, and has effects that `checkpoint` refuses.
    """

    def run(*values: np.ndarray) -> Any:
        with jax.enable_x64(False), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return jax.device_get(call(*values))

    def on_host(*values: Array) -> Any:
        return _INTERPRETER.submit(run, *map(np.asarray, values)).result()

    return jax.pure_callback(on_host, tuple(outputs), *arrays, vmap_method="sequential")
