"""A finished token cache, read from disk as it is needed."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxprec.data.parts import INDEX
from jaxprec.data.store import Summary

_BLOCK = 1 << 18
# Each map holds a file descriptor.
_MAPPED_PARTS = 128


class Documents(NamedTuple):
    """Neighbouring documents. `starts` count from the corpus's first token."""

    starts: np.ndarray
    lengths: np.ndarray
    digests: np.ndarray


class Corpus:
    """The documents of some files, end to end. Empty ones are left out.

    Attributes:
      histogram: How often each token id occurs. DNA is counted as upper case.
      fingerprint: A hash of all the documents, whatever the files' names, formats or encodings.
    """

    def __init__(self, folder: Path, summary: Summary, dtype: np.dtype):
        self.folder, self._dtype = folder, dtype
        self.histogram = np.array(summary["histogram"], np.int64)
        self.fingerprint: str = summary["fingerprint"]
        sizes = summary["sizes"]
        self._parts, self._indexes = summary["tokens"], summary["indexes"]
        self.count: int = sum(sizes[name] for name in self._indexes) // INDEX.itemsize
        lengths = (sizes[name] // dtype.itemsize for name in self._parts)
        self._part_starts = [0, *itertools.accumulate(lengths)]
        self._map = functools.lru_cache(_MAPPED_PARTS)(functools.partial(_map, folder, dtype))

    @property
    def total(self) -> int:
        return self._part_starts[-1]

    def tokens(self, start: int, length: int) -> np.ndarray:
        number = bisect.bisect_right(self._part_starts, start) - 1
        at = start - self._part_starts[number]
        pieces = [self._map(self._parts[number])[at : at + length]]
        # Only a text file's one document can go on in the next parts.
        while (length := length - len(pieces[-1])) > 0:
            start += len(pieces[-1])
            number = bisect.bisect_right(self._part_starts, start) - 1
            pieces.append(self._map(self._parts[number])[:length])
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    def documents(self) -> Iterator[Documents]:
        """In blocks of a fixed size, whichever files and parts they came from."""
        start = 0
        for entries in self._blocks():
            ends = start + np.cumsum(entries["length"])
            yield Documents(ends - entries["length"], entries["length"], entries["digest"])
            start = int(ends[-1])

    def _blocks(self) -> Iterator[np.ndarray]:
        size, block = _BLOCK * INDEX.itemsize, b""
        for name in self._indexes:
            with (self.folder / name).open("rb") as file:
                while len(block := block + file.read(size - len(block))) == size:
                    yield np.frombuffer(block, INDEX)
                    block = b""
        if block:
            yield np.frombuffer(block, INDEX)


def _map(folder: Path, dtype: np.dtype, name: str) -> np.ndarray:
    return np.asarray(np.memmap(folder / name, dtype, "r"))
