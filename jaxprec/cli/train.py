"""`jaxprec train`."""

import click
import jax

from jaxprec.configs import find_recipe, recipe_names


@click.command(epilog=f"Built-in recipes: {', '.join(recipe_names())}.")
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--cpu-devices",
    type=click.IntRange(min=1),
    metavar="N",
    help="Run on N simulated CPU devices, to try a mesh.",
)
def train(recipe: str, overrides: tuple[str, ...], cpu_devices: int | None) -> None:
    """Train from RECIPE, a built-in name or a YAML file. The same command again resumes."""
    if cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    # Imported here so that --help does not wait for orbax and grain.
    from jaxprec.models import _BUILT_IN
    from jaxprec.models.hf.load import Checkpoint
    from jaxprec.train.recipe import load_recipe
    from jaxprec.train.run import run_recipe

    built_in = {name: find_recipe(name) for name in recipe_names()}
    run_recipe(load_recipe(find_recipe(recipe), overrides, built_in), _BUILT_IN, Checkpoint)
