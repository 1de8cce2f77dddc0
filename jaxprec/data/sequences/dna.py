"""What is particular to DNA: which labels count, and the baseline to beat."""

import numpy as np

from jaxprec.data.sequences.packing import IGNORED
from jaxprec.data.sequences.split import Spans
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


def markov_loss(train: Spans, held_out: Spans) -> float:
    """Held-out nats a base of an order-2 Markov model with add-one smoothing, ignoring case.

    Large data is counted by its first 20M bases.
    """
    fitted, seen = _count_triplets(train), _count_triplets(held_out)
    log_probability = np.log((fitted + 1) / (fitted + 1).sum(-1, keepdims=True))
    return float(-(seen * log_probability).sum() / max(seen.sum(), 1))


def _count_triplets(spans: Spans) -> np.ndarray:
    ranges = np.empty((2, 0), np.int64)
    for block in spans.blocks():
        if (ranges := np.hstack([ranges, block])).shape[1] >= _BASELINE_RECORDS:
            break
    starts, lengths = ranges[:, :_BASELINE_RECORDS]
    lengths = np.diff(np.minimum(lengths.cumsum(), _BASELINE_TOKENS), prepend=0)
    text = b" ".join(spans.corpus.gather(starts[lengths > 0], lengths[lengths > 0]))
    # In base 5, where the fifth digit is any other letter, or the gap between two records.
    digit = np.full(256, 4, np.uint8)
    digit[_BASES] = [0, 1, 2, 3] * 2
    digits, counts = np.frombuffer(text.translate(digit.tobytes()), np.uint8), np.zeros(125, int)
    for piece in (digits[at : at + _PIECE + 2] for at in range(0, len(digits), _PIECE)):
        counts += np.bincount(25 * piece[:-2] + 5 * piece[1:-1] + piece[2:], minlength=125)
    return counts.reshape(5, 5, 5)[:4, :4, :4]
