"""A batch's gradients on a mesh. It needs no optimizer, task or run, and goes inside any `jit`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxprec.errors import InputError
from jaxprec.matmul.dither import fold
from jaxprec.nn.stack import Stack
from jaxprec.nn.stacking import stack_runs
from jaxprec.nn.staged import cannot_cut
from jaxprec.ops.assumptions import noting_assumptions
from jaxprec.parallel.mesh import AXES, Role, axes_with, knowing_domains
from jaxprec.parallel.schedule import Stages
from jaxprec.sharding.gradients import Batch, Loss, device_gradients, has_racing_loops, split_rows
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.pipeline.costs import choose_stages
from jaxprec.sharding.pipeline.device import pipeline_gradients, pipeline_totals
from jaxprec.sharding.reach import Reach, find_reach
from jaxprec.sharding.row_mixing import NAMES_AN_AXIS, find_mixing
from jaxprec.sharding.row_rules import Mixing
from jaxprec.sharding.trees import Tree, split_model
from jaxprec.sharding.working_copy import WorkingCopy
from jaxprec.stderr import say

OVERFLOWED = "overflowed"
"""The side output that counts where an assumption failed, if the model makes any."""
_READS_WEIGHTS = "it takes its kernels for plain arrays"


class _Needs(NamedTuple):
    """What a loss's traced program asks of the step."""

    reach: Reach
    mixing: Mixing | None


class GradientStep:
    """Parameters go in, and gradients come out, as `layout` stores them. `model` may be abstract.

    The model runs inside one `shard_map`, on each device's own rows, so every collective is one
    that we wrote and the partitioner chooses none. Where that could change the result, as with
    batch norm or dropout, the program for one device is given to the partitioner instead, with our
    collectives only around each use of a weight (`traced_loss`).

    Attributes:
      stages: Under a pipeline, those of the gradients that were last traced.
    """

    def __init__(
        self,
        model: nnx.Module,
        layout: Layout,
        *,
        grad_dtype: DTypeLike,
        microbatches: int = 1,
        seed: int = 0,
    ):
        self._seed = seed
        self._layout, self._grad_dtype, self._microbatches = layout, grad_dtype, microbatches
        self.abstract_model = nnx.eval_shape(lambda model: model, model)
        for _, layer in nnx.iter_modules(self.abstract_model):
            # Its statistics are the whole batch's in any case.
            if isinstance(layer, nnx.BatchNorm) and {*jax.tree.leaves(layer.axis_name)} <= {*AXES}:
                layer.axis_name = None
        self._said: set[str] = set()
        self.stages: Stages | None = None

    def prepare(self, batch: Batch, *, will_run: bool = True) -> None:
        """Call it before tracing, for what a layer cannot do inside a trace.

        A layer with a method `prepare_step` gets the mesh and the tokens in a device's micro-batch.
        """
        mesh, tokens = self._layout.mesh, math.prod(jax.tree.leaves(batch)[0].shape[:2])
        tokens //= mesh.size // self._layout.stage_devices * self._microbatches
        in_loops = self._layout.axes if self._layout.undeclared else axes_with(mesh, Role.WEIGHTS)
        for _, layer in nnx.iter_modules(self.abstract_model):
            if will_run and has_racing_loops(mesh) and in_loops and isinstance(layer, Stack):
                layer.scan = False
            if hasattr(layer, "prepare_step"):
                layer.prepare_step(mesh, tokens)

    def model(self, params: Tree, variables: Tree) -> nnx.Module:
        model = nnx.clone(self.abstract_model)
        nnx.update(model, params, variables)
        return model

    def gradients(
        self,
        loss: Loss,
        params: Tree,
        variables: Tree,
        batch: Batch,
        counts: Any,
        step: Array,
        optimistic: bool | None = None,
        first_row: Array | None = None,
    ) -> tuple[Tree, Tree, Array, Any, Array]:
        """The gradients, the new variables, the loss, its side outputs and the gradients' norm.

        The gradients' tree lacks the frozen parameters.

        Args:
          counts: Totals of the whole batch, by which `loss` may divide.
          step: Seeds the stochastic rounding of the micro-batches' sum, and that of any format.
          optimistic: Whether layers may `assume` their usual case. Then everything is wrong if the
            side output `OVERFLOWED` is not zero. False only reports that, and None does not.
          first_row: Where `batch` begins, if it is a part of the step's. It needs one device.
        """

        def checked(model: nnx.Module, rows: Batch, counts: Any) -> tuple[Array, Mapping[str, Any]]:
            with noting_assumptions(optimistic) as assumed:
                value, side = loss(model, rows, counts)
            if (failed := assumed.failed()) is None:
                return value, side
            return value, {**side, OVERFLOWED: failed.astype(jnp.float32)}

        def on_device(layout: Layout | None, model: nnx.Module, rows: Batch, shared: Any) -> tuple:
            options: Any = {"grad_dtype": self._grad_dtype, "microbatches": self._microbatches}
            options["with_keys"] = needs.reach.needs_keys or layout is None
            counts, step, first_row = shared
            shared = counts, step, fold(None, self._seed, step)
            if layout and stages:
                options |= {"layout": layout, "stages": stages}
                return pipeline_gradients(model, checked, rows, *shared, **options)
            options |= {"layout": layout, "first_row": first_row}
            return device_gradients(model, checked, rows, *shared, **options)

        counts, forward = jax.tree.map(jnp.asarray, counts), functools.partial(_results, loss)
        needs = self._needs(forward, variables, batch, counts, with_gradient=True)
        self.stages = stages = self._stages(forward, batch, counts)
        if stages:
            self._say_once(stages.describe(self._microbatches))
        specs = (self._layout.specs(self._layout.trained(params)), P(), P(), P(), P())
        shared = counts, step, first_row
        return self._on_mesh(on_device, needs, specs, params, batch, variables, shared)

    def totals(
        self,
        fn: Callable[[Any, Batch, Any], Mapping[str, Array]],
        params: Tree,
        variables: Tree,
        batch: Batch,
        counts: Any,
    ) -> dict[str, Array]:
        """The sums of `fn(model, rows, counts)` over the batch, with the model in `eval` mode."""

        def forward(model: nnx.Module, rows: Batch, counts: Any) -> tuple:
            model.eval()
            return jax.tree.map(jnp.sum, dict(fn(model, rows, counts))), ()

        def on_device(layout: Layout | None, model: nnx.Module, rows: Batch, counts: Any) -> dict:
            work = WorkingCopy(model, layout, self._grad_dtype, stages=stages)
            if layout and stages:
                options = layout, stages, self._microbatches
                return pipeline_totals(lambda m, x: forward(m, x, counts)[0], work, rows, *options)
            each = lax.map(
                lambda rows: forward(work.model(work.values, work.variables), rows, counts)[0],
                split_rows(rows, self._microbatches),
            )
            return lax.psum(jax.tree.map(jnp.sum, each), work.axes)

        needs = self._needs(forward, variables, batch, counts, with_gradient=False)
        stages = self._stages(forward, batch, counts)
        return self._on_mesh(on_device, needs, P(), params, batch, variables, counts)

    def measure(
        self,
        fn: Callable[[nnx.Module, Batch, Any], tuple[Any, Any]],
        loss: Loss,
        params: Tree,
        variables: Tree,
        batch: Batch,
        counts: Any,
        microbatches: int,
    ) -> tuple[Any, Any]:
        """Over the batch, the sums of `fn`'s first result and the maxima of its second.

        `fn(model, rows, counts)` gets the model stacked, and sharded as for `loss`'s gradients.
        Under a pipeline every stage computes all of it, and its scans gather a layer at a time.
        """

        def on_device(layout: Layout | None, model: nnx.Module, rows: Batch, counts: Any) -> tuple:
            alike = self._layout.stage_axes
            once = bool(alike) and not (
                self._layout.undeclared or has_racing_loops(self._layout.mesh)
            )
            work = WorkingCopy(model, layout, self._grad_dtype, once=once)
            sums, maxima = lax.map(
                lambda rows: fn(work.model(work.values, work.variables), rows, counts),
                split_rows(rows, microbatches),
            )
            apart = tuple(axis for axis in work.axes if axis not in alike)
            sums = lax.psum(jax.tree.map(lambda x: x.sum(0), sums), apart)
            return sums, lax.pmax(jax.tree.map(lambda x: x.max(0), maxima), work.axes)

        counts, forward = jax.tree.map(jnp.asarray, counts), functools.partial(_results, loss)
        needs = self._needs(forward, variables, batch, counts, with_gradient=True)
        return self._on_mesh(on_device, needs, P(), params, batch, variables, counts)

    def _stages(self, forward: Callable, batch: Batch, counts: Any) -> Stages | None:
        if not self._layout.stage_axes:
            return None
        inputs = forward, batch, counts, self._microbatches
        return choose_stages(self.abstract_model, self._layout, *inputs)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def _needs(
        self, forward: Callable, variables: Tree, batch: Batch, counts: Any, *, with_gradient: bool
    ) -> _Needs:
        reach = Reach()
        if self._layout.undeclared or self._layout.has_own_code:
            reach = find_reach(forward, self.abstract_model, batch, counts)
        if reach.into_weights and self._layout.stage_axes:
            raise cannot_cut(_READS_WEIGHTS, "Read a kernel as `layer.kernel[...]`")
        if reach.into_stacks and self._layout.stage_axes:
            raise cannot_cut(
                "it reaches into an nn.Stack for layers or their variables",
                "Let each layer return what is needed as a side output",
            )
        is_whole = self._layout.mesh.size == self._microbatches == 1
        if is_whole or not (self._layout.undeclared or reach.into_weights):
            return _Needs(reach, None)
        mixing = self._mixing(forward, variables, batch, counts, reach, with_gradient)
        return _Needs(reach, mixing)

    def _mixing(
        self,
        forward: Callable,
        variables: Tree,
        batch: Batch,
        counts: Any,
        reach: Reach,
        with_gradient: bool,
    ) -> Mixing | None:
        """What keeps `forward`'s results from adding up over groups of rows."""

        def run(fixed: tuple, rows: Batch) -> tuple:
            stack_runs(model := reach.fit(self.model(*fixed[:2])))
            return forward(model, rows, fixed[2])

        def gradient(fixed: tuple, rows: Batch) -> tuple:
            return jax.grad(lambda x: run((x, *fixed[1:]), rows)[0][0]["loss"])(fixed[0]), ()

        fixed = split_model(self.abstract_model)[0], variables, counts
        mixing = find_mixing(run, fixed, batch, gradient if with_gradient else None)
        if mixing == NAMES_AN_AXIS and self._layout.mesh.size > 1:
            raise InputError(
                f"This model or task cannot run on several devices: {mixing}. Write it for a whole "
                "batch on one device, with no collective. The step makes the sums across devices."
            )
        if mixing and self._layout.stage_axes:
            jax.eval_shape(run, fixed, batch)  # The model's own error, if it has one, says more.
            raise cannot_cut(
                f"it takes a batch in groups of rows, and {mixing}",
                "Make each row's loss independent of the others",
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
        needs: _Needs,
        out_specs: Any,
        params: Tree,
        batch: Batch,
        variables: Tree,
        shared: Any,
    ) -> Any:
        """`fn(layout, model, rows, shared)` on each device, which gets all of `shared`."""

        def with_model(
            layout: Layout | None, params: Tree, rows: Batch, variables: Tree, shared: Any
        ) -> Any:
            return fn(layout, needs.reach.fit(self.model(params, variables)), rows, shared)

        layout, mesh = self._layout, self._layout.mesh
        reason = needs.mixing or (needs.reach.into_weights and _READS_WEIGHTS)
        if reason and mesh.size > 1:
            self._say_once(f"XLA will split this model and task over the devices, since {reason}")
        if needs.reach.into_weights or (reason and mesh.size > 1):
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return layout.pad(with_model(None, layout.trim(params), batch, variables, shared))
        tokens = P(layout.row_axes or None, *filter(None, [layout.sequence_axes]))
        # Transformer Engine's primitives cannot carry the types that `check_vma` adds.
        on_devices = jax.shard_map(
            functools.partial(with_model, layout),
            mesh=mesh,
            in_specs=(layout.specs(params), tokens, P(), P()),
            out_specs=out_specs,
            check_vma=False,
        )
        with knowing_domains(mesh):
            return on_devices(params, batch, variables, shared)


def _results(loss: Loss, model: nnx.Module, rows: Batch, counts: Any) -> tuple:
    value, side = loss(model, rows, counts)
    return [{"loss": value}, dict(side)], nnx.state(model, nnx.Not(nnx.Param))
