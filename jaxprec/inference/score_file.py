"""Scoring every record of a file, into a table and an array of embeddings."""

import contextlib
import errno
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from jaxprec.data.readers.documents import read_records
from jaxprec.data.readers.paths import find_files
from jaxprec.errors import InputError
from jaxprec.inference.alphabet import Alphabet
from jaxprec.inference.scoring import Score, Scorer
from jaxprec.inference.sources import load_language_model, tokenizer_of
from jaxprec.inference.spreadsheets import as_text, quoted
from jaxprec.models.hf.training_keys import trained_length
from jaxprec.policy import Policy
from jaxprec.stderr import progress_bar, say

_COLUMNS = ("id", "tokens", "scored", "windows", "log_likelihood", "mean_log_likelihood")
_LONGEST_DEFAULT_WINDOW = 8192
_PROBLEMS_SHOWN = 10
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def score_file(
    model: str,
    fasta: str,
    *,
    output: str | None,
    embeddings: str | None,
    step: str | None,
    tokenizer: str | None,
    precision: str,
    max_length: int | None,
    batch_tokens: int,
    raw_ids: bool,
) -> None:
    """`jaxprec score --help` describes the arguments. With no `output`, the table is printed."""
    files = find_files(fasta)
    with _new_file(output, "w") as table, _new_file(embeddings, "wb") as vectors:
        network = load_language_model(model, step, tokenizer, Policy.named(precision))
        options = json.loads(network.provenance.options)
        own = tokenizer_of(network, model, for_text=True)
        alphabet = Alphabet(own, options, network.config.vocab_size)
        max_length = max_length or min(max(trained_length(options), 3), _LONGEST_DEFAULT_WINDOW)
        scorer = Scorer(network, alphabet, max_length=max_length, batch_tokens=batch_tokens)
        scores = _reporting(scorer(read_records(files), embed=vectors is not None), fasta)
        if vectors is not None:
            scores = _saving_embeddings(scores, vectors, network.config.hidden_size)

        delimiter = "," if (output or "").lower().endswith(".csv") else "\t"
        print(*_COLUMNS, sep=delimiter, file=table)
        for one in progress_bar(iterable=scores, unit=" records", disable=None if table else True):
            mean = one.log_likelihood / max(one.scored, 1)
            counts = one.tokens, one.scored, one.windows
            cells = quoted(one.id if raw_ids else as_text(one.id)), *counts
            print(*cells, f"{one.log_likelihood:.6f}", f"{mean:.6f}", sep=delimiter, file=table)


def _reporting(scores: Iterable[Score], source: str) -> Iterator[Score]:
    """Says which records were not scored whole. Fails if the input is all of the wrong kind."""
    problems: list[str] = []
    whole = partly = unscored = 0
    for one in scores:
        if one.problem and len(problems) < _PROBLEMS_SHOWN:
            problems.append(f"{one.id!r:.80} {one.problem}.")
        unscored += not one.scored
        partly += 0 < one.scored < one.tokens
        whole += 0 < one.scored == one.tokens
        yield one
    if problems and not (whole or partly):
        raise InputError(f"No record of {source} can be scored: {problems[0]}")
    if unscored:
        heading = f"{unscored:,} record(s) have no score: each is empty, all N, or of another kind."
        say("\n".join([heading, *problems]))
    if partly:
        say(
            f"{partly:,} record(s) have ambiguous bases, which are left out as in training. "
            "Compare those by mean_log_likelihood."
        )


def _saving_embeddings(scores: Iterable[Score], file: IO, width: int) -> Iterator[Score]:
    """A row at a time. A .npy header has space for the number of rows to grow."""
    np.save(file, np.empty((0, width), "<f4"))
    rows = 0
    for one in scores:
        file.write(np.asarray(one.embedding, "<f4").tobytes())
        rows += 1
        yield one
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)


@contextlib.contextmanager
def _new_file(name: str | None, mode: str) -> Iterator[IO | None]:
    """Opened before the work, so that a bad path wastes none; removed if the work fails."""
    if name is None:
        yield None
        return
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open(mode.replace("w", "x"), encoding=None if "b" in mode else "utf-8")
    except OSError as error:
        raise InputError(f"{name} cannot be made: {error.strerror}. Choose a new name.") from None
    try:
        yield file
        file.close()
    except BaseException as error:
        path.unlink()
        with contextlib.suppress(OSError):
            file.close()
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            raise InputError(
                f"The results cannot be written: {error.strerror}. Free disk space, or choose "
                "another folder."
            ) from None
        raise
