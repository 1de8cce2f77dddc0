"""All that is worked out from the files before the first batch, and kept in the cache."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from jaxprec.data import dna, protein, store
from jaxprec.data.cache import default_cache_dir, load_corpus
from jaxprec.data.corpus import Corpus
from jaxprec.data.packing import PackedRows, Packing, table_files, write_tables
from jaxprec.data.parts import Reading
from jaxprec.data.sequence_options import SequenceOptions
from jaxprec.data.split import split_by_file, split_corpus
from jaxprec.data.tokenizer import ByteTokenizer, ProteinTokenizer, Tokenizer
from jaxprec.errors import InputError

_NOT_DNA = "For other data, set data.alphabet=text or data.alphabet=protein."
_ENOUGH_TO_TELL = 100


class Prepared:
    """The `train` and `held_out` rows. Once they are cached, making this reads only summaries.

    Args:
      masked: Whether the rows are for masked training, which cuts no window between two.
      workers: How many processes tokenize. None starts none.
    """

    def __init__(
        self,
        options: SequenceOptions,
        tokenizer: Tokenizer,
        *,
        masked: bool,
        workers: int | None = None,
    ):
        _check_alphabet(options.alphabet, tokenizer)
        self._options, self._tokenizer = options, tokenizer
        load = functools.partial(load_tokens, options=options, tokenizer=tokenizer, workers=workers)
        self.corpus = load(options.path)
        self._other = None if options.eval_path is None else load(options.eval_path)
        self._packing = Packing(
            options.seq_len,
            options.overlap,
            "pad" if not options.pack else "whole" if masked else "cut",
        )
        held_out = self._other.fingerprint if self._other else options.eval_fraction
        key = self.corpus.fingerprint, held_out, dataclasses.astuple(self._packing)
        self._stem = self.corpus.folder / store.name_for("rows", key)
        if (summary := store.read_summary(self._stem)) is None:
            with store.building(self.corpus.folder):
                summary = store.read_summary(self._stem) or self._write_rows()
        self._summary = summary
        self.train = self._rows("train", self.corpus)
        self.held_out = self._rows("held_out", self._other or self.corpus)

    def describe(self) -> str:
        summary, histogram = self._summary, self.corpus.histogram
        lines = [
            f"{summary['train']:,} tokens to train on; {summary['held_out']:,} held out "
            f"({summary['split']})"
        ]
        if self._options.alphabet == "dna":
            fate = "left out of" if self._options.mask_ambiguous else "kept in"
            lines += [
                f"{dna.ambiguous_fraction(histogram):.2%} of bases are ambiguous and are {fate} "
                "the loss",
                f"an order-2 Markov model scores {summary['markov_loss']:.4f} on the held-out "
                "bases",
            ]
        if self._options.alphabet == "protein":
            lines += [f"residue frequencies alone score {protein.frequency_loss(histogram):.4f}"]
        return "\n".join(lines)

    def _tables(self, side: str) -> tuple[Path, Packing]:
        overlap = self._packing.overlap if side == "train" else 0
        packing = dataclasses.replace(self._packing, overlap=overlap)
        return Path(f"{self._stem}-{side}"), packing

    def _write_rows(self) -> store.Summary:
        if self._other is None:
            split = split_corpus(self.corpus, self._options.eval_fraction)
        else:
            split = split_by_file(self.corpus, self._other)
        files: list[Path] = []
        values: store.Summary = {"split": split.description}
        for side, spans in [("train", split.train), ("held_out", split.held_out)]:
            stem, packing = self._tables(side)
            values[side] = write_tables(stem, spans.blocks(), packing)
            files += table_files(stem)
        if self._options.alphabet == "dna":
            values["markov_loss"] = dna.markov_loss(split.train, split.held_out)
        return store.write_summary(self._stem, files, **values)

    def _rows(self, side: str, corpus: Corpus) -> PackedRows:
        options, labels = self._options, np.arange(self._tokenizer.vocab_size)
        if options.alphabet == "dna":
            labels = dna.label_table(
                mask_ambiguous=options.mask_ambiguous, uppercase=options.uppercase_labels
            )
        stem, packing = self._tables(side)
        return PackedRows(stem, corpus.tokens, packing, self._tokenizer, labels)


def load_tokens(
    name: str, options: SequenceOptions, tokenizer: Tokenizer, workers: int | None = None
) -> Corpus:
    """The token cache of the files that `name` names, if they are of the right alphabet."""
    check = functools.partial(_check_one_of_many, options.alphabet, tokenizer)
    reading = Reading(tokenizer, options.alphabet, options.format, options.field, check)
    cache_dir = Path(os.path.expanduser(options.cache_dir or default_cache_dir()))
    corpus = load_corpus(name, reading, cache_dir, workers)
    _check_kind(options.alphabet, tokenizer, corpus.histogram, name)
    return corpus


def _check_kind(alphabet: str, tokenizer: Tokenizer, histogram: np.ndarray, source: object) -> None:
    if alphabet == "dna":
        dna.check_is_dna(histogram, source, _NOT_DNA)
    if alphabet == "protein":
        protein.check_is_protein(histogram, tokenizer, source)


def _check_one_of_many(
    alphabet: str, tokenizer: Tokenizer, histogram: np.ndarray, path: Path
) -> None:
    """A protein file among genomes would be lost in their total. A gap alone tells nothing."""
    if histogram.sum() - histogram[np.unique(tokenizer.encode("Nn-."))].sum() >= _ENOUGH_TO_TELL:
        _check_kind(alphabet, tokenizer, histogram, path)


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
