"""Sets of evenly spread 64-bit keys. Each is one array."""

import numpy as np

from jaxprec.data.cache.arrays import Writer

_EMPTY = np.uint64(2**64 - 1)
_SLOTS_A_KEY = 1.5
_BITS_A_KEY = 10
_BLOCK = 1 << 16


def write_table(file: Writer, keys: np.ndarray) -> int:
    """A hash table with linear probing, its keys in order. Gives the `slots` for `in_table`.

    It sorts `keys` in place.
    """
    keys.sort()
    slots, filled = int(len(keys) * _SLOTS_A_KEY) + 1, 0
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        block = block[np.append(True, block[1:] != block[:-1])]
        ranks = np.arange(len(block))
        # Each goes to its own slot, or else to the one after the key before it.
        at = np.maximum.accumulate(np.maximum(_slot(block, slots) - filled - ranks, 0)) + ranks
        table = np.full(at[-1] + 1, _EMPTY)
        table[at] = block
        file.write(table.tobytes())
        filled += len(table)
    file.write(np.full(max(slots - filled, 0) + 1, _EMPTY).tobytes())
    return slots


def in_table(table: np.ndarray, slots: int, keys: np.ndarray) -> np.ndarray:
    found, going, at = np.zeros(len(keys), bool), np.arange(len(keys)), _slot(keys, slots)
    while len(going):
        seen = table.take(at)
        found[going[seen == keys]] = True
        (further,) = (seen < keys).nonzero()
        going, at, keys = going.take(further), at.take(further) + 1, keys.take(further)
    return found


def new_filter(keys: int) -> np.ndarray:
    """An empty Bloom filter with the capacity for that many."""
    return np.zeros(1 << (keys * _BITS_A_KEY // 8 + 1).bit_length(), np.uint8)


def add_to_filter(bloom: np.ndarray, keys: np.ndarray) -> None:
    byte, bits = _bits(bloom, keys)
    # Of the keys in one byte, a round sets only the last. It is still faster than `bitwise_or.at`.
    while len(byte):
        bloom[byte] = bloom.take(byte) | bits
        missed = bloom.take(byte) & bits != bits
        byte, bits = byte[missed], bits[missed]


def in_filter(bloom: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """True for a few in a hundred of other keys too."""
    byte, bits = _bits(bloom, keys)
    return bloom.take(byte) & bits == bits


def _slot(keys: np.ndarray, slots: int) -> np.ndarray:
    """It rises with the key."""
    return (keys * (slots / 2**64)).astype(np.int64)


def _bits(bloom: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A byte, and two of its bits."""
    first = keys >> 64 - (len(bloom).bit_length() - 1) - 6
    low = first.astype(np.uint8)
    return (first >> 6).view(np.int64), 1 << (low & 7) | 1 << (low >> 3 & 7)
