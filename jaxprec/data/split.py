"""Choosing held-out data that training never sees."""

from typing import NamedTuple

import numpy as np

from jaxprec.data.cache import Corpus
from jaxprec.errors import InputError


class Spans(NamedTuple):
    """Documents, or parts of them, as ranges of a token array."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @property
    def total(self) -> int:
        return int(self.lengths.sum())


class Split(NamedTuple):
    train: Spans
    held_out: Spans
    description: str


def split_corpus(corpus: Corpus, fraction: float) -> Split:
    """Hold out about `fraction` of the tokens. The choice depends on the content alone.

    Whole records are held out, each with its copies. If one record is most of the data, as in a
    single genome, or whole records cannot come near the fraction, the ends of the longest are.
    """
    # Sorting by digest shuffles the records, and groups the copies.
    _, group = np.unique(corpus.digests, return_inverse=True)
    sizes = np.bincount(group, weights=corpus.lengths)
    target = fraction * sizes.sum()
    eligible = np.where(sizes <= min(2 * target, sizes.sum() / 2), sizes, 0)
    chosen = (eligible > 0) & (np.cumsum(eligible) - eligible / 2 <= target)
    if sizes.max() <= sizes.sum() / 2 and target / 2 <= sizes[chosen].sum() < sizes.sum():
        held = chosen[group]
        note = f"{held.sum():,} of {len(held):,} records"
        return Split(_records(corpus, ~held), _records(corpus, held), note)

    cut = group == sizes.argmax()
    tail = min(round(target / cut.sum()), int(corpus.lengths[cut][0] * max(fraction, 0.5)))
    if tail == 0:
        raise InputError(
            f"The data has only {len(corpus.tokens)} token(s), too few to hold out {fraction:.0%}."
            " Give a larger file, or set data.eval_path."
        )
    kept = corpus.lengths - tail * cut
    end = (corpus.starts + kept)[cut][:1]
    return Split(
        Spans(corpus.tokens, corpus.starts[kept > 0], kept[kept > 0]),
        Spans(corpus.tokens, end, np.array([tail])),
        "the end of the longest record",
    )


def split_by_file(train: Corpus, held_out: Corpus) -> Split:
    """Train on all but the records that the held-out file has too."""
    shared = np.isin(train.digests, held_out.digests)
    if shared.all():
        raise InputError(
            "Every record of data.path is also in data.eval_path, so nothing is left to train on. "
            "Give a different file, or drop data.eval_path to hold out part of data.path."
        )
    note = "data.eval_path"
    if shared.any():
        note += f"; {shared.sum():,} record(s) in both files are left out of training"
    everything = np.ones(len(held_out.lengths), bool)
    return Split(_records(train, ~shared), _records(held_out, everything), note)


def _records(corpus: Corpus, which: np.ndarray) -> Spans:
    return Spans(corpus.tokens, corpus.starts[which], corpus.lengths[which])
