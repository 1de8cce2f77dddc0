"""Choosing held-out data that training never sees, in passes over the index on disk."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxprec.data.cache.corpus import Corpus, Documents
from jaxprec.errors import InputError

_MOST_DIGEST_BITS = 20
_RECORDS_A_PASS = 1 << 18
_BLOCK = 1 << 20
# A longer run of tokens with no label is left out of a sample.
_LONGEST_GAP = 64

Ranges = tuple[np.ndarray, np.ndarray]
"""Starts and lengths."""


@dataclasses.dataclass
class Spans:
    """A corpus's documents: all, or the range that `choose` gives of each."""

    corpus: Corpus
    choose: Callable[[Documents], Ranges] = lambda documents: (documents.starts, documents.lengths)

    def blocks(self) -> Iterator[Ranges]:
        for starts, lengths in map(self.choose, self.corpus.documents()):
            yield starts[lengths > 0], lengths[lengths > 0]

    def records(self) -> int:
        return sum(len(starts) for starts, _ in self.blocks())

    def size(self) -> int:
        return sum(int(lengths.sum()) for _, lengths in self.blocks())

    @functools.cached_property
    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """All their tokens end to end, in memory, and each one's length."""
        starts, lengths = map(np.concatenate, zip(*self.blocks(), strict=True))
        data = b"".join(self.corpus.gather(starts, lengths))
        return np.frombuffer(data, self.corpus.dtype), lengths


class Split(NamedTuple):
    """Attributes:

    train: The start of each document, up to where it is withheld.
    correction: How it differs from the split of a run in format 1, if it does.
    """

    train: Spans
    held_out: Spans
    description: str
    correction: str = ""


def split_corpus(corpus: Corpus, fraction: float, most: int, known: np.ndarray) -> Split:
    """Hold out about `fraction` of the tokens, up to `most`, chosen by content alone.

    `known` says of each token id whether it is worth scoring, as an N in DNA is not.
    """
    split = _split_by_size(corpus, fraction)
    if split.held_out.size() > most:
        split = _sample(split.held_out, most, known)._replace(correction="capped")
    labels = int(corpus.histogram[known].sum())
    if known.all() or not labels:
        return split
    wanted = min(max(round(fraction * labels), 1), most)
    found = np.count_nonzero(known[split.held_out.joined[0]])
    # A sample has no long gaps, so it is judged by what it was asked for.
    expected = wanted if split.correction else split.held_out.size() * labels / corpus.total
    if 2 * found >= expected:
        return split
    return _sample(Spans(corpus), wanted, known)._replace(correction="few_labels")


def _split_by_size(corpus: Corpus, fraction: float) -> Split:
    """Whole records, each with its copies.

    If one record is most of the data, as in a single genome, or whole records cannot come near the
    fraction, the ends of the longest.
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

    def longest(block: Documents) -> tuple[int, int, int]:
        columns = [x[group(block) == largest] for x in (block.lengths, block.digests, block.starts)]
        for column in range(len(columns)):
            columns = [x[columns[column] == columns[column].max(initial=0)] for x in columns]
        return max(zip(*(x.tolist() for x in columns), strict=True), default=(0, 0, 0))

    length, digest, start = max(map(longest, corpus.documents()))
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


def split_by_file(corpus: Corpus, held_out: Corpus, most: int, known: np.ndarray) -> Split:
    """Train on all but the records that the held-out files have too. Score up to `most` tokens."""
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
    note = ""
    if shared:
        lost = 1 - train.size() / corpus.total
        note = f"; {shared:,} record(s) in both files are left out of training, {lost:.2%} of it"
    if held_out.total <= most:
        return Split(train, Spans(held_out), f"data.eval_path{note}")
    note = f"of the {held_out.total:,} in data.eval_path, by data.eval_max_tokens{note}"
    return Split(train, _sample(Spans(held_out), most, known).held_out, note, "capped_file")


def withheld_records(split: Split, held_out: Corpus | None) -> tuple[np.ndarray, np.ndarray]:
    """The digests of the records that training may not have whole, and the tokens that it may.

    `held_out` is the corpus of `eval_path`, if there is one.
    """
    found = []
    for documents in (held_out or split.train.corpus).documents():
        kept = np.zeros_like(documents.lengths) if held_out else split.train.choose(documents)[1]
        own = kept < documents.lengths
        digests, first = np.unique(documents.digests[own], return_index=True)
        found.append((digests, kept[own][first]))
    digests, kept = map(np.concatenate, zip(*found, strict=True))
    return digests, kept


def without(train: Spans, records: Sequence[tuple[np.ndarray, np.ndarray]]) -> Spans:
    """Less its copies of what `withheld_records` gave for other corpora."""
    digests, kept = map(np.concatenate, zip(*records, strict=True))
    order = np.lexsort([kept, digests])
    digests, kept = digests[order], kept[order]

    def choose(documents: Documents) -> Ranges:
        starts, lengths = train.choose(documents)
        at = digests.searchsorted(documents.digests).clip(max=len(digests) - 1)
        is_copy = digests[at] == documents.digests
        return starts, np.where(is_copy, np.minimum(lengths, kept[at]), lengths)

    return Spans(train.corpus, choose)


def _sample(among: Spans, wanted: int, known: np.ndarray) -> Split:
    """Hold out `wanted` labels: records in the order of their digests, and the end of the last.

    A record's copies count too, since training loses them, but only one is scored.
    """
    ranges: list[tuple[int, int]] = []
    tails: dict[int, int] = {}
    corpus, left = among.corpus, wanted
    for digest, start, length, copies in _by_digest(among):
        each = -(-left // copies)
        # Near enough, and no record need be divided.
        if left <= 0 or (length > each and left < wanted // 10):
            break
        own, labels = _last_labels(corpus, start, start + length, each, known)
        if own:
            ranges += own
            tails[digest] = start + length - own[0][0] if labels == each else length
            left -= labels * copies
    starts, stops = np.array(sorted(ranges), np.int64).reshape(-1, 2).T
    # A last entry, for the digests beyond the others.
    digests, withheld = np.array([*tails, 2**64 - 1], np.uint64), np.array([*tails.values(), 0])

    def train(documents: Documents) -> Ranges:
        at = digests.searchsorted(own := documents.digests)
        return documents.starts, documents.lengths - withheld[at] * (digests[at] == own)

    def held_out(documents: Documents) -> Ranges:
        end = documents.starts[-1] + documents.lengths[-1]
        own = slice(*starts.searchsorted([documents.starts[0], end]))
        return starts[own], stops[own] - starts[own]

    description = f"from {len(tails):,} of {corpus.count:,} records"
    return Split(Spans(corpus, train), Spans(corpus, held_out), description)


def _by_digest(spans: Spans) -> Iterator[list[int]]:
    """Each digest in rising order, with its first span's start and length, and how many it has."""
    lowest = 0
    while lowest < 2**64:
        # Unsigned, for the digests.
        kept = np.empty((0, 4), np.uint64)
        for documents in spans.corpus.documents():
            starts, lengths = spans.choose(documents)
            wanted = (lengths > 0) & (documents.digests >= lowest)
            if len(kept) == _RECORDS_A_PASS:
                wanted &= documents.digests <= kept[-1, 0]
            columns = documents.digests, starts, lengths, np.ones_like(starts)
            both = np.vstack([kept, np.stack([x[wanted].astype(np.uint64) for x in columns], 1)])
            _, first, group = np.unique(both[:, 0], return_index=True, return_inverse=True)
            kept = both[first[:_RECORDS_A_PASS]]
            kept[:, 3] = np.bincount(group, both[:, 3].astype(float))[:_RECORDS_A_PASS]
        yield from (row.tolist() for row in kept)
        lowest = int(kept[-1, 0]) + 1 if len(kept) == _RECORDS_A_PASS else 2**64


def _last_labels(
    corpus: Corpus, start: int, stop: int, wanted: int, known: np.ndarray
) -> tuple[list[tuple[int, int]], int]:
    """The starts and stops of a span's last `wanted` labels, and how many labels those have."""
    ranges: list[tuple[int, int]] = []
    found = 0
    while stop > start and found < wanted:
        low = max(start, stop - _BLOCK)
        at = low + known.take(corpus.tokens(low, stop - low)).nonzero()[0][found - wanted :]
        runs = [at] if len(at) else []
        if runs and at[-1] - at[0] - len(at) >= _LONGEST_GAP - 1:
            runs = np.split(at, np.flatnonzero(np.diff(at) > _LONGEST_GAP) + 1)
        for run in reversed(runs):
            goes_on = ranges and ranges[-1][0] - run[-1] <= _LONGEST_GAP
            ranges.append((int(run[0]), ranges.pop()[1] if goes_on else int(run[-1]) + 1))
        found, stop = found + len(at), low
    return ranges[::-1], found


def _records(corpus: Corpus, which: Callable[[Documents], np.ndarray]) -> Spans:
    return Spans(corpus, lambda documents: (documents.starts, documents.lengths * which(documents)))
