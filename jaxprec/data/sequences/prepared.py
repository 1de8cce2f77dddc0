"""All that is worked out from the files before the first batch, and kept in the cache."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxprec.data.cache import store
from jaxprec.data.cache.build import load_tokens
from jaxprec.data.cache.corpus import Corpus
from jaxprec.data.sequences import dna, protein
from jaxprec.data.sequences.holdout import Holdout
from jaxprec.data.sequences.options import SequenceOptions
from jaxprec.data.sequences.packing import PackedRows, Packing, write_tables
from jaxprec.data.sequences.withheld import Withheld
from jaxprec.data.tokenizers import ByteTokenizer, ProteinTokenizer, Tokenizer
from jaxprec.errors import InputError


class Prepared:
    """The `train` and `held_out` rows. Once they are cached, making this reads only summaries.

    Args:
      masked: Whether the rows are for masked training, which cuts no window between two.
      workers: How many processes tokenize, and search for shared k-mers. None starts none.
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
        self.corpus, other = load_tokens(options.path, options, tokenizer, workers), None
        if options.eval_path is not None:
            other = load_tokens(options.eval_path, options, tokenizer, workers)
        self.holdout = Holdout(self.corpus, other, options, tokenizer, workers)
        self.packing = Packing(
            options.seq_len,
            options.overlap,
            "pad" if not options.pack else "whole" if masked else "cut",
        )
        self.train = self._rows("train", self.corpus, self.packing)
        self.held_out = self._rows(
            "held_out", other or self.corpus, dataclasses.replace(self.packing, overlap=0)
        )

    def describe(self) -> str:
        summary, histogram = self.holdout.summary, self.corpus.histogram
        lines = [self.holdout.describe()]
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

    def _rows(self, side: str, corpus: Corpus, packing: Packing) -> PackedRows:
        def write() -> store.Summary:
            blocks = getattr(self.holdout.split, side).blocks()
            return store.write_summary(stem, write_tables(stem, blocks, packing))

        stem = self.corpus.stem(f"rows-{side}", [self.holdout.key, dataclasses.astuple(packing)])
        store.cached(stem, write)
        options, labels = self._options, np.arange(self._tokenizer.vocab_size)
        if options.alphabet == "dna":
            labels = dna.label_table(
                mask_ambiguous=options.mask_ambiguous, uppercase=options.uppercase_labels
            )
        shares = side == "train" and self.holdout.summary["shared"]
        withheld = self.holdout.withheld.within if shares else None
        return PackedRows(stem, corpus.tokens, packing, self._tokenizer, labels, withheld)

    def withheld_under(self, split: Mapping[str, Any]) -> Withheld | None:
        """What an earlier split withheld, unless both its table and its eval_path are gone."""
        keys = {key: split[key] for key in Holdout.KEYS if key in split}
        options, other = dataclasses.replace(self._options, **keys), None
        if "key" in split and store.read_summary(stem := self.corpus.stem("split", split["key"])):
            return Withheld(stem)
        if options.eval_path is not None:
            try:
                other = load_tokens(options.eval_path, options, self._tokenizer)
            except InputError:
                return None
        holdout = Holdout(self.corpus, other, options, self._tokenizer, None)
        return holdout.withheld if split.get("key", holdout.key) == holdout.key else None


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
