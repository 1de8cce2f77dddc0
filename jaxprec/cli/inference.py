"""`jaxprec export`, `jaxprec eval` and `jaxprec score`."""

import json
from typing import Any

import click

from jaxprec.cli.job import job_options, start_job
from jaxprec.stderr import is_first_process, say

_step = click.option(
    "--step", help="For a run folder: a number, `last` or `best`.  [default: last]"
)
_tokenizer = click.option(
    "--tokenizer",
    metavar="NAME",
    help="For a model that records none: `bytes`, `protein`, a Hugging Face folder or a hub name.",
)
_precision = click.option(
    "--precision",
    metavar="PRESET",
    default="fp32",
    show_default=True,
    help="As in training. In fp8, all of a window's tokens affect each other's rounding.",
)
_max_length = click.option(
    "--max-length",
    type=click.IntRange(min=3),
    help="Tokens in a window, BOS and EOS included.  [default: the model's, up to 8192]",
)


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
@_tokenizer
def export(run_dir: str, folder: str, step: str, dtype: str, tokenizer: str | None) -> None:
    """Write a step of RUN_DIR to the new FOLDER, as a Hugging Face model with its tokenizer."""
    from jaxprec.inference.export import SavedLanguageModel

    saved = SavedLanguageModel(run_dir, step)
    saved.export(folder, dtype, tokenizer)
    say(f"wrote step {saved.step} of {run_dir} to {folder} in {dtype}")


@click.command("eval")
@click.argument("model")
@click.argument("file")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@_step
@_tokenizer
@_precision
@_max_length
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    help="Rows at once, over all devices.  [default: about 4096 tokens a device]",
)
@job_options
def evaluate(
    as_json: bool,
    cpu_devices: int | None,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    local_device: tuple[int, ...],
    **arguments: Any,
) -> None:
    """Print MODEL's loss, perplexity and bits a byte on all of FILE.

    MODEL is a run folder, a Hugging Face folder or a hub name. FILE is anything that a recipe's
    data.path can be. The keys are a recipe's data.*, mesh.* and kernels.*, such as mesh.fsdp=8.

    Each document is read as in training, between a BOS and an EOS, and the EOS is scored too.
    """
    start_job(cpu_devices, coordinator, processes, process_id, local_device)
    from jaxprec.inference.evaluate_file import evaluate_file

    results = evaluate_file(**arguments)
    if not is_first_process():
        return
    if as_json:
        click.echo(json.dumps(results))
        return
    for name, value in results.items():
        if value is not None:
            click.echo(f"{name:<14} {value:{',' if isinstance(value, int) else '#.6g'}}")


@click.command()
@click.argument("model")
@click.argument("fasta")
@click.option("-o", "--output", metavar="FILE", help="A new .tsv or .csv file.  [default: stdout]")
@click.option("--embeddings", metavar="FILE", help="A new .npy file, with a row for each record.")
@_step
@_tokenizer
@_precision
@_max_length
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
