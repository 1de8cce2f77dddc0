"""Training from a recipe: build its parts, record it, and hand over to the loop."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util
from jax.sharding import Mesh

from jaxprec import __version__
from jaxprec.data import SequenceData
from jaxprec.data.sequences.synthetic import RandomTokens
from jaxprec.data.tokenizer import Tokenizer
from jaxprec.errors import InputError
from jaxprec.models.hf.provenance import Pretrained, Provenance
from jaxprec.optim.adam import refuse_narrow
from jaxprec.parallel.hosts import failing_together, require_agreement
from jaxprec.parallel.mesh import check_batch_size, describe_mesh, make_mesh
from jaxprec.parallel.watchdog import ending_together
from jaxprec.recipe.build import Parts
from jaxprec.recipe.devices import check_devices
from jaxprec.recipe.record import FREE_MODEL_OPTIONS, RecipeRecord
from jaxprec.recipe.registry import Classes
from jaxprec.recipe.schema import AtomsRecipe, Component, Recipe
from jaxprec.runs import run_folder
from jaxprec.runs.checkpoints import usable_checkpoints, where_it_resumes
from jaxprec.runs.history import Phase, phase_of, read_history
from jaxprec.runs.run_record import cannot_resume, facts_to_agree_on
from jaxprec.sharding.layout import Blueprint, Layout
from jaxprec.sharding.trees import split_model
from jaxprec.stderr import say
from jaxprec.train.loop import fit
from jaxprec.train.tasks.language import CausalLM, MaskedLM


def run_recipe(
    recipe: Recipe, models: Classes, open_checkpoint: Callable[[str], Pretrained]
) -> list[dict[str, float]]:
    """Train, or resume. `models` are the classes that `model.name` can name without a path."""
    with ending_together(functools.partial(where_it_resumes, recipe.run_dir)):
        check_devices(recipe)
        settings = traverse_util.flatten_dict(recipe.model_dump(mode="json"), sep=".")
        # Hosts may keep the data in different places. Its contents are compared once it is read.
        local = ("data.path", "data.eval_path", "data.cache_dir", "runtime.environment")
        require_agreement(
            {key: value for key, value in settings.items() if not key.startswith(local)}
            | {"jaxprec": __version__, "jax": jax.__version__}
            | {"the number of local devices": jax.local_device_count()}
        )
        return _run(recipe, models, open_checkpoint)


def _run(
    recipe: Recipe, models: Classes, open_checkpoint: Callable[[str], Pretrained]
) -> list[dict[str, float]]:
    mesh = make_mesh(**recipe.mesh.model_dump())
    # Before the data is read, which can take hours.
    run_folder.check_available(recipe.run_dir)
    resumed = _resumed_phase(Path(recipe.run_dir).expanduser())
    source = tokenizer = None
    if recipe.init_from is not None:
        source, section, provenance = _origin(recipe, resumed, open_checkpoint)
        recipe, tokenizer = with_model(recipe, section), provenance.tokenizer(recipe.init_from)
        if str(section.get("name")) not in models:
            raise InputError(f"{recipe.run_dir} records an unknown model, {section.get('name')!r}.")
    parts, batch_size = Parts(recipe, models), recipe.train.batch_size
    with parts.kernels(mesh.devices.flat[0]):
        if isinstance(recipe, AtomsRecipe):
            check_batch_size(batch_size, mesh.size, recipe.train.microbatches)
        else:
            layout = Layout(parts.abstract_model, mesh, parts.task)
            layout.check_batch(batch_size, recipe.data.seq_len, recipe.train.microbatches)
        with failing_together():
            data = _open_data(recipe, parts, mesh, tokenizer)
        require_agreement(facts_to_agree_on(data) | {"model": parts.resolved["model"]})
        if isinstance(recipe, AtomsRecipe):
            if resumed and resumed.data == data.fingerprint:
                data.keep_model_options(resumed.section("model"))
            parts = Parts(recipe, models, data.model_options)
        elif not recipe.benchmark:
            _check_vocabulary(parts.resolved["model"], data)
            tokenizer = data.tokenizer
        model = parts.abstract_model
        make = parts.initialise if source is None else functools.partial(source.read, model)
        refuse_narrow(split_model(model)[0])
        record = RecipeRecord(
            parts.resolved,
            data,
            tokenizer=None if tokenizer is None else tokenizer.name,
            own_model=parts.resolved["model"]["name"] not in models,
            origin=None if source is None else source.provenance,
        )
        size = sum(x.size for x in jax.tree.leaves(split_model(model)[0]))
        say(f"{size:,} parameters in {recipe.precision.preset} on {describe_mesh(mesh)}")
        say(data.describe())
        of_tokens = isinstance(parts.task, CausalLM | MaskedLM)
        return fit(
            Blueprint(model, make),
            parts.task,
            parts.optimizer,
            data.train_batch,
            steps=recipe.train.steps,
            run_dir=recipe.run_dir,
            policy=parts.policy,
            mesh=mesh,
            eval_batches=data.eval_batches(recipe.eval.batches),
            eval_every=recipe.eval.every,
            log_every=recipe.log.every,
            checkpoint_every=recipe.checkpoint.every,
            checkpoint_keep=recipe.checkpoint.keep,
            max_skipped_steps=recipe.train.max_skipped_steps,
            schedule=parts.schedule,
            flops_per_step=sum(parts.flops_per_step().values()) if of_tokens else None,
            profile_steps=recipe.log.profile_steps,
            save=not recipe.benchmark,
            record=record,
            **parts.step_options,
        )


def _open_data(recipe: Recipe, parts: Parts, mesh: Mesh, tokenizer: Tokenizer | None) -> Any:
    options: Any = recipe.data
    batch_size, share = recipe.train.batch_size, (jax.process_index(), jax.process_count())
    if isinstance(recipe, AtomsRecipe):
        from jaxprec.data.atoms.dataset import AtomsData

        rows = mesh.size * recipe.train.microbatches
        return AtomsData(options, batch_size=batch_size, rows=rows, seed=recipe.seed, share=share)
    if recipe.benchmark:
        vocabulary = parts.resolved["model"].get("vocab_size", 256)
        return RandomTokens(batch_size // share[1], options.seq_len, vocabulary, share[0])
    masked = isinstance(parts.task, MaskedLM)
    return SequenceData(
        options,
        batch_size=batch_size,
        seed=recipe.seed,
        share=share,
        tokenizer=tokenizer,
        masked=masked,
    )


def _resumed_phase(folder: Path) -> Phase | None:
    """That of the newest checkpoint, if there is one."""
    saved = usable_checkpoints(folder) if (history := read_history(folder)) else {}
    return phase_of(history, max(saved)) if saved else None


def _origin(
    recipe: Recipe, resumed: Phase | None, open_checkpoint: Callable[[str], Pretrained]
) -> tuple[Pretrained | None, dict[str, Any], Provenance]:
    """The weights to start from, and their architecture. A run that resumes has its own of both."""
    if resumed is None:
        source = open_checkpoint(str(recipe.init_from))
        return source, source.architecture_for(recipe), source.provenance
    folder = Path(recipe.run_dir).expanduser()
    if (before := resumed.settings.get("init_from")) != recipe.init_from:
        raise cannot_resume(folder, [f"init_from was {before} and is now {recipe.init_from}"])
    return None, resumed.section("model"), Provenance.read(folder / run_folder.ORIGIN)


def with_model(recipe: Recipe, section: dict[str, Any]) -> Recipe:
    own = recipe.model.model_dump(exclude_unset=True) if recipe.model else {}
    section = section | {key: own[key] for key in FREE_MODEL_OPTIONS if key in own}
    if unused := [key for key, value in own.items() if section.get(key) != value]:
        say(f"init_from sets the architecture, in place of the recipe's model.{', '.join(unused)}")
    return recipe.model_copy(update={"model": Component(**section)})


def _check_vocabulary(model_options: Mapping[str, Any], data: SequenceData) -> None:
    if model_options.get("mask_token_id", mask_id := data.tokenizer.mask_id) != mask_id:
        raise InputError(
            f"model.mask_token_id is {model_options['mask_token_id']}, but the tokenizer's is "
            f"{mask_id}. Make them agree."
        )
    if (size := model_options.get("vocab_size", data.vocab_size)) < data.vocab_size:
        raise InputError(
            f"model.vocab_size is {size}, but the tokenizer has {data.vocab_size} ids. "
            f"Set it to {data.vocab_size} or more."
        )
