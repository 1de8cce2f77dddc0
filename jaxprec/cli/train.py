"""`jaxprec train`, and `jaxprec prepare`, which does its work on the data ahead of it."""

import signal
import sys
from typing import Any

import click

from jaxprec.configs import recipe_names
from jaxprec.errors import InputError


@click.command(epilog=f"Built-in recipes: {', '.join(recipe_names())}.")
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--cpu-devices",
    type=click.IntRange(min=1),
    metavar="N",
    help="Run on N simulated CPU devices, to try a mesh.",
)
@click.option("--coordinator", metavar="HOST:PORT", help="Of process 0, in a job of several.")
@click.option("--processes", type=click.IntRange(min=1), help="How many the job has.")
@click.option("--process-id", type=int, help="This one's, from 0.")
@click.option(
    "--local-device", type=int, multiple=True, help="A GPU of this host to use.  [default: all]"
)
def train(
    recipe: str,
    overrides: tuple[str, ...],
    cpu_devices: int | None,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    local_device: tuple[int, ...],
) -> None:
    """Train from RECIPE, a built-in name or a YAML file. The same command again resumes."""
    # Imported here so that --help does not wait for them.
    from jaxprec.recipe.allocator import keep_freed_memory

    keep_freed_memory()
    import jax

    if cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    from jaxprec.hardware.environment import set_environment
    from jaxprec.parallel.hosts import join_job
    from jaxprec.recipe.compilation_cache import use_compilation_cache
    from jaxprec.recipe.launch import run_recipe
    from jaxprec.recipe.load import load_recipe

    loaded = load_recipe(recipe, overrides)
    set_environment(loaded.runtime.environment)
    if coordinator is not None and processes is not None and process_id is not None:
        join_job(coordinator, processes, process_id, list(local_device) or None)
    elif (coordinator, processes, process_id, local_device) != (None, None, None, ()):
        raise InputError(
            "A job of several processes needs --coordinator, --processes and --process-id."
        )
    else:
        # Only here: a process that finds a program does not join the others in compiling it.
        use_compilation_cache(loaded.run_dir)
    sys.unraisablehook = _unless_a_write_has_failed
    try:
        run_recipe(loaded)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


@click.command()
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--workers", type=click.IntRange(min=1), help="Processes to use.  [default: one for each core]"
)
def prepare(recipe: str, overrides: tuple[str, ...], workers: int | None) -> None:
    """Build RECIPE's token cache ahead of a run. The same command again resumes.

    It also chooses the held-out data, and finds what the rest shares with it.

    Give it the keys that `train` will get. data.cache_dir=FOLDER chooses where the cache goes.
    """
    from jaxprec.recipe.launch import prepare_data
    from jaxprec.recipe.load import load_recipe

    click.echo(prepare_data(load_recipe(recipe, overrides), workers))


def _unless_a_write_has_failed(unraisable: Any) -> None:
    """TensorStore's other writes then each report, at length, that orbax has stopped listening."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
