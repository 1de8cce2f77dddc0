"""`jaxprec export` and `jaxprec score`."""

from typing import Any

import click

from jaxprec.stderr import say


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

    saved = SavedLanguageModel(run_dir, step)
    saved.export(folder, dtype)
    say(f"wrote step {saved.step} of {run_dir} to {folder} in {dtype}")


@click.command()
@click.argument("model")
@click.argument("fasta")
@click.option("-o", "--output", metavar="FILE", help="A new .tsv or .csv file.  [default: stdout]")
@click.option("--embeddings", metavar="FILE", help="A new .npy file, with a row for each record.")
@click.option("--step", help="For a run folder: a number, `last` or `best`.  [default: last]")
@click.option(
    "--precision",
    metavar="PRESET",
    default="fp32",
    show_default=True,
    help="As in training. In fp8, all of a window's tokens affect each other's rounding.",
)
@click.option(
    "--max-length",
    type=click.IntRange(min=3),
    help="Tokens in a window, BOS and EOS included.  [default: the model's, up to 8192]",
)
@click.option(
    "--batch-tokens",
    type=click.IntRange(min=1),
    default=2048,
    show_default=True,
    help="Tokens to run at once.",
)
@click.option(
    "--raw-ids",
    is_flag=True,
    help="Put no ' before an id that a spreadsheet would take for a formula, number or date.",
)
def score(**arguments: Any) -> None:
    """Write the log-likelihood of each record of FASTA, in nats. ESM-2 gives pseudo-likelihoods.

    MODEL is a run folder, a Hugging Face folder or a hub name. FASTA may also be FASTQ, a folder
    or a pattern. A record that is empty, or of another kind than the model reads, scores nan.
    """
    from jaxprec.inference.score_file import score_file

    score_file(**arguments)
