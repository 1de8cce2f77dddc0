"""One device's gradients: its micro-batches, and the sums across devices."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.matmul.dither import Key, Rows, global_indices
from jaxprec.optim.rounding import Noise, round_with_floats
from jaxprec.parallel.mesh import joins_far_replicas, split_axes
from jaxprec.programs.dead_code import without_dead_code
from jaxprec.programs.scan_outputs import Fold, call_folding
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree
from jaxprec.sharding.working_copy import WorkingCopy

Batch = Any
"""A pytree of arrays whose first dimension is the batch."""
Loss = Callable[[Any, Batch, Any], tuple[Array, Mapping[str, Any]]]
"""`(model, rows, counts)` to what those rows add to the batch's loss, and to its side outputs."""
GRADIENT_SQUARES = "gradient_squares"
"""The side output that holds the terms of the gradients' norm, one for each parameter."""


def device_gradients(
    model: nnx.Module,
    loss_of_rows: Loss,
    batch: Batch,
    counts: Any,
    step: Array,
    key: Key,
    *,
    layout: Layout | None,
    grad_dtype: DTypeLike,
    microbatches: int,
    with_keys: bool,
    first_row: Array | None = None,
) -> tuple[Tree, Tree, Array, Any, Array]:
    """The batch's gradients, the new variables, the loss, side outputs and the gradients' norm.

    With a layout, the variables must come out the same whatever rows a device has. With none, the
    batch is whole, and the gradients are summed as `value_and_grad`'s are.
    """
    overlaps = layout is not None and not has_racing_loops(layout.mesh)
    # Undeclared code might read the leaves of a scanned kernel, which would be only a shard.
    is_declared = layout is not None and not layout.undeclared
    once = overlaps and is_declared and microbatches == 1
    work = WorkingCopy(model, layout, grad_dtype, once=once, with_keys=with_keys)
    device = lax.axis_index(work.axes) if work.axes else jnp.int32(0)
    indices = row_indices(batch, layout) if work.is_stochastic else None
    if first_row is not None:
        # Each part of a batch takes random bits of its own.
        device, indices = jax.tree.map(lambda x: x + first_row.astype(x.dtype), (device, indices))
    on_gpu = layout is not None and layout.mesh.devices.flat[0].platform == "gpu"
    batch = batch, indices

    def results(model: nnx.Module, rows: Batch) -> tuple[Array, Any]:
        loss, side = loss_of_rows(model, rows, counts)
        return loss, (nnx.state(model, nnx.Not(nnx.Param)), (loss, dict(side)))

    def loss_of(values: nnx.State, variables: nnx.State, numbered: Batch) -> tuple[Array, Any]:
        rows, indices = numbered
        own = None if indices is None else Rows(key, indices)
        return work.call(results, work.model(values, variables, rows=own), rows, own, work.keys)

    def one_pass(folds: Any, variables: nnx.State, rows: Batch) -> tuple[Any, Any]:
        both = functools.partial(jax.grad(loss_of, has_aux=True), work.values, variables, rows)
        live = functools.partial(without_dead_code, both) if work.has_frozen else both
        return call_folding(live, folds, for_gpu=on_gpu)

    # A last micro-batch of its own can hide the sum over the replicas. That doubles the program,
    # so it is only for a sum that crosses the network.
    is_far = joins_far_replicas(layout.replica_axes if layout else ())
    looped = microbatches - 1 if microbatches == 1 or is_far else microbatches
    gradients, variables, terms = None, work.variables, []
    if looped:
        rows = split_rows(batch, microbatches)
        start = jax.tree.map(jnp.zeros_like, work.values), variables
        first = jax.tree.map(lambda x: x[:looped], rows)
        (gradients, variables), outputs = add_up(one_pass, start, first, step, device)
        batch, terms = jax.tree.map(lambda x: x[-1], rows), [outputs]
        # Or XLA may start the last micro-batch first, and hold its activations during the loop.
        batch, gradients = lax.optimization_barrier((batch, gradients))
    if looped < microbatches:
        sums = work.sums(gradients, in_scans=overlaps)
        gradients, (variables, outputs) = one_pass(sums, variables, batch)
        terms.append(jax.tree.map(lambda x: jnp.asarray(x)[None], outputs))
    else:
        sums = work.sums(None, in_scans=False)
        gradients = jax.tree.map(lambda x, fold: fold.fn(x, None, 0), gradients, sums)

    squares = work.squares(gradients)
    outputs = jax.tree.map(lambda *xs: jnp.concatenate(xs), *terms)
    outputs = jax.tree.map(lambda x: x.astype(wide_dtype(x.dtype)).sum(0), outputs)
    loss, side = lax.psum(outputs, work.axes)
    side[GRADIENT_SQUARES] = squares
    return *work.per_layer(gradients, variables), loss, side, jnp.sqrt(squares.sum())


def add_up(
    one_pass: Callable[[Any, Any, Any], tuple[Any, Any]],
    start: tuple[Any, Any],
    microbatches: Any,
    step: Array,
    device: Array,
) -> tuple[tuple[Any, Any], Any]:
    """The sum of the micro-batches' gradients, the last variables, and each one's outputs.

    Args:
      one_pass: `(folds, variables, rows) -> (gradients, (variables, outputs))`, by `call_folding`.
      start: Zeros of the sum's dtypes, and the first variables.
      step, device: They seed the stochastic rounding.
    """

    def accumulate(carry: tuple[Any, Any], microbatch: tuple[Array, Any]) -> tuple[Any, Any]:
        (totals, variables), (index, rows) = carry, microbatch

        def adding(path: Any, total: Array) -> Fold:
            def add(gradient: Array, total: Array, layer: Any) -> Array:
                return add_gradient(total, gradient, Noise(step, index, device, layer), path)

            return Fold(add, total, "in place")

        totals, (variables, outputs) = one_pass(
            jax.tree.map_with_path(adding, totals), variables, rows
        )
        return (totals, variables), outputs

    indices = jnp.arange(len(jax.tree.leaves(microbatches)[0]))
    return lax.scan(accumulate, start, (indices, microbatches))


def has_racing_loops(mesh: Mesh) -> bool:
    """Before 0.12, XLA:CPU lets a loop's collectives race with those beside the loop."""
    return jax.__version_info__ < (0, 12) and mesh.devices.flat[0].platform == "cpu"


def row_indices(rows: Batch, layout: Layout | None) -> Array:
    """Of a device's rows in the whole batch. They go into micro-batches with those rows."""
    return global_indices(jax.tree.leaves(rows)[0].shape[:1], [layout.row_axes if layout else ()])


def split_rows(batch: Batch, count: int) -> Batch:
    split = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
    mesh = jax.sharding.get_abstract_mesh()
    axes = split_axes(mesh, mesh.auto_axes)
    return lax.with_sharding_constraint(split, P(None, axes)) if axes else split


def add_gradient(total: Array, gradient: Array, noise: Noise, path: Any = ()) -> Array:
    """Add to an accumulator. Rounded to nearest, a BF16 one would drop the small addends."""
    if total.dtype != jnp.bfloat16:
        return total + gradient.astype(total.dtype)
    exact = total.astype(jnp.float32) + gradient.astype(jnp.float32)
    return round_with_floats(exact, noise.bits(total.shape, path, "gradient"))
