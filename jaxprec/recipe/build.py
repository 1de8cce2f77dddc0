"""The model, task, policy and optimizer that a recipe describes."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jaxprec.convert import apply_policy
from jaxprec.errors import InputError
from jaxprec.formats import use_backends
from jaxprec.nn.stacking import stack_runs
from jaxprec.ops.flops import training_flops
from jaxprec.ops.kernels import use_kernels
from jaxprec.recipe.optimizer import make_optimizer, make_schedule
from jaxprec.recipe.registry import Classes, resolve
from jaxprec.recipe.schema import AtomsRecipe, Component, Recipe
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree, split_model
from jaxprec.train.cuda_graphs import graph_options
from jaxprec.train.tasks.forces import EnergyAndForces
from jaxprec.train.tasks.language import CausalLM, MaskedLM, abstract_batch
from jaxprec.train.tasks.task import Task

_TASKS: Classes = {
    "causal_lm": CausalLM,
    "masked_lm": MaskedLM,
    "energy_and_forces": EnergyAndForces,
}


class Parts:
    """All but the recipe's mesh, its data and any array.

    Args:
      from_data: Options of the model that the data decides.
    """

    def __init__(self, recipe: Recipe, models: Classes, from_data: Mapping[str, Any] | None = None):
        self._recipe = recipe
        from_data = {**(from_data or {}), **({"force_balance": True} if recipe.benchmark else {})}
        self._model = resolve("model", recipe.model or Component(), models, from_data)
        has_atoms = isinstance(recipe, AtomsRecipe)
        bidirectional = getattr(self._model.cls, "is_bidirectional", False)
        usual = "energy_and_forces" if has_atoms else "masked_lm" if bidirectional else "causal_lm"
        task_name = recipe.task.name or usual
        task = resolve("task", recipe.task.model_copy(update={"name": task_name}), _TASKS)
        for section, found, base in [("model", self._model, nnx.Module), ("task", task, Task)]:
            if not issubclass(found.cls, base):
                raise InputError(
                    f"{section}.name must name a subclass of {base.__name__}, not {found.cls}."
                )
        if bidirectional and issubclass(task.cls, CausalLM):
            raise InputError(
                f"{self._model.cls.__name__} sees the next token, so it cannot learn to predict "
                "it. Set task={name: masked_lm}."
            )
        reads_atoms = hasattr(self._model.cls, "energies_and_forces")
        if task_name in _TASKS and not has_atoms == reads_atoms == (task.cls is EnergyAndForces):
            raise InputError(
                f"The model {self._model.cls.__name__}, the task {task_name} and the data must all "
                "be for sequences, or all for atoms. Start from a recipe for one or the other."
            )
        self.task: Task = task.build()
        self.policy = recipe.precision.policy()
        self.schedule = make_schedule(recipe.optimizer, recipe.train.steps)
        self.optimizer = make_optimizer(
            recipe.optimizer, self.schedule, self.policy.moment_dtype, recipe.seed
        )
        self.resolved = recipe.model_dump(mode="json")
        self.resolved["model"].update(self._model.options)
        self.resolved["task"]["name"] = task_name

    def build_model(self) -> nnx.Module:
        model = self._model.build(rngs=nnx.Rngs(self._recipe.seed))
        apply_policy(model, self.policy)
        return model

    @functools.cached_property
    def abstract_model(self) -> nnx.Module:
        return nnx.eval_shape(self.build_model)

    def initialise(self, layout: Layout) -> tuple[Tree, Tree]:
        """The model's arrays, of which each device makes only its own shards."""
        shapes = jax.eval_shape(layout.pad, split_model(self.abstract_model))
        make = jax.jit(
            lambda: layout.pad(split_model(self.build_model())),
            out_shardings=layout.shardings(shapes),
        )
        return make()

    @property
    def step_options(self) -> dict[str, Any]:
        """Those that `Steps` and `fit` share."""
        return {
            "microbatches": self._recipe.train.microbatches,
            "cuda_graphs": self._recipe.kernels.cuda_graphs,
            "distributed_optimizer": self._recipe.optimizer.distributed,
            "xla_options": self._recipe.runtime.xla,
        }

    def flops_per_step(self) -> dict[str, float]:
        """By kind of matmul, for batches of sequences with no padding."""
        graphdef, state = nnx.split(self.abstract_model)

        def loss(state: nnx.State, batch: dict[str, jax.Array]) -> jax.Array:
            stack_runs(copy := nnx.merge(graphdef, state, copy=True))
            return self.task.loss(copy, batch, self.task.counts(batch))[0]

        flops = training_flops(loss, state, abstract_batch((1, self._recipe.data.seq_len)))
        return {kind: count * self._recipe.train.batch_size for kind, count in flops.items()}

    @contextlib.contextmanager
    def kernels(self, device: Any) -> Iterator[None]:
        """Whatever is traced inside uses the recipe's kernels. Fails if one cannot run."""
        options = self._recipe.kernels
        graph_options(options.cuda_graphs, device)
        with (
            use_backends(self._recipe.precision.backend, device, needed=self.policy.formats),
            use_kernels(**options.model_dump(exclude={"cuda_graphs"}), device=device),
        ):
            yield
