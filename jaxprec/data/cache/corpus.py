"""A finished token cache, read from disk as it is needed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprec.data.cache.arrays import Array, Extent
from jaxprec.data.cache.store import Summary, name_for

INDEX = np.dtype([("length", "<i8"), ("digest", "<u8")])
"""A document's entry. Its digest finds its copies."""

_BLOCK = 1 << 18
_NEAR = 1 << 15


class Documents(NamedTuple):
    """Neighbouring documents. `starts` count from the corpus's first token."""

    starts: np.ndarray
    lengths: np.ndarray
    digests: np.ndarray


class Corpus:
    """The documents of some files, end to end. Empty ones are left out. It can be pickled.

    Args:
      tokens: Those that are read in place. None reads the cache's own.
      threads: How many reads to wait for at once, if each is slow to begin.

    Attributes:
      histogram: How often each token id occurs. DNA is counted as upper case, and text that is read
        in place is not counted.
      fingerprint: A hash of all the documents, whatever the files' names, formats or encodings.
    """

    def __init__(
        self,
        folder: Path,
        summary: Summary,
        dtype: np.dtype,
        tokens: Array | None = None,
        threads: int = 0,
    ):
        def array(kind: str, dtype: np.dtype) -> Array:
            return Array([Extent(folder / name, *at) for name, *at in summary[kind]], dtype)

        tokens = array("tokens", dtype) if tokens is None else tokens
        self._index, self._threads = array("index", INDEX), threads
        self.folder, self.total, self.count = folder, len(tokens), len(self._index)
        self.tokens = tokens.read
        self.dtype, self.histogram = dtype, np.array(summary["histogram"], np.int64)
        self.fingerprint: str = summary["fingerprint"]

    def stem(self, label: str, key: object) -> Path:
        """For what is worked out from these documents. Files named from it go when they go."""
        return self.folder / name_for(f"{label}-{self.fingerprint}", key)

    def map(self, read: Callable[..., Any], *arguments: Iterable) -> Iterable:
        """The built-in, for a function that reads tokens."""
        if not self._threads:
            return map(read, *arguments)
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(read, *arguments))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> Iterator[bytes]:
        """The tokens of each of some sorted ranges. Near neighbours are read together."""

        def read(own: np.ndarray) -> list[bytes]:
            tokens = self.tokens(first := int(own[0, 0]), int(own[-1, 1]) - first).data
            return [tokens[start:stop].tobytes() for start, stop in (own - first).tolist()]

        groups = np.flatnonzero(np.diff(starts // _NEAR)) + 1
        ranges = filter(len, np.split(np.stack([starts, starts + lengths], 1), groups))
        return (tokens for own in self.map(read, ranges) for tokens in own)

    def documents(self) -> Iterator[Documents]:
        """In blocks of a fixed size, whichever files and shards they came from."""
        start = 0
        for entries in self._index.blocks(_BLOCK):
            ends = start + np.cumsum(entries["length"])
            yield Documents(ends - entries["length"], entries["length"], entries["digest"])
            start = int(ends[-1])
