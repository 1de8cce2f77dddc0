"""`jaxprec prepare`."""

import os

import click

from jaxprec.configs import built_in_recipes, find_recipe
from jaxprec.errors import InputError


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
    from jaxprec.data import SequenceOptions
    from jaxprec.data.sequences.dataset import default_tokenizer
    from jaxprec.data.sequences.prepared import Prepared
    from jaxprec.models import load_tokenizer
    from jaxprec.recipe.load import load_recipe

    loaded = load_recipe(find_recipe(recipe), overrides, built_in_recipes())
    if loaded.benchmark or not isinstance(loaded.data, SequenceOptions):
        reads = "random tokens" if loaded.benchmark else "structures, which have no token cache"
        raise InputError(f"{recipe} trains on {reads}. There is nothing to prepare: just train.")
    if loaded.init_from is None:
        tokenizer = default_tokenizer(loaded.data.alphabet)
    else:
        tokenizer = load_tokenizer(loaded.init_from)
    # Masked training packs its rows in another way. Which it is can depend on a checkpoint or on
    # a user's class, and the second packing costs little.
    for masked in [False] if tokenizer.mask_id is None else [False, True]:
        prepared = Prepared(loaded.data, tokenizer, masked=masked, workers=workers or _cores())
    click.echo(f"{prepared.describe()}\nthe cache is {prepared.corpus.folder}")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
