"""Training from a recipe: build its parts, record it, and hand over to the loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optax
from flax import nnx, traverse_util

from jaxprec import mxfp8
from jaxprec.convert import apply_policy
from jaxprec.data import SequenceData
from jaxprec.errors import InputError
from jaxprec.optim.adam import refuse_narrow
from jaxprec.parallel.mesh import check_batch_size, describe_mesh, make_mesh
from jaxprec.train import run_folder
from jaxprec.train.components import resolve
from jaxprec.train.layout import init_sharded
from jaxprec.train.loop import fit
from jaxprec.train.optimizer import make_optimizer, make_schedule
from jaxprec.train.recipe import to_yaml
from jaxprec.train.report import say
from jaxprec.train.schema import Recipe
from jaxprec.train.state import split_model
from jaxprec.train.task import CausalLM, Task

_TASKS = {"causal_lm": CausalLM}
# These change how a model is computed, not what it computes.
_FREE_MODEL_OPTIONS = ("remat", "scan_layers")


class Parts:
    """What a recipe describes, short of its mesh, its data and any array."""

    def __init__(self, recipe: Recipe, models: Mapping[str, type]):
        self._recipe = recipe
        self._model = resolve("model", recipe.model, models)
        task = resolve("task", recipe.task, _TASKS)
        for section, found, base in [("model", self._model, nnx.Module), ("task", task, Task)]:
            if not issubclass(found.cls, base):
                raise InputError(
                    f"{section}.name must name a subclass of {base.__name__}, not {found.cls}."
                )
        self.task: Task = task.build()
        self.policy = recipe.precision.policy()
        self.schedule = make_schedule(recipe.optimizer, recipe.train.steps)
        self.optimizer = make_optimizer(
            recipe.optimizer, self.schedule, self.policy.moment_dtype, recipe.seed
        )
        self.resolved = recipe.model_dump(mode="json")
        self.resolved["model"].update(self._model.options)

    def build_model(self) -> nnx.Module:
        model = self._model.build(rngs=nnx.Rngs(self._recipe.seed))
        apply_policy(model, self.policy)
        return model


def run_recipe(recipe: Recipe, models: Mapping[str, type]) -> list[dict[str, float]]:
    """Train, or resume. `models` are the classes that `model.name` can name without a path."""
    parts, mesh = Parts(recipe, models), make_mesh(**recipe.mesh.model_dump())
    check_batch_size(recipe.train.batch_size, mesh, recipe.train.microbatches)
    with mxfp8.use_backend(recipe.precision.backend, device=mesh.devices.flat[0]):
        data = SequenceData(recipe.data, batch_size=recipe.train.batch_size, seed=recipe.seed)
        _check_vocabulary(parts.resolved["model"], data)
        model = init_sharded(parts.build_model, mesh)
        refuse_narrow(split_model(model)[0])
        with run_folder.open_run_folder(recipe.run_dir) as folder:
            _record(folder, parts.resolved, data.fingerprint)
            size = optax.tree.size(split_model(model)[0])
            say(f"{size:,} parameters in {recipe.precision.preset} on {describe_mesh(mesh)}")
            say(data.describe())
            return fit(
                model,
                parts.task,
                parts.optimizer,
                data.train_batch,
                steps=recipe.train.steps,
                run_dir=folder,
                policy=parts.policy,
                mesh=mesh,
                microbatches=recipe.train.microbatches,
                eval_batches=data.eval_batches(recipe.eval.batches),
                eval_every=recipe.eval.every,
                log_every=recipe.log.every,
                checkpoint_every=recipe.checkpoint.every,
                checkpoint_keep=recipe.checkpoint.keep,
                max_skipped_steps=recipe.train.max_skipped_steps,
                schedule=parts.schedule,
            )


def _check_vocabulary(model_options: Mapping[str, Any], data: SequenceData) -> None:
    if (size := model_options.get("vocab_size", data.vocab_size)) < data.vocab_size:
        raise InputError(
            f"model.vocab_size is {size}, but the tokenizer has {data.vocab_size} ids. "
            f"Set it to {data.vocab_size} or more."
        )


def _record(folder: Path, resolved: dict[str, Any], data_fingerprint: str) -> None:
    """Write the recipe down, unless the folder's checkpoints are of another model or other data."""
    before = run_folder.read_manifest(folder)
    settings = traverse_util.flatten_dict(resolved, sep=".")
    if any(path.name.isdigit() for path in (folder / run_folder.CHECKPOINTS).glob("*")):
        old = before.get("settings", {})
        changes = {
            key: f"{key} was {old[key]} and is now {value}"
            for key, value in settings.items()
            if old.get(key, value) != value and key != "run_dir"
        }
        free = {f"model.{name}" for name in _FREE_MODEL_OPTIONS}
        refused = [
            text for key, text in changes.items() if key.startswith("model.") and key not in free
        ]
        if before.get("data", data_fingerprint) != data_fingerprint:
            refused.append(f"{settings['data.path']} is not the data that it was trained on")
        if refused:
            raise InputError(
                f"The run in {folder} cannot resume: {'; '.join(refused)}. "
                "Undo that, or set run_dir to a new folder."
            )
        say("\n".join(changes.values()))
    run_folder.write_manifest(folder, data=data_fingerprint, settings=settings)
    run_folder.replace_text(folder / run_folder.RECIPE, to_yaml(resolved))
