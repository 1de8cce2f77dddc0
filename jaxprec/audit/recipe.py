"""Auditing a recipe's whole training step, from shapes alone."""

import dataclasses
from collections.abc import Callable, Mapping

import jax

from jaxprec.audit.checker import check
from jaxprec.audit.report import Report
from jaxprec.models.hf.provenance import Pretrained
from jaxprec.parallel.mesh import make_mesh
from jaxprec.recipe.build import Parts
from jaxprec.recipe.launch import with_model
from jaxprec.recipe.registry import Classes
from jaxprec.recipe.schema import AtomsRecipe, KernelsSection, Recipe, RuntimeSection
from jaxprec.train.step import Steps
from jaxprec.train.tasks.language import abstract_batch


def count_devices_for(recipe: Recipe) -> int:
    """With no `mesh.data`, two replicas, so that the sums between them are there to be seen."""
    return (recipe.mesh.data or 2) * recipe.mesh.fsdp * recipe.mesh.expert * recipe.mesh.tensor


def check_recipe(
    recipe: Recipe,
    models: Classes,
    open_checkpoint: Callable[[str], Pretrained],
    waive: Mapping[str, str] | None = None,
) -> Report:
    """On CPU devices, with plain JAX in place of each GPU kernel, which nothing can see into."""
    if recipe.init_from is not None:
        recipe = with_model(recipe, open_checkpoint(recipe.init_from).architecture_for(recipe))
    stand_ins = {
        "precision": recipe.precision.model_copy(update={"backend": "portable"}),
        "kernels": KernelsSection(),
        "runtime": RuntimeSection(),
    }
    recipe = recipe.model_copy(update=stand_ins)
    devices = jax.devices("cpu")[: count_devices_for(recipe)]
    mesh = make_mesh(**recipe.mesh.model_dump(), devices=devices)
    rows = mesh.size * recipe.train.microbatches
    size = -(-recipe.train.batch_size // rows) * rows
    if isinstance(recipe, AtomsRecipe):
        from jaxprec.data.atoms.dataset import AtomsData

        data = AtomsData(recipe.data, batch_size=size, rows=rows, seed=recipe.seed)
        parts, batch = Parts(recipe, models, data.model_options), data.train_batch(0)
    else:
        parts, batch = Parts(recipe, models), abstract_batch((size, recipe.data.seq_len))
    options = {"grad_dtype": parts.policy.grad_dtype, **parts.step_options}
    steps = Steps(parts.abstract_model, parts.task, parts.optimizer, mesh, **options)
    with parts.kernels(devices[0]):
        report = check(steps.train, steps.abstract_state, batch, waive=waive)
    unseen = "the GPU's own kernels, for which their plain JAX twins stood in"
    return dataclasses.replace(report, not_checked=(*report.not_checked, unseen))
