"""64-bit keys for the k-mers of DNA or protein."""

import string

import numpy as np

from jaxprec.data.tokenizers import Tokenizer

SEED_EVERY = 8
"""A seed is k - 7 letters, so each k-mer holds one that starts at a multiple of 8."""

_NO_LETTER = 255
# Odd, so multiplying by them loses nothing, and moves every bit into the top ones.
_MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class Kmers:
    """32-mers of A, C, G and T, on either strand; or 20-mers of residues. Case is ignored.

    Attributes:
      codes: For each token id, its place in the alphabet.
    """

    def __init__(self, alphabet: str, tokenizer: Tokenizer):
        self.is_dna = alphabet == "dna"
        self.k, letters = (32, "ACGT") if self.is_dna else (20, string.ascii_uppercase)
        self.codes = np.full(tokenizer.vocab_size, _NO_LETTER, np.uint8)
        for code, letter in enumerate(letters):
            for ids in map(tokenizer.encode, (letter, letter.lower())):
                self.codes[ids[-1:]] = code
        self.codes[list(tokenizer.special_ids)] = _NO_LETTER


class Windows:
    """Each k tokens in a row. `breaks` are where documents start.

    Equal keys mean equal DNA. Two different peptides have one chance in 2^64 of equal keys.

    Attributes:
      valid: Whether each is a k-mer: it has no other letter, and lies in one document.
    """

    def __init__(self, kmers: Kmers, tokens: np.ndarray, breaks: np.ndarray):
        self._k, self._is_dna = kmers.k, kmers.is_dna
        codes = kmers.codes.take(tokens)
        joined = codes != _NO_LETTER
        joined = joined[1:] & joined[:-1]
        joined[breaks - 1] = False
        self.valid = _over_windows(np.logical_and, joined, self._k - 1)
        self._codes = codes & (3 if self._is_dna else 31)
        self._words = _words(self._codes, 2, 16) if self._is_dna else _words(self._codes, 5, 8)

    def keys(self, at: np.ndarray) -> np.ndarray:
        return self._keys(at, self._k)

    def seeds(self, every: int) -> np.ndarray:
        """The keys of the seeds that start at multiples of `every`."""
        starts = np.arange(0, len(self.valid) + SEED_EVERY - 1, every)
        return self._keys(starts, self._k - SEED_EVERY + 1)

    def _keys(self, at: np.ndarray, length: int) -> np.ndarray:
        keys = self._words.take(at).astype(np.uint64)
        if self._is_dna:
            # Where the two words overlap, their bits agree.
            keys = keys << 2 * (length - 16) | self._words[length - 16 :].take(at)
            return np.minimum(keys, _reverse_complement(keys) >> 64 - 2 * length) * _MIX[0]
        for offset in (length - 8) // 2, length - 8:
            keys *= _MIX[1]
            keys ^= keys >> 32
            keys += self._words[offset:].take(at)
        return keys * _MIX[0]

    def is_low_complexity(self) -> np.ndarray:
        """For each, whether at most a third of its triplets are different."""
        codes, count = self._codes.astype(np.uint16), self._k - 2
        triplets = codes[:-2] << 10 | codes[1:-1] << 5 | codes[2:]
        # One of 64 bits for each triplet counts too few, never too many, and rules most out.
        bits = np.uint64(1) << (triplets * _MIX[0] >> 58)
        low = np.bitwise_count(_over_windows(np.bitwise_or, bits, count)) <= count // 3
        windows = np.sort(np.lib.stride_tricks.sliding_window_view(triplets, count)[low])
        low[low] = 1 + (windows[:, 1:] != windows[:, :-1]).sum(1) <= count // 3
        return low


def _reverse_complement(keys: np.ndarray) -> np.ndarray:
    """Of 32 bases: the bytes change places, then their halves, then the bases of each half."""
    keys = (~keys).byteswap()
    for bits, mask in [(4, 0x0F0F0F0F0F0F0F0F), (2, 0x3333333333333333)]:
        keys = (keys & mask) << bits | keys >> bits & mask
    return keys


def _words(codes: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Each `length` codes in a row as one integer. Doubling keeps the early passes narrow."""
    words, have = codes, 1
    while have < length:
        wider = words[:-have].astype(np.min_scalar_type((1 << 2 * have * bits) - 1))
        wider *= 1 << have * bits
        wider |= words[have:]
        words, have = wider, 2 * have
    return words


def _over_windows(join: np.ufunc, values: np.ndarray, length: int) -> np.ndarray:
    """`join`, which may meet a value twice, over each `length` values in a row."""
    have = 1
    while have < length:
        step = min(have, length - have)
        values, have = join(values[:-step], values[step:]), have + step
    return values
