"""The compiled training and evaluation steps."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxprec.dtypes import wide_dtype
from jaxprec.errors import InputError
from jaxprec.nn.stack import Stack
from jaxprec.nn.stacking import stack_runs
from jaxprec.optim.adam import refuse_narrow
from jaxprec.parallel.mesh import AXES
from jaxprec.parallel.tensor import split_sequences
from jaxprec.runs.state import TrainState
from jaxprec.sharding.finite import stays_finite
from jaxprec.sharding.gradients import device_gradients, split_rows
from jaxprec.sharding.layout import Blueprint, Layout, is_built_in
from jaxprec.sharding.row_mixing import NAMES_AN_AXIS, find_mixing
from jaxprec.sharding.row_rules import Mixing
from jaxprec.sharding.trees import Tree, split_model
from jaxprec.sharding.working_copy import WorkingCopy
from jaxprec.stderr import say
from jaxprec.train.compiler import compiler_options
from jaxprec.train.cuda_graphs import check_capturable
from jaxprec.train.tasks.task import Batch, Task, lacks_labels
from jaxprec.train.updater import Optimizer, Updater


class Steps:
    """The steps of one model, task, optimizer and mesh. `model` may be abstract.

    The model runs inside one `shard_map`, on each device's own rows, so every collective is one
    that we wrote and the partitioner chooses none. Where that could change the result, as with
    batch norm or dropout, the program for one device is given to the partitioner instead.

    Attributes:
      abstract_state: The shape, dtype and sharding of everything in a `TrainState`.
      options: Those with which `train` is compiled.
      train: `(state, batch) -> (state, metrics)`. It donates the state.
      evaluate: `(state, batch, counts) -> scalars`, the batch's shares given those counts.
    """

    def __init__(
        self,
        model: nnx.Module,
        task: Task,
        optimizer: Optimizer,
        mesh: Mesh,
        *,
        grad_dtype: DTypeLike,
        microbatches: int = 1,
        cuda_graphs: Sequence[str] | None = None,
        distributed_optimizer: bool = False,
        xla_options: Mapping[str, Any] | None = None,
    ):
        self._task = task
        self._grad_dtype, self._microbatches = grad_dtype, microbatches
        self.layout = Layout(model, mesh, task, over_data=distributed_optimizer)
        self._template = nnx.eval_shape(lambda model: model, model)
        for _, layer in nnx.iter_modules(self._template):
            # Its statistics are the whole batch's in any case.
            if isinstance(layer, nnx.BatchNorm) and {*jax.tree.leaves(layer.axis_name)} <= {*AXES}:
                layer.axis_name = None

        params, variables = split_model(self._template)
        refuse_narrow(params)
        self._updater = Updater(optimizer, self._template, self.layout)
        self._said: set[str] = set()
        shapes = jax.eval_shape(self._initial_state, params, variables)
        shardings = self.layout.shardings(shapes)
        self.abstract_state: TrainState = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            shardings,
        )
        self.batch_sharding = NamedSharding(mesh, P(self.layout.arrival_axes or None))
        replicated = NamedSharding(mesh, P())
        self._start = jax.jit(self._initial_state, out_shardings=shardings, donate_argnums=(0, 1))
        self._cuda_graphs = cuda_graphs
        self.options = compiler_options(cuda_graphs, xla_options, mesh.devices.flat[0])
        self.train = jax.jit(
            self._train,
            out_shardings=(shardings, replicated),
            donate_argnums=0,
            compiler_options=self.options,
        )
        self.evaluate = jax.jit(self._evaluate)

    def trace(self, state: TrainState, batch: Batch) -> jax.stages.Traced:
        """`train`, for arrays or their shapes. Fails if the CUDA graphs cannot hold it."""
        tokens = math.prod(jax.tree.leaves(batch)[0].shape[:2])
        mesh = self.layout.mesh
        # Before 0.12, XLA:CPU lets a loop's collectives race with those beside the loop.
        races = jax.__version_info__ < (0, 12) and mesh.devices.flat[0].platform == "cpu"
        races &= mesh.size > (mesh.shape["data"] if is_built_in(self._template, self._task) else 1)
        for _, module in nnx.iter_modules(self._template):
            if races and isinstance(module, Stack) and isinstance(state.step, Array):
                module.scan = False
            if hasattr(module, "_connect"):
                module._connect(
                    mesh, self.layout.expert_owners, tokens // mesh.size // self._microbatches
                )
        traced = self.train.trace(state, batch)
        check_capturable(self._cuda_graphs, traced.jaxpr)
        return traced

    def start(self, model: nnx.Module | Blueprint) -> TrainState:
        """The state before the first step."""
        if isinstance(model, Blueprint):
            return self._start(*model.make(self.layout))
        arrays = split_model(model)
        placed = jax.device_put(arrays, self.layout.shardings(arrays))
        # Steps donate the state, and the caller may still hold the model's arrays.
        shardings = self.layout.shardings(jax.eval_shape(self.layout.pad, arrays))
        copy = jax.jit(
            lambda x: jax.tree.map(jnp.copy, self.layout.pad(x)), out_shardings=shardings
        )
        return self._start(*copy(placed))

    def unpadded(self, params: Tree) -> Tree:
        """As a model holds them. Those that were padded are replicated."""
        if not self.layout.padding:
            return params
        shardings = self.layout.shardings(jax.eval_shape(self.layout.trim, params))
        return jax.jit(self.layout.trim, out_shardings=shardings)(params)

    def place(self, batch: Batch) -> Batch:
        """From this process's share of the rows."""
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
        if len(sizes) != 1 or () in sizes:
            raise InputError(
                "Every array of a batch must have the batch as its first dimension, but the "
                f"shapes are {jax.tree.map(jnp.shape, batch)}."
            )
        for rows, length, *_ in {(*jnp.shape(leaf), 1) for leaf in jax.tree.leaves(batch)}:
            self.layout.check_batch(rows * jax.process_count(), length, self._microbatches)
        if jax.process_count() > 1:
            return jax.make_array_from_process_local_data(self.batch_sharding, batch)
        return jax.device_put(batch, self.batch_sharding)

    def _initial_state(self, params: Tree, variables: Tree) -> TrainState:
        params = self.layout.pad(params)
        counters = (jnp.zeros((), jnp.int32) for _ in range(3))
        return TrainState(params, variables, self._updater.init(params), *counters)

    def _model(self, params: Tree, variables: Tree) -> nnx.Module:
        model = nnx.clone(self._template)
        nnx.update(model, params, variables)
        return model

    def _mixing(
        self, state: TrainState, batch: Batch, counts: Any, *, training: bool
    ) -> Mixing | None:
        """What keeps the task's results from adding up over groups of rows."""
        if self.layout.mesh.size == self._microbatches == 1:
            return None
        has_statistics = jax.tree.leaves(nnx.state(self._template, nnx.BatchStat))
        if is_built_in(self._template, self._task) and not has_statistics:
            return None

        def run(fixed: tuple, rows: Batch) -> tuple:
            params, variables, counts = fixed
            stack_runs(model := self._model(params, variables))
            if not training:
                return jax.tree.map(jnp.sum, self._held_out_shares(model, rows, counts)), ()
            loss, side = self._task.loss(model, rows, counts)
            return [{"loss": loss}, dict(side)], nnx.state(model, nnx.Not(nnx.Param))

        def gradient(fixed: tuple, rows: Batch) -> tuple:
            return jax.grad(lambda x: run((x, *fixed[1:]), rows)[0][0]["loss"])(fixed[0]), ()

        fixed = split_model(self._template)[0], state.variables, counts
        mixing = find_mixing(run, fixed, batch, gradient if training else None)
        if mixing == NAMES_AN_AXIS and self.layout.mesh.size > 1:
            raise InputError(
                f"This model or task cannot run on several devices: {mixing}. Write it for a whole "
                "batch on one device, with no collective. The step makes the sums across devices."
            )
        if mixing and mixing.is_certain and self._microbatches > 1:
            raise InputError(
                f"Micro-batches would change the result of this model and task: {mixing}. Set "
                "microbatches to 1, or make the loss and each side output a sum over rows, divided "
                "only by the task's counts."
            )
        return mixing

    def _on_mesh(
        self,
        fn: Callable,
        mixing: Mixing | None,
        params: Tree,
        batch: Batch,
        *rest: Any,
        specs: Any,
    ) -> Any:
        """`fn(layout, params, rows, *rest)`. Its results are as stored, with those `specs`."""
        layout, mesh = self.layout, self.layout.mesh
        if mixing and mesh.size > 1:
            if mixing.what not in self._said:
                self._said.add(mixing.what)
                say(f"XLA will split this model and task over the devices, since {mixing}")
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return layout.pad(fn(None, layout.trim(params), batch, *rest))
        tokens = P(layout.row_axes or None, *layout.sequence_axes)
        in_specs = (layout.specs(params), tokens, *(P() for _ in rest))
        # Transformer Engine's primitives cannot carry the types that `check_vma` adds.
        with split_sequences(layout.sequence_axes):
            return jax.shard_map(
                functools.partial(fn, layout),
                mesh=mesh,
                in_specs=in_specs,
                out_specs=specs,
                check_vma=False,
            )(params, batch, *rest)

    def gradients(self, state: TrainState, batch: Batch, counts: Mapping[str, Array]) -> tuple:
        """See `device_gradients`."""

        def on_device(
            layout: Layout | None,
            params: Tree,
            rows: Batch,
            variables: Tree,
            counts: Any,
            step: Array,
        ) -> tuple:
            return device_gradients(
                self._model(params, variables),
                self._task,
                rows,
                counts,
                step,
                layout=layout,
                grad_dtype=self._grad_dtype,
                microbatches=self._microbatches,
            )

        counts = jax.tree.map(jnp.asarray, counts)
        mixing = self._mixing(state, batch, counts, training=True)
        specs = (self.layout.specs(state.params), P(), P(), P(), P())
        rest = state.variables, counts, state.step
        return self._on_mesh(on_device, mixing, state.params, batch, *rest, specs=specs)

    def _train(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
        counts = dict(self._task.counts(batch))
        gradients, variables, loss, side, norm = self.gradients(state, batch, counts)
        # optax would take the norm, and clip, in the gradients' own dtype.
        gradients = jax.tree.map(lambda g: g.astype(wide_dtype(g.dtype)), gradients)

        params, optimizer = self._updater.apply(state.params, state.optimizer, gradients, norm)
        model = self._model(self.layout.trim(params), variables)
        logged = {**side, **(self._task.after_step(model, side) or {})}
        _, variables = split_model(model)

        old = state.params, state.variables, state.optimizer
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        if self._updater.is_bounded:
            finite &= stays_finite(variables, state.variables, self.layout)
        else:
            finite &= stays_finite((params, variables, optimizer), old, self.layout)
            # Keeping that update until the verdict would take a second copy of the state. So it is
            # only reduced, and made again in place from inputs that XLA cannot tell are the same.
            inputs = self._updater.gated(gradients, norm, finite)
            params, optimizer = self._updater.apply(state.params, state.optimizer, *inputs)
        params, variables, optimizer = jax.tree.map(
            functools.partial(lax.select, finite), (params, variables, optimizer), old
        )

        unlabelled = lacks_labels(counts, loss)
        skipped = jnp.where(finite, state.skipped, state.skipped + 1)
        in_a_row = jnp.where(finite, 0, state.skipped_in_a_row + 1)
        in_a_row = jnp.where(unlabelled & ~jnp.isfinite(loss), state.skipped_in_a_row, in_a_row)
        metrics = {name: x for name, x in logged.items() if getattr(x, "shape", None) == ()}
        metrics |= {"loss": loss, "grad_norm": norm, "tokens": counts.get("tokens", 0)}
        metrics |= {"skipped_steps": skipped, "skipped_in_a_row": in_a_row}
        metrics["unlabelled"] = unlabelled
        return TrainState(params, variables, optimizer, state.step + 1, skipped, in_a_row), metrics

    def _held_out_shares(self, model: nnx.Module, rows: Batch, counts: Any) -> dict:
        model.eval()
        return dict(self._task.evaluate(model, rows, counts))

    def _evaluate(self, state: TrainState, batch: Batch, counts: Mapping[str, Array]) -> dict:
        def on_device(
            layout: Layout | None, params: Tree, rows: Batch, variables: Tree, counts: Any
        ) -> dict:
            work = WorkingCopy(self._model(params, variables), layout, self._grad_dtype)

            def shares_of(rows: Batch) -> dict:
                return self._held_out_shares(work.model(work.values, work.variables), rows, counts)

            shares = lax.map(shares_of, split_rows(rows, self._microbatches))
            return lax.psum(jax.tree.map(jnp.sum, shares), work.axes)

        mixing = self._mixing(state, batch, counts, training=False)
        rest = state.variables, counts
        return self._on_mesh(on_device, mixing, state.params, batch, *rest, specs=P())
