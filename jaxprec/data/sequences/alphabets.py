"""What is particular to DNA and to protein: their checks, their labels, and a baseline to beat."""

import string

import numpy as np

from jaxprec.data.sequences.packing import IGNORED
from jaxprec.data.sequences.split import Spans
from jaxprec.data.tokenizers import ByteTokenizer, ProteinTokenizer, Tokenizer
from jaxprec.errors import InputError

_BASES = list(b"ACGTacgt")
_BASELINE_TOKENS = 20_000_000
_BASELINE_RECORDS = 20_000
_CHUNK = 1 << 18


def check_tokenizer(alphabet: str, tokenizer: Tokenizer) -> None:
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


def check_letters(alphabet: str, tokenizer: Tokenizer, histogram: np.ndarray, path: object) -> None:
    """Raises unless these counts of each token id are the alphabet's. DNA's are of capitals."""
    if alphabet == "text":
        return

    def count(letters: str) -> int:
        return int(histogram[list({*tokenizer.encode(letters)})].sum())

    total, bases = histogram.sum(), count("ACGT")
    if alphabet == "dna" and count("U") > max(0.1 * bases, count("T")):
        raise InputError(f"{path} looks like RNA, but the model reads DNA. Replace U with T.")
    if alphabet == "dna" and bases <= 0.6 * (total - count("N-.")):
        raise InputError(
            f"{path} does not look like DNA: only {bases / total:.0%} of it is A, C, G or T. "
            "For other data, set data.alphabet=text or data.alphabet=protein."
        )
    # A few peptides can be all alanine and glycine.
    if alphabet == "protein" and total >= 100 and count("ACGTUN") / total > 0.95:
        raise InputError(
            f"{path} looks like DNA or RNA, but the model reads protein. Translate it."
        )
    # Real proteins have almost no O or U. English is a tenth those two.
    if alphabet == "protein" and (usual := count("ACDEFGHIKLMNPQRSTVWYX-.") / total) < 0.9:
        raise InputError(
            f"{path} does not look like protein: only {usual:.0%} of it is the usual amino acids. "
            "Give a file of proteins."
        )


def known_ids(alphabet: str, tokenizer: Tokenizer) -> np.ndarray:
    """Whether each token id is worth scoring, as a gap, an N in DNA and an X in protein are not."""
    ids = np.arange(tokenizer.vocab_size)
    if alphabet != "protein":
        return np.isin(ids, _BASES if alphabet == "dna" else ids)
    letters = string.ascii_letters.replace("X", "").replace("x", "")
    residues = {int(tokenizer.encode(letter)[-1]) for letter in letters} - tokenizer.special_ids
    return np.isin(ids, list(residues))


def dna_labels(mask_ambiguous: bool, uppercase: bool) -> np.ndarray:
    """The label that each byte gets."""
    labels = np.arange(256, dtype=np.int32)
    if uppercase:
        labels[ord("a") : ord("z") + 1] -= ord("a") - ord("A")
    return np.where(np.isin(labels, _BASES), labels, IGNORED) if mask_ambiguous else labels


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
    for chunk in (digits[at : at + _CHUNK + 2] for at in range(0, len(digits), _CHUNK)):
        counts += np.bincount(25 * chunk[:-2] + 5 * chunk[1:-1] + chunk[2:], minlength=125)
    return counts.reshape(5, 5, 5)[:4, :4, :4]
