"""Choosing held-out data that training never sees, in passes over the index on disk."""

import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxprec.data.corpus import Corpus, Documents
from jaxprec.errors import InputError

_MOST_DIGEST_BITS = 20

Ranges = tuple[np.ndarray, np.ndarray]
"""Starts and lengths."""


class Spans(NamedTuple):
    """Some of a corpus's documents, or parts of them."""

    corpus: Corpus
    choose: Callable[[Documents], Ranges]

    def blocks(self) -> Iterator[Ranges]:
        for starts, lengths in map(self.choose, self.corpus.documents()):
            yield starts[lengths > 0], lengths[lengths > 0]

    def records(self) -> int:
        return sum(len(starts) for starts, _ in self.blocks())


class Split(NamedTuple):
    train: Spans
    held_out: Spans
    description: str


def split_corpus(corpus: Corpus, fraction: float) -> Split:
    """Hold out about `fraction` of the tokens. The choice depends on the content alone.

    Whole records are held out, each with its copies. If one record is most of the data, as in a
    single genome, or whole records cannot come near the fraction, the ends of the longest are.
    """
    # Grouping by the digest's first bits shuffles the records, and keeps copies together.
    bits = min(corpus.count.bit_length() + 12, _MOST_DIGEST_BITS)

    def group(documents: Documents) -> np.ndarray:
        return (documents.digests >> np.uint64(64 - bits)).astype(np.intp)

    sizes = np.zeros(1 << bits, np.int64)
    for documents in corpus.documents():
        np.add.at(sizes, group(documents), documents.lengths)
    total, target = corpus.total, fraction * corpus.total
    eligible = np.where(sizes <= min(2 * target, total / 2), sizes, 0)
    chosen = (eligible > 0) & (np.cumsum(eligible) - eligible / 2 <= target)
    if sizes.max() <= total / 2 and target / 2 <= sizes[chosen].sum() < total:
        held_out = _records(corpus, lambda documents: chosen[group(documents)])
        train = _records(corpus, lambda documents: ~chosen[group(documents)])
        return Split(train, held_out, f"{held_out.records():,} of {corpus.count:,} records")
    largest = sizes.argmax()
    return _split_longest(corpus, fraction, lambda documents: group(documents) == largest)


def _split_longest(
    corpus: Corpus, fraction: float, among: Callable[[Documents], np.ndarray]
) -> Split:
    length, digest, start = max(
        (int(length), digest, int(start))
        for documents in corpus.documents()
        for start, length, digest in zip(*(x[among(documents)] for x in documents), strict=True)
    )
    copies = _records(corpus, lambda documents: documents.digests == digest).records()
    tail = min(round(fraction * corpus.total / copies), int(length * max(fraction, 0.5)))
    if tail == 0:
        raise InputError(
            f"The data has only {corpus.total} token(s), too few to hold out {fraction:.0%}."
            " Give a larger file, or set data.eval_path."
        )
    return Split(
        Spans(corpus, lambda d: (d.starts, d.lengths - tail * (d.digests == digest))),
        Spans(corpus, lambda d: (d.starts + length - tail, tail * (d.starts == start))),
        "the end of the longest record",
    )


def split_by_file(corpus: Corpus, held_out: Corpus) -> Split:
    """Train on all but the records that the held-out files have too."""
    with tempfile.TemporaryFile(dir=corpus.folder, suffix=".tmp") as file:
        for documents in held_out.documents():
            file.write(documents.digests.tobytes())
        file.flush()
        unseen = np.memmap(file, "<u8", "r+")
    unseen.sort()

    def is_new(documents: Documents) -> np.ndarray:
        return unseen.take(unseen.searchsorted(documents.digests), mode="clip") != documents.digests

    train = _records(corpus, is_new)
    if (shared := corpus.count - train.records()) == corpus.count:
        raise InputError(
            "Every record of data.path is also in data.eval_path, so nothing is left to train on. "
            "Give a different file, or drop data.eval_path to hold out part of data.path."
        )
    note = "data.eval_path"
    if shared:
        note += f"; {shared:,} record(s) in both files are left out of training"
    return Split(train, Spans(held_out, lambda d: (d.starts, d.lengths)), note)


def _records(corpus: Corpus, which: Callable[[Documents], np.ndarray]) -> Spans:
    return Spans(corpus, lambda documents: (documents.starts, documents.lengths * which(documents)))
