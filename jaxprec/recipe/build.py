"""The model, data, task, policy and optimizer that a recipe describes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxprec.convert import apply_policy
from jaxprec.convert.freezing import freeze, narrow_frozen
from jaxprec.convert.lora import add_lora, remove_adapters
from jaxprec.data.dataset import Dataset, Shard
from jaxprec.errors import InputError
from jaxprec.formats import use_backends
from jaxprec.nn.stacking import stack_runs
from jaxprec.ops.flops import training_flops
from jaxprec.ops.kernels import use_kernels
from jaxprec.parallel.mesh import Role, check_batch_size, has_long_rows, size_of
from jaxprec.parallel.schedule import Pipeline
from jaxprec.programs.compiler import graph_options
from jaxprec.recipe.optimizer import make_optimizer, make_schedule
from jaxprec.recipe.registry import TASKS, Resolved, find_class, resolve
from jaxprec.recipe.schema import Component, Recipe
from jaxprec.recipe.validation import MissingKey
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.reach import stackable
from jaxprec.sharding.trees import Tree, overlaid, split_model
from jaxprec.train import CausalLM, MaskedLM, Regress, Task
from jaxprec.train.step import Steps

_OF_LABELS = ("classify", "regress")


class Experiment:
    """A recipe's objects. Making one reads no data and allocates no array.

    Args:
      from_data: The data's `model_options`, once it has been read.
    """

    def __init__(self, recipe: Recipe, from_data: Mapping[str, Any] | None = None):
        self.recipe, self._from_data = recipe, dict(from_data or {})
        self._task_name, self.task = _make_task(recipe)
        # A mistake shows now, before the data is read. Only the data may yet supply a key.
        with contextlib.suppress(MissingKey):
            self._model  # noqa: B018
        self.policy, switch = recipe.precision.policy(), recipe.precision.switch
        after = recipe.precision.after_switch().policy()
        self.switch = None if switch is None else (switch.after_step, after)
        self._formats = {*self.policy.formats, *after.formats}
        # A length in epochs or tokens becomes one in steps once the data has been read.
        self.schedule = make_schedule(recipe.optimizer, recipe.train.steps or 1)
        self.optimizer = make_optimizer(
            recipe.optimizer, self.schedule, self.policy.moment_dtype, recipe.seed
        )

    @functools.cached_property
    def _model(self) -> Resolved:
        offered = self._from_data | ({"force_balance": True} if self.recipe.benchmark else {})
        return resolve("model", self.recipe.model or Component(), offered=offered)

    @property
    def resolved(self) -> dict[str, Any]:
        """The recipe as a run records it, with every default written out."""
        values = self.recipe.model_dump(mode="json")
        values["model"].update(self._model.options)
        values["task"]["name"] = self._task_name
        name = {"name": self.recipe.data.name} if self.recipe.data.name else {}
        options = resolve_data(self.recipe, unread=self.recipe.benchmark).options
        return values | {"data": name | dict(options)}

    def open_data(
        self, mesh: Mesh, shard: Shard = (0, 1), tokenizer: Any = None, *, mock: bool = False
    ) -> Dataset:
        """One process's shard of the data; or of its `mock`, if asked and if it has one."""
        found, train = resolve_data(self.recipe, unread=mock), self.recipe.train
        devices = size_of(mesh.shape, ~Role.LAYERS)
        supplied: dict[str, Any] = {
            "batch_size": train.batch_size,
            "rows": devices * train.microbatches,
            "seed": self.recipe.seed,
            "share": shard,
            "masked": isinstance(self.task, MaskedLM),
            "numeric_labels": isinstance(self.task, Regress),
            "tokenizer": tokenizer,
        }
        if mock and has_mock(self.recipe):
            return found.build("mock", **supplied, model=self._model.options)
        if found.takes("rows"):
            check_batch_size(train.batch_size, devices, train.microbatches)
        for name in ("batch_size", "share") if shard[1] > 1 else ("batch_size",):
            if not found.takes(name):
                raise InputError(
                    f"{found.cls.__name__} must take the argument `{name}`, to know which rows of "
                    "a batch to give. See help(jaxprec.data.Dataset)."
                )
        data = found.build(**supplied)
        if not isinstance(getattr(data, "fingerprint", None), str):
            raise InputError(
                f"{found.cls.__name__} needs a `fingerprint`: a string that changes whenever its "
                "training data does, such as a hash of its files."
            )
        return data

    def fitted_to(self, data: Dataset) -> "Experiment":
        """With the model's options that the data decides. Fails unless task and model fit it."""
        try:
            jax.eval_shape(self.task.counts, abstract_batch(data))
        except KeyError as error:
            raise InputError(
                f"The task {self._task_name} reads {error} from a batch, but those of "
                f"{type(data).__name__} have none. Add it, or set task.name to another task."
            ) from None
        fitted = Experiment(self.recipe, data.model_options) if data.model_options else self
        data.check_model(fitted._model.options)
        return fitted

    def for_tracing(self, mesh: Mesh) -> tuple["Experiment", Dataset]:
        """Fitted to data that has the right shapes: a mock, or else the real data."""
        data = self.open_data(mesh, mock=True)
        return self.fitted_to(data), data

    def build_model(self) -> nnx.Module:
        model = self._model.build(rngs=nnx.Rngs(self.recipe.seed))
        apply_policy(model, self.policy)
        train, lora = self.recipe.train, self.recipe.lora
        freeze(model, train.freeze)
        if lora.rank:
            # Keys of their own, so that the other weights start as they would with no adapters.
            rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(self.recipe.seed), 2**30))
            options: dict[str, Any] = lora.model_dump() | {"targets": lora.targets or None}
            add_lora(model, **options, rngs=rngs)
        if train.frozen_dtype == "bfloat16":
            narrow_frozen(model)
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

    def initialise_from(
        self, read: Callable[[nnx.Module, Layout], tuple[Tree, Tree]], layout: Layout
    ) -> tuple[Tree, Tree]:
        """Those that `read` gives for the model without its adapters, and new adapters."""
        remove_adapters(base := nnx.clone(self.abstract_model))
        params, variables = read(base, layout)
        if not self.recipe.lora.rank:
            return params, variables

        def trained() -> Tree:
            return layout.pad(layout.trained(split_model(self.build_model())[0]))

        new = jax.jit(trained, out_shardings=layout.shardings(jax.eval_shape(trained)))()
        return overlaid(new, params), variables

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(**self.recipe.pipeline.model_dump())

    @property
    def whole_batches(self) -> bool:
        return has_long_rows(self.recipe.mesh.model_dump(exclude={"data"}))

    @property
    def step_options(self) -> dict[str, Any]:
        """The arguments that `Steps` and `fit` have in common."""
        return {
            "microbatches": self.recipe.train.microbatches,
            "cuda_graphs": self.recipe.kernels.cuda_graphs,
            "distributed_optimizer": self.recipe.optimizer.distributed,
            "xla_options": self.recipe.runtime.xla,
            "spike_factor": self.recipe.train.spike_factor,
            "pipeline": self.pipeline,
            "whole_batches": self.whole_batches,
            "seed": self.recipe.seed,
        }

    def steps(self, mesh: Mesh, **changes: Any) -> Steps:
        options = {"grad_dtype": self.policy.grad_dtype, **self.step_options, **changes}
        return Steps(self.abstract_model, self.task, self.optimizer, mesh, **options)

    def check_batch(self, layout: Layout, data: Dataset) -> None:
        """Fails unless the mesh divides the batches of `data`, which are those of all processes."""
        for leaf in jax.tree.leaves(abstract_batch(data)):
            length = leaf.shape[1] if leaf.ndim > 1 else 1
            layout.check_batch(leaf.shape[0], length, self.recipe.train.microbatches)

    def flops_per_batch(self, data: Dataset) -> dict[str, float]:
        """By kind of matmul, counting padding as tokens."""
        batch = abstract_batch(data)
        row = jax.tree.map(lambda x: x.update(shape=(1, *x.shape[1:])), batch)
        graphdef, state = nnx.split(stackable(self.abstract_model, self.task, row))

        def loss(state: nnx.State, batch: Any) -> jax.Array:
            stack_runs(copy := nnx.merge(graphdef, state, copy=True))
            return self.task.loss(copy, batch, self.task.counts(batch))[0]

        rows = len(jax.tree.leaves(batch)[0])
        return {kind: count * rows for kind, count in training_flops(loss, state, row).items()}

    @contextlib.contextmanager
    def kernels(self, device: Any) -> Iterator[None]:
        """Whatever is traced inside uses the recipe's kernels. Fails if one cannot run."""
        options = self.recipe.kernels
        graph_options(options.cuda_graphs, device)
        with (
            use_backends(self.recipe.precision.backend, device, needed=self._formats),
            use_kernels(**options.model_dump(exclude={"cuda_graphs"}), device=device),
        ):
            yield


def abstract_batch(data: Dataset, sharding: Any = None) -> Any:
    """A batch as shapes alone, in the dtypes that it has once it is on a device."""
    shapes = jax.eval_shape(lambda batch: batch, data.batch_shapes())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def resolve_data(recipe: Recipe, *, unread: bool = False) -> Resolved:
    """If the files will be `unread`, because a mock takes their place, they need not be named."""
    no_path = unread and has_mock(recipe) and not getattr(recipe.data, "path", None)
    named = recipe.data.model_copy(update={"name": recipe.data.kind})
    return resolve("data", named, offered={"path": "unread"} if no_path else None)


def has_mock(recipe: Recipe) -> bool:
    """An inherited one does not count, since a subclass may give other batches."""
    return "mock" in vars(find_class("data", recipe.data.kind))


def _make_task(recipe: Recipe) -> tuple[str, Task]:
    """The task that the recipe names, or else the model's usual one. Model and data must fit it."""
    model = find_class("model", recipe.model.name if recipe.model else None)
    bidirectional = getattr(model, "is_bidirectional", False)
    reads_atoms = hasattr(model, "energies_and_forces")
    usual = "energy_and_forces" if reads_atoms else "masked_lm" if bidirectional else "causal_lm"
    name = recipe.task.name or usual
    if name in _OF_LABELS and recipe.data.kind == "sequences":
        raise InputError(f"The task {name} learns from a table. Set data.label_column=NAME.")
    if name in TASKS.keys() - _OF_LABELS and recipe.data.kind == "labels":
        raise InputError(
            "With data.label_column, set task.name=classify for classes, or regress for numbers."
        )
    served = getattr(find_class("data", recipe.data.kind), "tasks", None)
    fits_model = reads_atoms == (name == "energy_and_forces")
    if name in TASKS and not (fits_model and (served is None or name in served)):
        raise InputError(
            f"The model {model.__name__}, the task {name} and the data must all be of one kind: "
            "all for sequences, say, or all for atoms. Start from a recipe for that kind, or set "
            "task.name."
        )
    # A pretraining recipe's, which weigh losses that a model with a head for labels lacks.
    inherited = {"mtp_weight", "balance_weight", "bias_rate"} if name in _OF_LABELS else None
    task = resolve("task", Component(**recipe.task.model_dump(exclude=inherited) | {"name": name}))
    if bidirectional and issubclass(task.cls, CausalLM):
        raise InputError(
            f"{model.__name__} sees the next token, so it cannot learn to predict it. "
            "Set task={name: masked_lm}."
        )
    return name, task.build()
