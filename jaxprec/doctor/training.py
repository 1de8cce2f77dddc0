"""The checks of `jaxprec doctor --full` that train: the steps of each model, and checkpoints."""

import contextlib
import functools
import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprec.checks.compare import normal
from jaxprec.checks.harness import QUICK_MATMULS
from jaxprec.checks.outcome import Check, Failed, Skipped
from jaxprec.errors import MissingExtra
from jaxprec.formats import FORMATS, use_backends
from jaxprec.hardware.host import memory_bytes
from jaxprec.matmul.format import TWIN
from jaxprec.ops.kernels import use_kernels
from jaxprec.parallel.mesh import describe_mesh, make_mesh
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.launch import run_recipe
from jaxprec.recipe.load import load_recipe
from jaxprec.recipe.schema import Recipe
from jaxprec.runs.checkpoints import Checkpoints
from jaxprec.runs.run_folder import CHECKPOINTS
from jaxprec.sharding.layout import Blueprint

_STEPS, _LENGTH = 8, 64
# Scales differ between meshes, and a router's near-tie can fall either way.
_LOSS_TOLERANCE = 0.03
_QUICK_ON_CPU = {"xla_backend_optimization_level": 0}


def models(devices: int) -> dict[str, tuple[str, list[str]]]:
    """Each model's recipe, with the fewest layers that have every kind, and a mesh of its own."""
    pair, experts = math.gcd(devices, 2), math.gcd(devices, 8)
    moe = ["model.expert_capacity=1.25", "model.mtp_depth=0"]
    return {
        "llama": ("text-tiny", ["model.num_layers=2", f"mesh.fsdp={devices}"]),
        "esm2": ("esm2-tiny", ["model.num_layers=1", f"mesh.tensor={pair}"]),
        "nemotron_h": (
            "nemotron-h-tiny",
            [*moe, "model.pattern=M*E", f"mesh.expert={pair}", f"mesh.fsdp={devices // pair}"],
        ),
        "deepseek_v3": (
            "deepseek-v3-tiny",
            [*moe, "model.num_layers=1", "model.dense_layers=0", f"mesh.expert={experts}"],
        ),
        "tpconv": (
            "tpconv-tiny",
            ["model.channels=[8,4]", "model.num_layers=1", "precision.preset=bf16"],
        ),
    }


def training_checks(scratch: Path) -> Iterator[Check]:
    native = [name for name, format in FORMATS.items() if format.is_native(jax.devices()[0])]
    # A step takes long to compile, so each model takes one of the formats.
    formats = itertools.cycle(native or FORMATS)
    for name, (recipe, overrides) in models(jax.device_count()).items():
        yield Check(
            f"model/{name}", functools.partial(train_model, recipe, overrides, next(formats))
        )
    yield Check("checkpoint/resume", functools.partial(_resume, scratch / "resume"))
    yield Check("checkpoint/in-batches", functools.partial(_save_in_batches, scratch / "batches"))


def _load(name: str, overrides: Sequence[str]) -> Recipe:
    rows = f"train.batch_size={4 * jax.device_count()}"
    return load_recipe(name, [rows, "optimizer.warmup_steps=0", *overrides])


def train_model(name: str, overrides: Sequence[str], preset: str) -> str:
    """Steps on one batch must lower its loss. One device must agree with several on the last."""
    recipe = _load(name, [f"precision.preset={preset}", *overrides])
    mesh, of_tokens = make_mesh(**recipe.mesh.model_dump()), recipe.tokens_per_step is not None
    try:
        experiment, data = Experiment(recipe).for_tracing(mesh)
    except MissingExtra as error:
        raise Skipped(str(error)) from None
    batch = _tokens(recipe) if of_tokens else data.train_batch(0)
    with experiment.kernels(mesh.devices.flat[0]):
        model = experiment.abstract_model
        quick = QUICK_MATMULS if jax.default_backend() == "gpu" else _QUICK_ON_CPU
        steps = experiment.steps(mesh, xla_options=quick)
        start = _randomised(model) if of_tokens else Blueprint(model, experiment.initialise)
        state, placed = steps.start(start), steps.place(batch)
        step, losses = steps.trace(state, placed, general=True).lower().compile(), []
        for _ in range(_STEPS):
            before = jax.tree.map(np.array, (state.params, state.variables))
            state, metrics = step(state, placed)
            losses.append(float(metrics["loss"]))
    story = (
        f"in {recipe.precision.preset} on {describe_mesh(mesh)}, {_STEPS} steps took the loss from "
        f"{losses[0]:.3f} to {losses[-1]:.3f}"
    )
    if skipped := int(metrics["skipped_steps"]):
        raise Failed(f"{story}, and {skipped} had a loss or a gradient that was not finite")
    if not losses[-1] < 0.95 * losses[0]:
        raise Failed(f"{story}, on one batch, which should lower it more")
    if not of_tokens or mesh.size == 1:
        return story
    plain = _plain_loss(experiment, steps.layout.trim(before[0]), before[1], batch)
    story += f"; plain kernels on one device give {plain:.3f}"
    if not abs(losses[-1] - plain) <= _LOSS_TOLERANCE * max(plain, 1):
        raise Failed(story)
    return story


def _randomised(abstract: nnx.Module) -> nnx.Module:
    """From NumPy. A model's own initialisers take half as long to compile as its step."""
    model, rng = nnx.clone(abstract), np.random.default_rng(0)
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable):
            mean = str(path[-1]).endswith("scale")
            variable.set_value(rng.normal(mean, 0.1, variable.shape).astype(variable.dtype))
    return model


def _tokens(recipe: Recipe) -> dict[str, np.ndarray]:
    """Two documents and padding in each row. A label follows from its token, to be soon learnt."""
    rng, rows, index = np.random.default_rng(0), recipe.train.batch_size, np.arange(_LENGTH)[None]
    ids = rng.integers(4, 24, (rows, _LENGTH), np.int32)
    segments = (1 + (index >= rng.integers(8, 40, (rows, 1)))) * (index < _LENGTH - 5)
    return {"input_ids": ids, "segment_ids": segments.astype(np.int32), "labels": 27 - ids}


def _plain_loss(experiment: Experiment, params: Any, variables: Any, batch: Any) -> float:
    @jax.jit
    def loss(params: Any, variables: Any, batch: Any) -> jax.Array:
        nnx.update(model := nnx.clone(experiment.abstract_model), params, variables)
        return experiment.task.loss(model, batch, experiment.task.counts(batch))[0]

    plain = use_kernels(attention="tiled", scan="xla", experts="loop")
    with use_backends(TWIN, jax.devices()[0], needed=FORMATS), plain:
        return float(loss(params, variables, batch))


def _resume(folder: Path) -> str:
    """As `jaxprec train` goes, from a file of data to the plot."""
    folder.mkdir()
    bases = np.random.default_rng(0).choice(list("ACGT"), (20, 400 * jax.device_count()))
    (fasta := folder / "random.fa").write_text("".join(f">a\n{''.join(x)}\n" for x in bases))
    overrides = [f"run_dir={folder / 'run'}", f"data.path={fasta}", f"data.cache_dir={folder}"]
    overrides += ["precision.preset=bf16", "model.num_layers=1", f"mesh.fsdp={jax.device_count()}"]
    overrides += ["train.steps=4", "checkpoint.every=2", "log.every=1", "eval.batches=1"]
    recipe = _load("quickstart", overrides)
    whole = [record["loss"] for record in run_recipe(recipe)]
    shutil.rmtree(folder / "run" / CHECKPOINTS / "4")
    resumed = [record["loss"] for record in run_recipe(recipe)]
    # A GPU's scatters add in no fixed order.
    if len(resumed) != 2 or not np.allclose(resumed, whole[2:], rtol=1e-3):
        raise Failed(f"resumed from step 2, a run's losses were {resumed}, not {whole[2:]}")
    return "a run resumed from step 2, and gave the same losses again"


def _save_in_batches(folder: Path) -> str:
    """As a state goes that is too large to copy to the host at once."""
    folder.mkdir()
    mesh = make_mesh(fsdp=jax.device_count())
    arrays = {f"w{n}": normal(n, 64 * mesh.size, 1024, dtype=np.float32) for n in range(8)}
    state = jax.device_put(arrays, NamedSharding(mesh, P("fsdp")))
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        checkpoints.begin()
        checkpoints.prepare(state, offloaded=memory_bytes())
        checkpoints.save(1, state)
        checkpoints.wait()
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        _, restored = checkpoints.restore(state)
    if not (restored and all(np.array_equal(restored[k], x) for k, x in arrays.items())):
        raise Failed("the arrays that were restored are not those that were saved")
    return f"{len(arrays)} arrays went through pinned memory one at a time, and came back equal"
