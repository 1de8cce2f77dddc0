"""`jaxprec export`."""

import click


@click.command()
@click.argument("run_dir")
@click.argument("folder")
@click.option(
    "--step",
    default="last",
    show_default=True,
    help="A saved step's number, `last`, or `best` by held-out loss.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    show_default=True,
    help="Routers and Mamba's decay stay in float32.",
)
def export(run_dir: str, folder: str, step: str, dtype: str) -> None:
    """Write a step of RUN_DIR to the new FOLDER, as a Hugging Face model with its tokenizer."""
    from jaxprec.inference.export import SavedLanguageModel
    from jaxprec.stderr import say

    saved = SavedLanguageModel(run_dir, step)
    saved.export(folder, dtype)
    say(f"wrote step {saved.step} of {run_dir} to {folder} in {dtype}")
