"""`jaxprec prepare`."""

import click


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
