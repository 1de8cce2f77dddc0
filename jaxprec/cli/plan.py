"""`jaxprec plan`."""

import dataclasses
import json
import os

import click


@click.command()
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--quick", is_flag=True, help="Compile only the usual step, in half the time.")
def plan(recipe: str, overrides: tuple[str, ...], as_json: bool, quick: bool) -> None:
    """Compile RECIPE's step for its `hardware`, with no GPU, and report what it needs."""
    # The GPU compiler would print a warning for each kernel. Importing JAX sets a default too.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from jaxprec.hardware.startup import has_cuda_plugin
    from jaxprec.plan.estimate import count_devices_for, make_plan
    from jaxprec.plan.report import describe
    from jaxprec.plan.targets import TARGETS
    from jaxprec.recipe.devices import use_cpu_devices
    from jaxprec.recipe.load import load_recipe

    loaded = load_recipe(recipe, overrides)
    target, for_gpu = TARGETS[loaded.hardware], has_cuda_plugin()
    use_cpu_devices(None if for_gpu else count_devices_for(loaded, target))
    result = make_plan(loaded, target, for_gpu=for_gpu, quick=quick)
    click.echo(json.dumps(dataclasses.asdict(result), indent=2) if as_json else describe(result))
