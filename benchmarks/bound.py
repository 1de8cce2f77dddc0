"""A real step's time beside the bound that `jaxprec plan` gives for the same compiled program.

It needs a GPU that `plan` knows. On any other machine `--rehearse` runs a small recipe, and takes
the CPU's program for an H100's, which tells nothing but that the script works.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Sequence

import jax
from timing import describe_machine

from jaxprec.parallel.mesh import make_mesh
from jaxprec.plan.bound import bound_of
from jaxprec.plan.links import Fabric
from jaxprec.plan.pipeline import Schedule
from jaxprec.plan.report import describe_bound
from jaxprec.plan.targets import TARGETS, Target
from jaxprec.programs.hlo import Program
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from jaxprec.sharding.layout import Blueprint

_ONE_GPU = "mesh={data: 1}", "benchmark=true", "train.microbatches=2", "train.batch_size=2"
_LLAMA = "llama3-8b-h100", *_ONE_GPU, "model.num_layers=4"
_FEW_LAYERS = "model.mtp_depth=0", "model.num_experts=32", "model.remat=keep_matmuls"
CASES = [
    (*_LLAMA, "precision.preset=bf16"),
    (*_LLAMA, "precision.preset=fp8"),
    (*_LLAMA, "precision.preset=fp8-block"),
    ("nemotron-3-ultra", *_ONE_GPU, *_FEW_LAYERS, "model.pattern=M*E", "precision.preset=bf16"),
]


def this_gpu() -> Target:
    kind = jax.devices()[0].device_kind
    if "H200" in kind:
        return dataclasses.replace(TARGETS["h100"], name="H200", bandwidth=4.8e12)
    for target in TARGETS.values():
        if target.name in kind:
            return target
    raise SystemExit(f"`plan` has no rates for {kind}. Pass --rehearse to try the script.")


def measure(name: str, overrides: Sequence[str], target: Target, rounds: int) -> None:
    recipe = load_recipe(name, overrides)
    mesh = make_mesh(**recipe.mesh.model_dump())
    experiment, data = Experiment(recipe).for_tracing(mesh)
    steps, seconds = experiment.steps(mesh), []
    with experiment.kernels(mesh.devices.flat[0]):
        state = steps.start(Blueprint(experiment.abstract_model, experiment.initialise))
        batch = steps.place(data.train_batch(0))
        step = steps.trace(state, batch).lower().compile()
        for _ in range(2 + rounds):
            start = time.perf_counter()
            state, metrics = jax.block_until_ready(step(state, batch))
            seconds.append(time.perf_counter() - start)
    schedule = steps.stages and Schedule(steps.stages, steps.microbatches)
    bound = bound_of(Program(step), target, Fabric.of(mesh, steps.layout.expert_axes), schedule)
    taken = statistics.median(seconds[2:])
    print(name, *overrides)
    print(*describe_bound(bound), sep="\n")
    print(
        f"Measured {taken * 1e3:.1f} ms, at a loss of {metrics['loss']:.2f}. The bound is "
        f"{bound.seconds * 1e3:.1f} ms, {bound.seconds / taken:.0%} of that\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="*", help="a recipe and its overrides, in place of ours")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    print(describe_machine())
    cases = [("quickstart", *_ONE_GPU)] if arguments.rehearse else CASES
    for name, *overrides in [arguments.recipe] if arguments.recipe else cases:
        gpu = TARGETS["h100"] if arguments.rehearse else this_gpu()
        measure(name, overrides, gpu, arguments.rounds)
