"""What is particular to DNA: which labels count, and the baseline to beat."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxprec.data.packing import IGNORED
from jaxprec.data.split import Spans
from jaxprec.errors import InputError

_BASES = list(b"ACGTacgt")
_BASELINE_TOKENS = 20_000_000
_BASELINE_RECORDS = 20_000
_PIECE = 1 << 18


def label_table(*, mask_ambiguous: bool, uppercase: bool) -> np.ndarray:
    """The label that each byte gets."""
    labels = np.arange(256, dtype=np.int32)
    if uppercase:
        labels[ord("a") : ord("z") + 1] -= ord("a") - ord("A")
    return np.where(np.isin(labels, _BASES), labels, IGNORED) if mask_ambiguous else labels


def ambiguous_fraction(histogram: np.ndarray) -> float:
    return float(1 - histogram[_BASES].sum() / histogram.sum())


def check_is_dna(histogram: np.ndarray, path: object, fix: str) -> None:
    bases = histogram[_BASES].sum()
    uracil, gaps = histogram[list(b"Uu")].sum(), histogram[list(b"Nn-.")].sum()
    if uracil > 0.1 * bases and uracil > histogram[list(b"Tt")].sum():
        raise InputError(f"{path} looks like RNA, but the model reads DNA. Replace U with T.")
    if bases <= 0.6 * (histogram.sum() - gaps):
        raise InputError(
            f"{path} does not look like DNA: only {bases / histogram.sum():.0%} of it is A, C, G "
            f"or T. {fix}"
        )


def markov_loss(train: Spans, held_out: Spans, order: int = 2) -> float:
    """Held-out nats a base of a Markov model with add-one smoothing, ignoring case.

    Large data is counted by its first 20M bases.
    """
    fitted, seen = (_count_words(spans, order + 1).reshape(-1, 4) for spans in (train, held_out))
    log_probability = np.log((fitted + 1) / (fitted + 1).sum(1, keepdims=True))
    return float(-(seen * log_probability).sum() / max(seen.sum(), 1))


def _count_words(spans: Spans, width: int) -> np.ndarray:
    # In base 5, where the fifth digit is any other letter, or the gap between two records.
    digit = np.full(256, 4, np.uint8)
    digit[_BASES] = [0, 1, 2, 3] * 2
    digits = np.frombuffer(b" ".join(_sample(spans)).translate(digit.tobytes()), np.uint8)
    counts = np.zeros(5**width, np.int64)
    for start in range(0, len(digits) - width + 1, _PIECE):
        piece = digits[start : start + _PIECE + width - 1]
        words = np.zeros(len(piece) - width + 1, np.min_scalar_type(len(counts)))
        for place in range(width):
            words = words * 5 + piece[place:][: len(words)]
        counts += np.bincount(words, minlength=len(counts))
    return counts.reshape([5] * width)[(slice(4),) * width]


def _sample(spans: Spans) -> Iterator[bytes]:
    left = _BASELINE_TOKENS
    records = (record for block in spans.blocks() for record in zip(*block, strict=True))
    for start, length in itertools.islice(records, _BASELINE_RECORDS):
        yield spans.corpus.tokens(int(start), min(int(length), left)).tobytes()
        if (left := left - int(length)) <= 0:
            return
