"""Training a recipe's short twins, in memory. Nothing is read from its run folder, or written."""

import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxprec.checks.before_training import checking_gpu_kernels
from jaxprec.checks.harness import Harness
from jaxprec.compare.length import choose_steps, shortened
from jaxprec.compare.results import OWN, REFERENCE, Comparison, Noise, Twin
from jaxprec.errors import InputError, JaxprecError, check_choice
from jaxprec.formats import FORMATS
from jaxprec.parallel.mesh import describe_mesh, make_mesh
from jaxprec.recipe.build import Experiment, has_mock, resolve_data
from jaxprec.recipe.launch import open_checkpoint
from jaxprec.recipe.length import with_steps
from jaxprec.recipe.precision import PrecisionSection
from jaxprec.recipe.schema import KernelsSection, MeshSection, PipelineSection, Recipe
from jaxprec.sharding.gradients import GRADIENT_SQUARES
from jaxprec.sharding.layout import Blueprint, Layout
from jaxprec.sharding.trees import Tree
from jaxprec.stderr import progress_bar, say
from jaxprec.train.evaluation import Evaluator
from jaxprec.train.numerics.report import by_measure
from jaxprec.train.numerics.survey import Survey
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.tasks.task import Batch

_EVALUATIONS, _HELD_OUT_BATCHES = 10, 8


class Twins:
    """Making it reads the data, and chooses the length.

    Args:
      policies: Presets' names, or `OWN`. With none, all of them. FP32 is always one.
      steps: Of each run. None chooses.

    Attributes:
      comparison: Of the twins that have finished.
    """

    def __init__(self, recipe: Recipe, policies: Sequence[str], seeds: int, steps: int | None):
        recipe, self._mesh, notes = _on_this_machine(recipe)
        self._precisions = _precisions(recipe.precision, policies)
        runs = len(self._precisions) * seeds
        resolve_data(recipe)
        self._source = tokenizer = None
        if recipe.init_from is not None:
            recipe, self._source = open_checkpoint(recipe)
            tokenizer = self._source.provenance.tokenizer(str(recipe.init_from))
        experiment = Experiment(recipe)
        if has_mock(recipe):
            # Mistakes show before the data is read, which can take hours.
            choose_steps(*experiment.for_tracing(self._mesh), runs, steps)
        self._data = data = experiment.open_data(self._mesh, tokenizer=tokenizer)
        recipe = with_steps(recipe, data, [], 0)
        length = choose_steps(experiment.fitted_to(data), data, runs, steps)
        self._length = length = steps or min(length, recipe.train.steps or length)
        self._recipe = shortened(recipe, length)
        self._held_out = data.eval_batches(recipe.eval.batches or _HELD_OUT_BATCHES)
        if not len(self._held_out):
            later = range(seeds * length, seeds * length + _HELD_OUT_BATCHES)
            self._held_out = [*map(data.train_batch, later)]
            notes.append("The data holds nothing out, so the losses are of later training batches.")
        if recipe.precision.switch and OWN in self._precisions:
            notes.append(f"`{OWN}` has the precision from before precision.switch throughout.")
        marks = sorted({length * n // _EVALUATIONS for n in range(_EVALUATIONS + 1)})
        self._starts: dict[int, Any] = {}
        chosen = [(recipe.seed + n) % 2**31 for n in range(seeds)]
        self.comparison = Comparison(marks, chosen, notes=notes)

    def train(self) -> None:
        """FP32 first. A policy that the model cannot take is a result, and no error."""
        names, seeds = self._precisions, len(self.comparison.seeds)
        say(
            f"training {', '.join(names)} for {self._length} steps, with {seeds} seeds each, on "
            f"{describe_mesh(self._mesh)}"
        )
        for number, (name, precision) in enumerate(names.items(), 1):
            began, title = time.monotonic(), f"{name} ({number} of {len(names)})"
            try:
                twin = self._twin(name, precision, title)
            except JaxprecError as error:
                if name == REFERENCE:
                    raise
                twin = Twin(name, problem=str(error))
            self.comparison.twins.append(twin)
            found = twin.problem or f"loss {np.mean([x[-1] for x in twin.losses]):.4f}"
            say(f"{title}: {found}, after {time.monotonic() - began:.0f} s")

    def _experiment(self, **changes: Any) -> Experiment:
        return Experiment(self._recipe.model_copy(update=changes)).fitted_to(self._data)

    def _twin(self, name: str, precision: PrecisionSection, title: str) -> Twin:
        experiment, twin = self._experiment(precision=precision), Twin(name)
        seeds, marks = self.comparison.seeds, self.comparison.steps
        say(f"{title}: compiling")
        options = {"desc": title, "total": len(seeds) * self._length, "unit": "step"}
        with (
            experiment.kernels(self._mesh.devices.flat[0]),
            progress_bar(**options, leave=False) as bar,
        ):
            compiled = experiment.steps(self._mesh)
            evaluate = Evaluator(compiled, experiment.task, self._held_out)
            for number, seed in enumerate(seeds):
                make = functools.partial(self._start, seed)
                state = compiled.start(Blueprint(experiment.abstract_model, make))
                losses = [evaluate(state)["eval_loss"]]
                for step, batch in enumerate(self._batches(compiled, number), 1):
                    if (number, step) == (0, 1):
                        _check_kernels(compiled, state, batch)
                    state, metrics = compiled.take(state, batch)
                    # Or the host would run ahead, and the bar with it.
                    metrics["loss"].block_until_ready()
                    if (number, step) == (0, 1):
                        bar.reset()  # The time left would be judged by the compiler's.
                    if step in marks:
                        losses.append(evaluate(state)["eval_loss"])
                    bar.update()
                twin.losses.append(losses)
                twin.skipped_steps += state.failed_steps
            if experiment.policy.formats:
                bar.set_description_str(f"{title}: measuring noise")
                twin.noise = _noise(compiled, state, batch, metrics[GRADIENT_SQUARES])
        return twin

    def _batches(self, compiled: Steps, number: int) -> Iterator[Batch]:
        """Each seed has its own, or runs from one checkpoint would have no spread."""
        steps = range(number * self._length, (number + 1) * self._length)
        return (compiled.place(self._data.train_batch(step)) for step in steps)

    def _start(self, seed: int, layout: Layout) -> tuple[Tree, Tree]:
        """The first twin's arrays for that seed, which wait on the host for the others."""
        if seed not in self._starts:
            experiment = self._experiment(precision=self._precisions[REFERENCE], seed=seed)
            if self._source is None:
                arrays = experiment.initialise(layout)
            else:
                arrays = experiment.initialise_from(self._source.read, layout)
            self._starts[seed] = jax.device_get(jax.jit(layout.trim)(arrays))
        shardings = layout.shardings(jax.eval_shape(layout.pad, self._starts[seed]))
        return jax.jit(layout.pad, out_shardings=shardings)(self._starts[seed])


def _on_this_machine(recipe: Recipe) -> tuple[Recipe, Mesh, list[str]]:
    """A mesh and kernels change the losses only by rounding, so a laptop needs neither."""
    if recipe.branch_from is not None or recipe.benchmark:
        key = "benchmark=false" if recipe.benchmark else "branch_from=null"
        raise InputError(
            f"Twins train on real data, from new weights or from init_from's. Add {key}."
        )
    changes: dict[str, Any] = {}
    notes = []
    if jax.default_backend() == "cpu":
        precision = recipe.precision.model_copy(update={"backend": "auto"})
        changes |= {"kernels": KernelsSection(), "precision": precision}
    try:
        mesh = make_mesh(**recipe.mesh.model_dump())
    except InputError:
        mesh = make_mesh(data=1)
        changes |= {"mesh": MeshSection(data=1), "pipeline": PipelineSection()}
        notes.append("The recipe's mesh does not fit this machine, so the twins ran on one device.")
    return recipe.model_copy(update=changes), mesh, notes


def _precisions(own: PrecisionSection, names: Sequence[str]) -> dict[str, PrecisionSection]:
    presets = {name: PrecisionSection(preset=name) for name in (REFERENCE, "bf16", *FORMATS)}
    known = presets | {OWN: own.before_switch()}
    for name in names:
        check_choice("policy", name, known)
    is_preset = any(own.policy() == preset.policy() for preset in presets.values())
    return {
        name: known[name] for name in (REFERENCE, *(names or (presets if is_preset else known)))
    }


def _check_kernels(compiled: Steps, state: TrainState, batch: Batch) -> None:
    """As before any run on a GPU: a wrong kernel must not pass for a format's doing."""
    with checking_gpu_kernels(Harness(compiled.layout.mesh, tuple(compiled.options.items()))):
        compiled.programs(state, batch, general=True)


def _noise(compiled: Steps, state: TrainState, batch: Batch, squares: Any) -> list[Noise]:
    survey = Survey(compiled, 1.0)
    measures = by_measure(survey.read(survey.after(survey.before(state, batch), state), squares))
    decibels: Mapping[str, float] = measures.get("snr_db", {})
    noisiest: dict[str, Noise] = {}
    for key in sorted(decibels, key=lambda key: np.nan_to_num(decibels[key], nan=-math.inf)):
        layer, _, operand = key.rpartition("/")
        known = noisiest.get(layer, Noise(layer, operand, decibels[key], 0))
        noisiest[layer] = known._replace(flushed=max(known.flushed, measures["flushed"][key]))
    return list(noisiest.values())
