"""A corpus's split, and what training may not learn because of it, worked out once and cached."""

import functools
import json
from typing import Any

import numpy as np

from jaxprec.data.cache import store
from jaxprec.data.cache.arrays import digest
from jaxprec.data.cache.corpus import Corpus
from jaxprec.data.sequences import dna, protein
from jaxprec.data.sequences.kmers import Kmers
from jaxprec.data.sequences.options import SequenceOptions
from jaxprec.data.sequences.overlap import withheld_spans
from jaxprec.data.sequences.packing import IGNORED
from jaxprec.data.sequences.split import Split, split_by_file, split_corpus
from jaxprec.data.sequences.withheld import Withheld, table_file, write_withheld
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError

_BLOCK = 1 << 16


class Holdout:
    """`other` is the corpus of `options.eval_path`. The shape of rows plays no part."""

    KEYS = ("alphabet", "eval_path", "eval_fraction", "eval_max_tokens")
    """The options that decide it."""

    def __init__(
        self,
        corpus: Corpus,
        other: Corpus | None,
        options: SequenceOptions,
        tokenizer: Tokenizer,
        workers: int | None,
    ):
        self._corpus, self._other, self._options, self._workers = corpus, other, options, workers
        source = other.fingerprint if other else options.eval_fraction
        self.key = store.digest([options.alphabet, source, options.eval_max_tokens])
        self._stem = corpus.stem("split", self.key)
        self._kmers = None if options.alphabet == "text" else Kmers.of(options.alphabet, tokenizer)
        self._labelled = np.ones(tokenizer.vocab_size, bool)
        if options.alphabet == "dna":
            self._labelled = dna.label_table(mask_ambiguous=True, uppercase=False) != IGNORED
        if options.alphabet == "protein":
            self._labelled = protein.residues(tokenizer)
        self.summary = store.cached(self._stem, self._write)
        self.withheld = Withheld(self._stem)

    @functools.cached_property
    def split(self) -> Split:
        fraction, most = self._options.eval_fraction, self._options.eval_max_tokens
        if self._other is None:
            return split_corpus(self._corpus, fraction, most, self._labelled)
        return split_by_file(self._corpus, self._other, most, self._labelled)

    def record(self) -> dict[str, Any]:
        return {
            **json.loads(json.dumps({key: getattr(self._options, key) for key in self.KEYS})),
            "key": self.key,
            "held_out_tokens": self.summary["held_out"],
            "withheld_tokens": self._corpus.total - self.summary["train"] + self.summary["shared"],
            "withheld": self.summary["withheld_digest"],
        }

    def describe(self) -> str:
        summary = self.summary
        sizes = (
            f"{summary['train']:,} tokens to train on; {summary['held_out']:,} held out "
            f"({summary['split']})"
        )
        return f"{sizes}\n{self._shared()}" if self._kmers else sizes

    def corrections(self) -> dict[str, str]:
        clauses = {"held_out": self.summary["correction"]} if self.summary["correction"] else {}
        if self.summary["shared"]:
            clauses["labels"] = f"{self._shared()}, though earlier steps may have trained on them"
        return clauses

    def _shared(self) -> str:
        assert self._kmers is not None
        shared, train = self.summary["shared"], self.summary["train"]
        return (
            f"{shared / train:.2%} of the training tokens ({shared:,}) share a {self._kmers.k}-mer "
            "with the held-out data and are left out of the loss"
        )

    def _write(self) -> store.Summary:
        split, is_dna = self.split, self._options.alphabet == "dna"
        if not self._labelled[split.held_out.joined[0]].any():
            raise InputError(
                f"{self._options.eval_path or self._options.path} has nothing to hold out but "
                "unknown letters and gaps. Give a file that has."
            )
        write_withheld(self._stem, withheld_spans(split, self._kmers, self._workers))
        self._check_labels_are_left(withheld := Withheld(self._stem))
        return store.write_summary(
            self._stem,
            [table_file(self._stem)],
            split=split.description,
            correction=split.correction,
            train=(size := split.train.size()),
            held_out=split.held_out.size(),
            shared=withheld.size() - (self._corpus.total - size),
            train_digest=digest(np.stack(block, 1) for block in split.train.blocks()),
            held_out_digest=digest(split.held_out.joined),
            withheld_digest=withheld.digest(),
            markov_loss=dna.markov_loss(split.train, split.held_out) if is_dna else None,
        )

    def _check_labels_are_left(self, withheld: Withheld) -> None:
        for start in range(0, self._corpus.total, _BLOCK):
            tokens = self._corpus.tokens(start, _BLOCK)
            if (self._labelled[tokens] & ~withheld.within(start, len(tokens))).any():
                return
        raise InputError(
            f"All of {self._options.path} is held out or repeats what is, so nothing is left to "
            f"train on. Give more data, or {'another' if self._other else 'a'} data.eval_path."
        )
