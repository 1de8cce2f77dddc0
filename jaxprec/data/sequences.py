"""Batches for next-token or masked training, from a file."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import grain
import numpy as np

from jaxprec.data import dna, protein
from jaxprec.data.cache import Corpus, default_cache_dir, load_corpus
from jaxprec.data.documents import Format, detect_format
from jaxprec.data.files import find_file
from jaxprec.data.masking import Masker
from jaxprec.data.packing import PackedRows, Row, Share, own_rows
from jaxprec.data.split import Spans, split_by_file, split_corpus
from jaxprec.data.tokenizer import ByteTokenizer, ProteinTokenizer, Tokenizer
from jaxprec.errors import InputError, check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceOptions:
    """What to read, and how to cut it into rows: a recipe's `data` section.

    Attributes:
      path: A FASTA, JSONL or text file, plain or compressed, or "bundled:NAME".
      eval_path: The held-out file. None holds out `eval_fraction` of `path`.
      seq_len: Tokens in a row, BOS and EOS included.
      alphabet: "dna" checks that the data is DNA and turns on the two label options. "protein"
        checks likewise, and uses ESM's tokenizer instead of bytes.
      overlap: Tokens that neighbouring training windows share. Held-out windows share none.
      pack: Whether short windows share rows, or are padded.
      mask_ambiguous: Leave every label but A, C, G and T, in either case, out of the loss.
      uppercase_labels: Score a soft-masked `a` as `A`. Inputs always keep their case.
      mask_fraction: The share of tokens that masked training selects.
      format: None detects it.
      field: The JSONL field to read. None takes "text" or "sequence".
      cache_dir: Where token caches go. None means jaxprec/tokens in the user's cache folder.
    """

    path: str
    eval_path: str | None = None
    eval_fraction: float = 0.1
    seq_len: int
    alphabet: Literal["dna", "protein", "text"] = "text"
    overlap: int = 0
    pack: bool = True
    mask_ambiguous: bool = True
    uppercase_labels: bool = False
    mask_fraction: float = 0.15
    format: Format | None = None
    field: str | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        check_choice("alphabet", self.alphabet, ("dna", "protein", "text"))
        if self.format is not None:
            check_choice("format", self.format, ("fasta", "jsonl", "text"))
        if not 0 <= self.overlap < self.seq_len - 2:
            raise InputError(
                "seq_len must leave room for BOS, EOS and more than the overlap, which is 0 or "
                f"more, but seq_len is {self.seq_len} and overlap is {self.overlap}."
            )
        for name in ("eval_fraction", "mask_fraction"):
            if not 0 < (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must lie between 0 and 1, not {value}.")


def default_tokenizer(alphabet: str) -> Tokenizer:
    return ProteinTokenizer() if alphabet == "protein" else ByteTokenizer()


class SequenceData:
    """Training and held-out batches of `input_ids`, `segment_ids` and `labels`.

    Each is an int32 array of shape [batch_size, seq_len]. Labels are already shifted, and are
    negative where there is nothing to predict.

    Args:
      tokenizer: From `jaxprec.models.load_tokenizer`. None goes by `options.alphabet`.
      masked: Hide some tokens and label those, for `MaskedLM`. No window is cut between rows.
      share: `(jax.process_index(), jax.process_count())` reads only this process's rows.
    """

    def __init__(
        self,
        options: SequenceOptions,
        *,
        batch_size: int,
        seed: int = 0,
        tokenizer: Tokenizer | None = None,
        masked: bool = False,
        share: Share = (0, 1),
    ):
        if batch_size < 1:
            raise InputError(f"batch_size must be 1 or more, not {batch_size}.")
        self._options, self._batch_size, self._seed = options, batch_size, seed
        self._share, self._own = share, own_rows(batch_size, share)
        self._tokenizer = tokenizer or default_tokenizer(options.alphabet)
        _check_alphabet(options.alphabet, self._tokenizer)
        self._mask = Masker(self._tokenizer, options.mask_fraction) if masked else None
        self._corpus = self._load(options.path)
        if options.eval_path is None:
            self._split = split_corpus(self._corpus, options.eval_fraction)
        else:
            self._split = split_by_file(self._corpus, self._load(options.eval_path))
        rows = grain.MapDataset.source(self._rows(self._split.train, options.overlap, seed))
        self._shuffled = rows.shuffle(seed).repeat()

    @property
    def tokenizer(self) -> Tokenizer:
        """For `jaxprec.models.save_pretrained`."""
        return self._tokenizer

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.vocab_size

    @property
    def fingerprint(self) -> str:
        """A hash of the training file's documents."""
        return self._corpus.fingerprint

    def train_batch(self, step: int) -> Row:
        """The batch for `step`, from 0: a pure function of it and the seed."""
        batch = self._batch(self._shuffled.__getitem__, step)
        return self._mask(batch, [self._seed, step], self._share) if self._mask else batch

    def eval_batches(self, limit: int | None = None) -> Sequence[Row]:
        """Every held-out token once, or else `limit` batches of rows spread evenly over them."""
        rows = self._rows(self._split.held_out, overlap=0, seed=0)
        count = len(rows) if limit is None else min(len(rows), limit * self._batch_size)

        def row(index: int) -> Row:
            if index >= count:
                return rows.blank()
            index = index * len(rows) // count
            return self._mask(rows[index], [index]) if self._mask else rows[index]

        batches = grain.MapDataset.range(-(-count // self._batch_size))
        return batches.map(functools.partial(self._batch, row))

    def _batch(self, row: Callable[[int], Row], number: int) -> Row:
        indices = range(number * self._batch_size, (number + 1) * self._batch_size)[self._own]
        rows = [row(index) for index in indices]
        return {name: np.stack([own[name] for own in rows]) for name in rows[0]}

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
        if self._options.alphabet == "protein":
            baseline = protein.frequency_loss(self._corpus.histogram)
            lines += [f"residue frequencies alone score {baseline:.4f}"]
        return "\n".join(lines)

    def _load(self, name: str) -> Corpus:
        options, path = self._options, find_file(name)
        format = options.format or detect_format(
            path, "text" if options.alphabet == "text" else "fasta"
        )
        cache_dir = Path(options.cache_dir) if options.cache_dir else default_cache_dir()
        corpus = load_corpus(path, format, options.field, self._tokenizer, cache_dir)
        if options.alphabet == "dna":
            fix = "For other data, set data.alphabet=text or data.alphabet=protein."
            dna.check_is_dna(corpus.histogram, path, fix)
        if options.alphabet == "protein":
            protein.check_is_protein(corpus.histogram, self._tokenizer, path)
        return corpus

    def _rows(self, spans: Spans, overlap: int, seed: int) -> PackedRows:
        options = self._options
        labels = np.arange(self.vocab_size)
        if options.alphabet == "dna":
            labels = dna.label_table(
                mask_ambiguous=options.mask_ambiguous, uppercase=options.uppercase_labels
            )
        return PackedRows(
            spans,
            self._tokenizer,
            labels,
            seq_len=options.seq_len,
            overlap=overlap,
            fill="pad" if not options.pack else "whole" if self._mask else "cut",
            seed=seed,
        )


def _check_alphabet(alphabet: str, tokenizer: Tokenizer) -> None:
    if isinstance(tokenizer, ProteinTokenizer) and alphabet != "protein":
        raise InputError(
            f"The model reads protein, but data.alphabet is {alphabet}. Set data.alphabet=protein."
        )
    if alphabet == "dna" and not isinstance(tokenizer, ByteTokenizer):
        raise InputError(
            "data.alphabet=dna needs the byte tokenizer, and the model has another. "
            "Set data.alphabet=text."
        )
    if alphabet == "protein" and len(set(tokenizer.encode("MKLAAV" * 2))) != 5:
        raise InputError(
            "data.alphabet=protein needs a tokenizer with an id for each letter, and the model has "
            "another. Set data.alphabet=text."
        )
