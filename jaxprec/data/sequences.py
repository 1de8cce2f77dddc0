"""Batches for next-token training, from a file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import grain
import numpy as np

from jaxprec.data import dna
from jaxprec.data.cache import Corpus, default_cache_dir, load_corpus
from jaxprec.data.documents import Format, detect_format
from jaxprec.data.files import find_file
from jaxprec.data.packing import PackedRows, Row
from jaxprec.data.split import Spans, split_by_file, split_corpus
from jaxprec.data.tokenizer import ByteTokenizer
from jaxprec.errors import InputError, check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceOptions:
    """What to read, and how to cut it into rows: a recipe's `data` section.

    Attributes:
      path: A FASTA, JSONL or text file, plain or compressed, or "bundled:NAME".
      eval_path: The held-out file. None holds out `eval_fraction` of `path`.
      seq_len: Tokens in a row, BOS and EOS included.
      alphabet: "dna" checks that the data is DNA and turns on the two label options.
      overlap: Tokens that neighbouring training windows share. Held-out windows share none.
      pack: Whether short windows share rows, or are padded.
      mask_ambiguous: Leave every label but A, C, G and T, in either case, out of the loss.
      uppercase_labels: Score a soft-masked `a` as `A`. Inputs always keep their case.
      format: None detects it.
      field: The JSONL field to read. None takes "text" or "sequence".
      cache_dir: Where token caches go. None means jaxprec/tokens in the user's cache folder.
    """

    path: str
    eval_path: str | None = None
    eval_fraction: float = 0.1
    seq_len: int
    alphabet: Literal["dna", "text"] = "text"
    overlap: int = 0
    pack: bool = True
    mask_ambiguous: bool = True
    uppercase_labels: bool = False
    format: Format | None = None
    field: str | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        check_choice("alphabet", self.alphabet, ("dna", "text"))
        if self.format is not None:
            check_choice("format", self.format, ("fasta", "jsonl", "text"))
        if not 0 <= self.overlap < self.seq_len - 2:
            raise InputError(
                "seq_len must leave room for BOS, EOS and more than the overlap, which is 0 or "
                f"more, but seq_len is {self.seq_len} and overlap is {self.overlap}."
            )
        if not 0 < self.eval_fraction < 1:
            raise InputError(f"eval_fraction must lie between 0 and 1, not {self.eval_fraction}.")


class SequenceData:
    """Training and held-out batches of `input_ids`, `segment_ids` and `labels`.

    Each is an int32 array of shape [batch_size, seq_len]. Labels are already shifted, and are
    negative where there is nothing to predict.
    """

    def __init__(self, options: SequenceOptions, *, batch_size: int, seed: int = 0):
        if batch_size < 1:
            raise InputError(f"batch_size must be 1 or more, not {batch_size}.")
        self._options, self._batch_size = options, batch_size
        self._tokenizer = ByteTokenizer()
        self._corpus = self._load(options.path)
        if options.eval_path is None:
            self._split = split_corpus(self._corpus, options.eval_fraction)
        else:
            self._split = split_by_file(self._corpus, self._load(options.eval_path))
        rows = grain.MapDataset.source(self._rows(self._split.train, options.overlap, seed))
        self._batches = rows.shuffle(seed).repeat().batch(batch_size, drop_remainder=True)

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.vocab_size

    @property
    def fingerprint(self) -> str:
        """A hash of the training file's documents."""
        return self._corpus.fingerprint

    def train_batch(self, step: int) -> Row:
        """The batch for `step`, from 0: a pure function of it and the seed."""
        return self._batches[step]

    def eval_batches(self, limit: int | None = None) -> Sequence[Row]:
        """Every held-out token once, or else `limit` batches of rows spread evenly over them."""
        rows = self._rows(self._split.held_out, overlap=0, seed=0)
        count = len(rows) if limit is None else min(len(rows), limit * self._batch_size)

        def row(index: int) -> Row:
            return rows[index * len(rows) // count] if index < count else rows.blank()

        padded = count + -count % self._batch_size
        return grain.MapDataset.range(padded).map(row).batch(self._batch_size)

    def describe(self) -> str:
        train, held_out, note = self._split
        lines = [f"{train.total:,} tokens to train on; {held_out.total:,} held out ({note})"]
        if self._options.alphabet == "dna":
            fate = "left out of" if self._options.mask_ambiguous else "kept in"
            lines += [
                f"{dna.ambiguous_fraction(self._corpus.histogram):.2%} of bases are ambiguous and "
                f"are {fate} the loss",
                f"an order-2 Markov model scores {dna.markov_loss(train, held_out):.4f} on the "
                "held-out bases",
            ]
        return "\n".join(lines)

    def _load(self, name: str) -> Corpus:
        options, path = self._options, find_file(name)
        format = options.format or detect_format(
            path, "fasta" if options.alphabet == "dna" else "text"
        )
        cache_dir = Path(options.cache_dir) if options.cache_dir else default_cache_dir()
        corpus = load_corpus(path, format, options.field, self._tokenizer, cache_dir)
        if options.alphabet == "dna":
            dna.check_is_dna(corpus.histogram, path)
        return corpus

    def _rows(self, spans: Spans, overlap: int, seed: int) -> PackedRows:
        options = self._options
        labels = np.arange(self.vocab_size)
        if options.alphabet == "dna":
            labels = dna.label_table(
                mask_ambiguous=options.mask_ambiguous, uppercase=options.uppercase_labels
            )
        shape = {"seq_len": options.seq_len, "overlap": overlap}
        return PackedRows(spans, self._tokenizer, labels, **shape, pack=options.pack, seed=seed)
