"""Auditing a recipe's whole training step, from shapes alone."""

import dataclasses
from collections.abc import Mapping

import jax

from jaxprec.audit.checker import check
from jaxprec.audit.report import Report
from jaxprec.parallel.mesh import make_mesh
from jaxprec.recipe.build import Experiment, abstract_batch
from jaxprec.recipe.devices import use_cpu_devices
from jaxprec.recipe.launch import open_checkpoint
from jaxprec.recipe.schema import KernelsSection, Recipe, RuntimeSection


def check_recipe(recipe: Recipe, waive: Mapping[str, str] | None = None) -> Report:
    """On CPU devices, with plain JAX in place of each GPU kernel, which nothing can see into."""
    # With no `mesh.data`, two replicas, so that the sums between them are there to be seen.
    count = (recipe.mesh.data or 2) * recipe.mesh.devices_per_replica
    use_cpu_devices(count)
    if recipe.init_from is not None:
        recipe, _ = open_checkpoint(recipe)
    devices = jax.devices("cpu")[:count]
    mesh = make_mesh(**recipe.mesh.model_dump(), devices=devices)
    rows = mesh.size * recipe.train.microbatches
    batch_size = -(-recipe.train.batch_size // rows) * rows
    on_cpu = {
        "train": recipe.train.model_copy(update={"batch_size": batch_size}),
        "precision": recipe.precision.model_copy(update={"backend": "portable"}),
        "kernels": KernelsSection(),
        "runtime": RuntimeSection(),
    }
    experiment, data = Experiment(recipe.model_copy(update=on_cpu)).for_tracing(mesh)
    steps = experiment.steps(mesh)
    with experiment.kernels(devices[0]):
        report = check(steps.train, steps.abstract_state, abstract_batch(data), waive=waive)
    unseen = "the GPU's own kernels, for which their plain JAX twins stood in"
    return dataclasses.replace(report, not_checked=(*report.not_checked, unseen))
