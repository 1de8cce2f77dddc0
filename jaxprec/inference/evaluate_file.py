"""A model's loss on a whole file, on a mesh, by the step that scores a run's held-out data."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxprec.checks.before_training import checking_gpu_kernels
from jaxprec.checks.harness import Harness
from jaxprec.data.dataset import Batch
from jaxprec.data.sequences.options import choose_tokenizer
from jaxprec.data.sequences.whole import WholeSequences
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError
from jaxprec.inference.alphabet import Alphabet
from jaxprec.inference.devices import DeviceKeys
from jaxprec.inference.evaluate_labels import evaluate_labels
from jaxprec.inference.export import has_tokenizer_files
from jaxprec.inference.saved import SavedStep, model_name
from jaxprec.inference.sources import is_run, load_language_model, settings_of, tokenizer_of
from jaxprec.models.heads import Labels
from jaxprec.models.hf.training_keys import DNA_LABELS, trained_length
from jaxprec.parallel.mesh import (
    Role,
    describe_mesh,
    has_long_rows,
    make_mesh,
    rows_to_read,
    size_of,
)
from jaxprec.policy import Policy
from jaxprec.recipe.load import apply_override
from jaxprec.recipe.registry import find_class, resolve
from jaxprec.recipe.schema import Component
from jaxprec.recipe.validation import validate
from jaxprec.sharding.trees import split_model
from jaxprec.stderr import say
from jaxprec.train import CausalLM, EnergyAndForces, MaskedLM, Task
from jaxprec.train.evaluation import Evaluator
from jaxprec.train.step import Steps

_LONGEST_DEFAULT_WINDOW, _UNRECORDED_WINDOW = 8192, 2048
_TOKENS_A_DEVICE, _FRAMES_A_DEVICE = 4096, 8
_ROW_UNIT = 64
_OF_THE_FILE = ("energy_key", "forces_key", "energy_unit")


class _Keys(DeviceKeys):
    """The sections of a recipe that an evaluation has."""

    data: Component = Component()


@dataclasses.dataclass(frozen=True)
class _Problem:
    """Attributes:

    byte_lengths: The bytes of text that each token id stands for, if that is known.
    added_bytes: Those of them that the tokenizer put in, such as a space before each document.
    """

    model: Any
    task: Task
    batches: Sequence[Batch]
    byte_lengths: np.ndarray | None = None
    added_bytes: int = 0


def evaluate_file(
    model: str,
    file: str,
    overrides: Sequence[str] = (),
    *,
    step: str | None = None,
    precision: str = "fp32",
    tokenizer: str | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
) -> dict[str, float | None]:
    """`jaxprec eval --help` describes the arguments."""
    values: dict[str, Any] = {"data": {} if max_length is None else {"seq_len": max_length}}
    for override in (f"data.path={file}", *overrides):
        apply_override(values, override)
    keys, policy = validate(_Keys, values), Policy.named(precision)
    data, mesh = keys.data.model_dump(exclude_unset=True), make_mesh(**keys.mesh.model_dump())
    if batch_size is not None:
        _check_batch_size(batch_size, size_of(mesh.shape, Role.ROWS))
    with keys.use_kernels(mesh):
        if is_run(model, step) and model_name(model) == "tpconv":
            problem = _of_atoms(model, step or "last", data, policy, mesh, batch_size)
        else:
            network = load_language_model(model, step, tokenizer, policy, mesh)
            if isinstance(network.config.output_head, Labels):
                return evaluate_labels(network, model, settings_of(model, step), data, mesh)
            problem = _of_sequences(network, model, data, mesh, batch_size)
        say(f"{len(problem.batches):,} batch(es) in {precision} on {describe_mesh(mesh)}")
        return _evaluate(problem, mesh, file)


def _of_atoms(
    run_dir: str, step: str, data: dict[str, Any], policy: Policy, mesh: Mesh, rows: int | None
) -> _Problem:
    _check_batch_size(rows or 0, mesh.size)
    saved = SavedStep(run_dir, step, {"tpconv": find_class("model", "tpconv")})
    model, settings = saved.load(policy), saved.settings
    as_trained = {key: settings[f"data.{key}"] for key in _OF_THE_FILE if f"data.{key}" in settings}
    section = as_trained | data | {"name": "atoms", "cutoff": model.config.cutoff}
    options = resolve("data", Component(**section)).arguments["options"]
    from jaxprec.data.atoms.whole import WholeAtoms  # It needs an extra.

    batches = WholeAtoms(
        options,
        batch_size=rows or _FRAMES_A_DEVICE * mesh.size,
        rows=mesh.size,
        share=rows_to_read(mesh),
        model=dataclasses.asdict(model.config),
    ).eval_batches()
    weights = {key[5:]: x for key, x in settings.items() if key.startswith("task.")}
    is_ours = weights.pop("name", None) == "energy_and_forces"
    task = resolve("task", Component(name="energy_and_forces", **weights if is_ours else {}))
    return _Problem(model, task.build(), batches)


def _of_sequences(
    model: Any, name: str, data: dict[str, Any], mesh: Mesh, rows: int | None
) -> _Problem:
    masked = getattr(model, "is_bidirectional", False)
    task = MaskedLM() if masked else CausalLM()
    is_named = data.get("tokenizer") or data.get("vocab_size")
    is_free = is_named and not has_tokenizer_files(model)
    own = None if is_free else tokenizer_of(model, name, for_text=False)
    if data.get("name") not in (None, "sequences"):
        supplied: dict[str, Any]
        supplied = {"batch_size": rows or mesh.size, "rows": mesh.size, "seed": 0}
        supplied["share"] = rows_to_read(mesh)
        return _Problem(model, task, _batches_of(data, **supplied, tokenizer=own, masked=masked))

    shards = size_of(mesh.shape, Role.SEQUENCE)
    section = _as_trained(model, own, shards) | data | {"name": "sequences"}
    options = resolve("data", Component(**section)).arguments["options"]
    tokenizer = choose_tokenizer(options, own, masked)
    whole = WholeSequences(options, tokenizer, masked=masked, unit=math.lcm(_ROW_UNIT, shards))
    if rows is None:
        unit = size_of(mesh.shape, Role.ROWS)
        most = _TOKENS_A_DEVICE * shards // whole.seq_len
        rows = unit * max(min(most, -(-len(whole) // unit)), 1)
    sizes, added = tokenizer.byte_lengths, 0
    if sizes is not None and not masked:
        added = whole.documents * max(int(sizes[tokenizer.encode("a")].sum()) - 1, 0)
    return _Problem(model, task, whole.batches(rows, rows_to_read(mesh)), sizes, added)


def _as_trained(model: Any, tokenizer: Tokenizer | None, shards: int) -> dict[str, Any]:
    """The keys of the data that the model's config records."""
    options = json.loads(model.provenance.options)
    length = min(trained_length(options) or _UNRECORDED_WINDOW, _LONGEST_DEFAULT_WINDOW)
    keys: dict[str, Any] = {"seq_len": max(length // shards, 1) * shards}
    if tokenizer is not None:
        keys["alphabet"] = Alphabet(tokenizer, options, model.config.vocab_size).name
    if keys.get("alphabet") == "dna":
        labels = options[DNA_LABELS]
        keys["mask_ambiguous"] = bool(labels.get("mask_ambiguous"))
        keys["uppercase_labels"] = bool(labels.get("uppercase"))
    return keys


def _batches_of(section: Mapping[str, Any], **supplied: Any) -> Sequence[Batch]:
    """The held-out batches of a `Dataset`."""
    found = resolve("data", Component(**section))
    if not len(batches := found.build(**supplied).eval_batches()):
        raise InputError(f"{found.cls.__name__} gives no eval_batches, which are what is scored.")
    return batches


def _check_batch_size(rows: int, shards: int) -> None:
    if rows % shards:
        raise InputError(
            f"--batch-size is {rows}, which does not divide among {shards} devices. Make it a "
            f"multiple of {shards}, or leave it out."
        )


def _evaluate(problem: _Problem, mesh: Mesh, file: str) -> dict[str, float | None]:
    task, batches = problem.task, problem.batches
    options: dict[str, Any] = {
        "grad_dtype": jnp.float32,
        "whole_batches": has_long_rows(mesh.shape),
    }
    compiled = Steps(problem.model, task, optax.identity(), mesh, **options)
    is_language = not isinstance(task, EnergyAndForces)
    counts = _count(problem, compiled, file)
    state = jax.block_until_ready(compiled.start(problem.model))
    # The state is a copy, and the devices may not have space for both.
    for array in jax.tree.leaves(split_model(problem.model)):
        if isinstance(array, Array):
            array.delete()
    if mesh.devices.flat[0].platform != "cpu":
        with checking_gpu_kernels(Harness(mesh)):
            first = compiled.place(batches[0])
            jax.eval_shape(lambda: compiled.evaluate(state, first, task.counts(first)))
    scores = Evaluator(compiled, task, batches)(state)
    scores = {name.removeprefix("eval_"): value for name, value in scores.items()}
    if not math.isfinite(loss := scores["loss"]):
        raise InputError(
            f"The loss on {file} is not finite: the model's activations overflow. Use a "
            "checkpoint from before its training diverged."
        )
    if not is_language:
        sizes = {"tokens": counts["tokens"], "frames": counts["frames"]}
        return {**scores, "perplexity": None, **sizes}
    tokens, size = counts["targets"], max(counts.get("bytes", 0) - problem.added_bytes, 0)
    return {
        "loss": loss,
        "perplexity": math.exp(loss) if loss < 700 else None,
        "bits_per_byte": loss * tokens / math.log(2) / size if size else None,
        "tokens": tokens,
        "bytes": size or None,
    }


def _count(problem: _Problem, compiled: Steps, file: str) -> dict[str, int]:
    """The task's counts over all processes, and the bytes of the labels. Refuses unknown ids."""

    @jax.jit
    def count(batch: Batch, sizes: Array | None) -> tuple[dict[str, Array], Array | int]:
        counts = dict(problem.task.counts(batch))
        if "labels" not in batch:
            return counts, -1
        labels = jnp.where(batch["segment_ids"] != 0, batch["labels"], -1)
        if sizes is not None:
            counts["bytes"] = jnp.where(labels >= 0, sizes[jnp.maximum(labels, 0)], 0).sum()
        return counts, jnp.maximum(labels, batch["input_ids"]).max()

    totals: dict[str, int] = {}
    sizes = None if problem.byte_lengths is None else problem.byte_lengths.astype(np.int32)
    for number in range(len(problem.batches)):
        counts, largest = jax.device_get(count(compiled.place(problem.batches[number]), sizes))
        if largest >= (known := getattr(problem.model.config, "vocab_size", 0)):
            raise InputError(
                f"{file} has the token id {largest}, but the model has only {known} embeddings. "
                "Use the tokenizer that it was trained with."
            )
        totals = {name: totals.get(name, 0) + int(x) for name, x in counts.items()}
    if totals.get("targets") == 0:
        raise InputError(
            f"{file} has no token to score. Give more data or, for a masked model, a larger "
            "data.mask_fraction."
        )
    return totals
