"""All that is worked out from the files before the first batch, and kept in the token cache."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprec.data.cache import store
from jaxprec.data.cache.arrays import digest
from jaxprec.data.cache.build import Cache, Names
from jaxprec.data.cache.corpus import Corpus
from jaxprec.data.cache.shards import Reading
from jaxprec.data.dataset import Shard
from jaxprec.data.sequences import alphabets
from jaxprec.data.sequences.kmers import Kmers
from jaxprec.data.sequences.options import SequenceOptions
from jaxprec.data.sequences.overlap import withheld_spans
from jaxprec.data.sequences.packing import Fill, PackedRows, Packing, write_tables
from jaxprec.data.sequences.split import (
    Spans,
    Split,
    split_by_file,
    split_corpus,
    withheld_records,
    without,
)
from jaxprec.data.sequences.withheld import Withheld, write_withheld
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError

_SPLIT_KEYS = ("alphabet", "eval_path", "eval_fraction", "eval_max_tokens")
_CHUNK = 1 << 16


def load_tokens(
    name: Names, options: SequenceOptions, tokenizer: Tokenizer, workers: int | None = None
) -> Corpus:
    return _cache(name, options, tokenizer, workers).open()


def unfinished(
    sources: Sequence[SequenceOptions], tokenizer: Tokenizer, workers: int, task: Shard
) -> str | None:
    """Does one task's share of the tokenizing. Unless it is the last to end, says what is left."""
    if task[1] == 1:
        return None
    caches = []
    for options in sources:
        alphabets.check_tokenizer(options.alphabet, tokenizer)
        names = filter(None, [options.path, options.eval_path])
        caches += [_cache(name, options, tokenizer, workers) for name in names]
    for number, cache in enumerate(caches):
        # Or the first task would get every small source.
        cache.build_share((task[0] + number) % task[1], task[1])
    if not (missing := sum(cache.missing_bytes() for cache in caches)):
        return None
    return (
        f"task {task[0]} of {task[1]} is done, and {missing:,} bytes are left to the others; the "
        "last to end finishes the cache"
    )


def _cache(
    name: Names, options: SequenceOptions, tokenizer: Tokenizer, workers: int | None
) -> Cache:
    check = functools.partial(alphabets.check_letters, options.alphabet, tokenizer)
    keys = options.alphabet, options.format, options.field
    return Cache(
        name, Reading(tokenizer, *keys, check, options.token_dtype), options.cache_dir, workers
    )


class Prepared:
    """The tokens, their split, and what training may not learn because of it, for any `seq_len`.

    Once they are cached, making this reads only summaries. `workers` processes tokenize, and search
    for shared k-mers; None starts none.

    Attributes:
      withheld: What is no training label because of its own held-out data.
      unlabelled: That, and what is none because of other sources'. None if no row has any of it.
      for_others: The tokens that those sources add.
    """

    def __init__(self, options: SequenceOptions, tokenizer: Tokenizer, workers: int | None = None):
        alphabets.check_tokenizer(options.alphabet, tokenizer)
        self._options, self._tokenizer, self._workers = options, tokenizer, workers
        self.corpus, self._other = load_tokens(options.path, options, tokenizer, workers), None
        if options.eval_path is not None:
            self._other = load_tokens(options.eval_path, options, tokenizer, workers)
        source = self._other.fingerprint if self._other else options.eval_fraction
        self._key = store.digest([options.alphabet, source, options.eval_max_tokens])
        self._stem = self.corpus.stem("split", self._key)
        self._kmers = None if options.alphabet == "text" else Kmers(options.alphabet, tokenizer)
        self._known = alphabets.known_ids(options.alphabet, tokenizer)
        self.summary = store.cached(self._stem, self._write_split)
        self.withheld, self.for_others = Withheld(self._stem), 0
        self.unlabelled = self.withheld if self.summary["shared"] else None

    def withhold_for(self, others: Sequence["Prepared"]) -> None:
        """Copies of what `others` hold out leave the loss. They stay in their rows, so that a
        source has the same rows in every mixture.
        """
        if not others:
            return
        keys = sorted([other.corpus.fingerprint, other._key] for other in others)
        stem = self.corpus.stem("mixed", [self._key, keys])

        def write() -> store.Summary:
            train = without(self._split.train, [other._withheld_records for other in others])
            alike = [x for x in [self, *others] if x._options.alphabet == self._options.alphabet]
            table, count = self._write_withheld(stem, train, [x._split.held_out for x in alike])
            return store.write_summary(stem, [table], count=count)

        self.for_others = store.cached(stem, write)["count"] - self.record()["withheld_tokens"]
        if self.for_others:
            self.unlabelled = Withheld(stem)

    def finish(self) -> str:
        """Packs the rows too, and says what `jaxprec prepare` has done."""
        # Masked training packs its rows in another way. Which it is can depend on a checkpoint or
        # on a user's class, and the second packing costs little.
        for masked in [False] if self._tokenizer.mask_id is None else [False, True]:
            self.rows(masked)
        return f"{self.describe()}\nthe cache is {self.corpus.folder}"

    def rows(self, masked: bool) -> tuple[PackedRows, PackedRows]:
        """The training rows and the held-out ones. For `masked` training, no window spans two."""
        options, labels = self._options, np.arange(self._tokenizer.vocab_size)
        if options.alphabet == "dna":
            labels = alphabets.dna_labels(options.mask_ambiguous, options.uppercase_labels)
        fill: Fill = "pad" if not options.pack else "whole" if masked else "cut"

        def pack(side: str, corpus: Corpus, overlap: int, withheld: Withheld | None) -> PackedRows:
            packing = Packing(options.seq_len, overlap, fill)
            stem = self.corpus.stem(f"rows-{side}", [self._key, packing])
            store.cached(
                stem, lambda: write_tables(stem, getattr(self._split, side).blocks(), packing)
            )
            tokens, tokenizer = corpus.tokens, self._tokenizer
            return PackedRows(stem, tokens, packing, tokenizer, labels, withheld, corpus.map)

        train = pack("train", self.corpus, options.overlap, self.unlabelled)
        return train, pack("held_out", self._other or self.corpus, 0, None)

    def record(self) -> dict[str, Any]:
        """The split, as a run's folder keeps it."""
        return {
            **json.loads(json.dumps({key: getattr(self._options, key) for key in _SPLIT_KEYS})),
            "key": self._key,
            "held_out_tokens": self.summary["held_out"],
            "withheld_tokens": self.corpus.total - self.summary["train"] + self.summary["shared"],
            "withheld": self.summary["withheld_digest"],
        }

    def withheld_under(self, record: Mapping[str, Any]) -> Withheld | None:
        """What an earlier split withheld, unless both its table and its eval_path are gone."""
        if "key" in record and store.read_summary(stem := self.corpus.stem("split", record["key"])):
            return Withheld(stem)
        keys = {key: record[key] for key in _SPLIT_KEYS if key in record}
        options = dataclasses.replace(self._options, **keys)
        try:
            load_tokens(options.eval_path or options.path, options, self._tokenizer)
        except InputError:
            return None
        then = Prepared(options, self._tokenizer)
        return then.withheld if record.get("key", then._key) == then._key else None

    def describe(self) -> str:
        summary, histogram = self.summary, self.corpus.histogram
        lines = ["{train:,} tokens to train on; {held_out:,} held out ({split})".format(**summary)]
        if self._kmers is not None:
            shared = summary["shared"]
            lines.append(
                f"{shared / summary['train']:.2%} of the training tokens ({shared:,}) share a "
                f"{self._kmers.k}-mer with the held-out data and are left out of the loss"
            )
        if self.for_others:
            lines.append(
                f"{self.for_others / summary['train']:.2%} of the training tokens "
                f"({self.for_others:,}) are held out by other sources and are left out of the loss"
            )
        if self._options.alphabet == "dna":
            ambiguous = 1 - histogram[self._known].sum() / histogram.sum()
            fate = "left out of" if self._options.mask_ambiguous else "kept in"
            loss = summary["markov_loss"]
            lines += [
                f"{ambiguous:.2%} of bases are ambiguous and are {fate} the loss",
                f"an order-2 Markov model scores {loss:.4f} on the held-out bases",
            ]
        if self._options.alphabet == "protein":
            frequencies = histogram[histogram > 0] / histogram.sum()
            loss = -(frequencies * np.log(frequencies)).sum()
            lines.append(f"residue frequencies alone score {loss:.4f}")
        return "\n".join(lines)

    @functools.cached_property
    def _split(self) -> Split:
        fraction, most = self._options.eval_fraction, self._options.eval_max_tokens
        if self._other is None:
            return split_corpus(self.corpus, fraction, most, self._known)
        return split_by_file(self.corpus, self._other, most, self._known)

    @functools.cached_property
    def _withheld_records(self) -> tuple[np.ndarray, np.ndarray]:
        return withheld_records(self._split, self._other)

    def _write_withheld(self, stem: Path, train: Spans, held_out: list[Spans]) -> tuple[Path, int]:
        """Gives the table, and the tokens in it."""
        table = write_withheld(stem, withheld_spans(train, held_out, self._kmers, self._workers))
        withheld, starts = Withheld(stem), range(0, self.corpus.total, _CHUNK)
        chunks = ((self.corpus.tokens(at, _CHUNK), at) for at in starts)
        if not any(withheld.clear(self._known[tokens], at).any() for tokens, at in chunks):
            which = "another" if self._other else "a"
            raise InputError(
                f"All of {self._options.path} is held out or repeats what is, so nothing is left "
                f"to train on. Give more data, or {which} data.eval_path."
            )
        return table, sum(int(np.diff(spans).sum()) for spans in withheld.blocks())

    def _write_split(self) -> store.Summary:
        options, split, total = self._options, self._split, self.corpus.total
        if not self._known[split.held_out.joined[0]].any():
            raise InputError(
                f"{options.eval_path or options.path} has nothing to hold out but unknown letters "
                "and gaps. Give a file that has."
            )
        table, count = self._write_withheld(self._stem, split.train, [split.held_out])
        withheld, size, is_dna = Withheld(self._stem), split.train.size(), options.alphabet == "dna"
        return store.write_summary(
            self._stem,
            [table],
            split=split.description,
            correction=split.correction,
            train=size,
            held_out=split.held_out.size(),
            shared=count - (total - size),
            train_digest=digest(np.stack(block, 1) for block in split.train.blocks()),
            held_out_digest=digest(split.held_out.joined),
            withheld_digest=digest(withheld.blocks()),
            markov_loss=alphabets.markov_loss(split.train, split.held_out) if is_dna else None,
        )
