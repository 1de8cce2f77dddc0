"""`jaxprec prepare`."""

import click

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
    from loky import cpu_count

    from jaxprec.models import load_tokenizer
    from jaxprec.recipe.build import resolve_data
    from jaxprec.recipe.load import load_recipe

    loaded = load_recipe(recipe, overrides)
    if loaded.benchmark:
        raise InputError(f"{recipe} is a benchmark. There is nothing to prepare: just train.")
    data = resolve_data(loaded)
    tokenizer = None if loaded.init_from is None else load_tokenizer(loaded.init_from)
    click.echo(data.call(data.cls.prepare, tokenizer=tokenizer, workers=workers or cpu_count()))
