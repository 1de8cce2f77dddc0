"""`jaxprec plan`."""

import dataclasses
import json
import os
import time
from typing import Any

import click

_MINUTES = 20
_SECONDS_TO_END = 10
"""To end a compiler that holds many gigabytes, print and exit."""


@click.command()
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--quick", is_flag=True, help="Compile only the usual step, in half the time.")
@click.option(
    "--search",
    "searches",
    is_flag=True,
    help="Print the best layouts that fit, as overrides. Keys that you give are not varied.",
)
@click.option(
    "--devices",
    type=click.IntRange(min=1),
    help="The GPUs that a search must use.  [default: the recipe's]",
)
@click.option(
    "--minutes",
    type=click.IntRange(0, 24 * 60),
    help=f"The most that a search may take. With 0 it compiles nothing.  [default: {_MINUTES}]",
)
def plan(
    recipe: str,
    overrides: tuple[str, ...],
    as_json: bool,
    quick: bool,
    searches: bool,
    devices: int | None,
    minutes: int | None,
) -> None:
    """Compile RECIPE's step for its `hardware`, with no GPU, and report what it needs."""
    started = time.monotonic()
    if not searches and (devices, minutes) != (None, None):
        raise click.UsageError("--devices and --minutes go with --search. A plan has its mesh's.")
    if searches and quick:
        raise click.UsageError("A search must know that a layout fits, so it cannot be --quick.")
    # The GPU compiler would print a warning for each kernel. Importing JAX sets a default too.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from jaxprec.hardware.startup import has_cuda_plugin
    from jaxprec.plan.estimate import count_devices_for, make_plan
    from jaxprec.plan.report import describe, describe_search
    from jaxprec.plan.search import plan_in_a_process, search
    from jaxprec.plan.targets import TARGETS
    from jaxprec.recipe.devices import use_cpu_devices
    from jaxprec.recipe.load import load_recipe

    for_gpu = has_cuda_plugin()
    if searches:
        use_cpu_devices(None)
        allowed = 60 * (_MINUTES if minutes is None else minutes) - _SECONDS_TO_END
        left = started + allowed - time.monotonic()
        # The CPU compiler cannot tell what fits on a GPU.
        planner = plan_in_a_process if for_gpu else None
        found = search(
            recipe, overrides, devices=devices, seconds=left, for_gpu=for_gpu, planner=planner
        )
        click.echo(_json(found) if as_json else describe_search(found))
        if not (found.best or found.not_compiled):
            raise SystemExit(1)
        return
    loaded = load_recipe(recipe, overrides)
    target = TARGETS[loaded.hardware]
    use_cpu_devices(None if for_gpu else count_devices_for(loaded, target))
    result = make_plan(loaded, target, for_gpu=for_gpu, quick=quick)
    click.echo(_json(result) if as_json else describe(result))


def _json(result: Any) -> str:
    return json.dumps(dataclasses.asdict(result), indent=2)
