"""One device's gradients, or an evaluation's totals, under a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxprec.matmul.dither import Key, Rows
from jaxprec.nn.stacking import stack_at
from jaxprec.parallel.schedule import Stages
from jaxprec.sharding.gradients import GRADIENT_SQUARES, Batch, Loss, row_indices, split_rows
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.pipeline.loop import Inputs, Loop
from jaxprec.sharding.pipeline.pieces import cut
from jaxprec.sharding.routes import Route
from jaxprec.sharding.trees import Tree, tree_path
from jaxprec.sharding.working_copy import WorkingCopy


def pipeline_gradients(
    model: nnx.Module,
    loss_of_rows: Loss,
    batch: Batch,
    counts: Any,
    step: Array,
    key: Key,
    *,
    layout: Layout,
    stages: Stages,
    grad_dtype: DTypeLike,
    microbatches: int,
    with_keys: bool,
) -> tuple[Tree, Tree, Array, Any, Array]:
    """As `device_gradients`."""

    def results(model: nnx.Module, rows: Batch) -> Any:
        loss, side = loss_of_rows(model, rows, counts)
        return loss, dict(side)

    work = WorkingCopy(model, layout, grad_dtype, stages=stages, with_keys=with_keys)
    seed = step, lax.axis_index(work.axes)
    (loss, side), gradients, variables = _run(
        results, work, batch, layout, stages, microbatches, seed, key
    )
    sums = work.sums(None, in_scans=False)
    gradients = jax.tree.map(lambda x, fold: fold.fn(x, None, 0), gradients, sums)
    side[GRADIENT_SQUARES] = squares = work.squares(gradients)
    return *work.per_layer(gradients, variables), loss, side, jnp.sqrt(squares.sum())


def pipeline_totals(
    fn: Callable[[nnx.Module, Batch], Any],
    work: WorkingCopy,
    batch: Batch,
    layout: Layout,
    stages: Stages,
    microbatches: int,
) -> Any:
    """The sums of `fn(model, rows)` over the micro-batches and the devices."""
    return _run(fn, work, batch, layout, stages, microbatches, None)[0]


def _run(
    fn: Callable[[nnx.Module, Batch], Any],
    work: WorkingCopy,
    batch: Batch,
    layout: Layout,
    stages: Stages,
    microbatches: int,
    seed: Sequence[Array] | None,
    key: Key | None = None,
) -> tuple[Any, nnx.State, nnx.State]:
    """The sums of `fn`'s results, this device's gradients of the first, and the new variables."""
    indices = row_indices(batch, layout) if work.is_stochastic and key is not None else None
    axes, rows = layout.stage_axes, split_rows((batch, indices), microbatches)
    trees = work.values, work.params, work.variables, work.keys, rows
    paths, leaves = zip(*jax.tree.leaves_with_path(trees), strict=True)
    trained, _, updated, keyed, batched = (
        [at for at, path in enumerate(paths) if path[0].idx == tree] for tree in range(len(trees))
    )
    kinds = {at: work.kind_at(tree_path(path[1:])) for at, path in enumerate(paths)}
    owners = {at: kind for at, kind in kinds.items() if kind is not None and at not in batched}
    arrays = dict(enumerate(leaves))
    # Variables and keys are whole on every device, so each takes its own rows of their stacks.
    for at in owners.keys() & {*updated, *keyed}:
        arrays[at] = Route(axes, None).to_stage(leaves[at])

    def results(model: nnx.Module, rows: Batch) -> tuple[Any, nnx.State]:
        return fn(model, rows), nnx.state(model, nnx.Not(nnx.Param))

    def traced(*inputs: Array) -> tuple[Any, nnx.State]:
        *state, (rows, indices) = jax.tree.unflatten(jax.tree.structure(trees), inputs)
        values, params, variables, keys = state
        own = None if key is None or indices is None else Rows(key, indices)
        return work.call(results, work.model(values, variables, params, own), rows, own, keys)

    types = [
        jax.ShapeDtypeStruct(jnp.shape(x)[at in owners or at in batched :], jnp.result_type(x))
        for at, x in enumerate(leaves)
    ]
    program, (shapes, _) = jax.make_jaxpr(traced, return_shape=True)(*types)
    pieces = cut(
        program, max(stages.kinds) + 1, trained=set(trained), owners=owners, updated=updated
    )
    stack = stack_at(work.model(work.values, work.variables), layout.stack_path)
    state = Loop(
        pieces,
        Inputs(arrays, frozenset(batched), owners),
        stages,
        axes,
        microbatches,
        seed=seed,
        for_gpu=layout.mesh.devices.flat[0].platform == "gpu",
        offload_above=stack.offload_above,
    ).run()

    def gathered(at: int) -> Array:
        if at not in state.variables:
            return leaves[at]
        everyones = lax.all_gather(state.variables[at], axes, tiled=at in owners)
        return everyones if at in owners else everyones[-1]

    gradients = [state.gradients.get(at, jnp.zeros_like(leaves[at])) for at in trained]
    return (
        jax.tree.unflatten(jax.tree.structure(shapes), lax.psum(state.outputs, work.axes)),
        jax.tree.unflatten(jax.tree.structure(work.values), gradients),
        jax.tree.unflatten(jax.tree.structure(work.variables), list(map(gathered, updated))),
    )
