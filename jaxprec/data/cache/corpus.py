"""A finished token cache, read from disk as it is needed."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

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

    Attributes:
      histogram: How often each token id occurs. DNA is counted as upper case.
      fingerprint: A hash of all the documents, whatever the files' names, formats or encodings.
    """

    def __init__(self, folder: Path, summary: Summary, dtype: np.dtype):
        def array(kind: str, dtype: np.dtype) -> Array:
            return Array([Extent(folder / name, *at) for name, *at in summary[kind]], dtype)

        tokens, self._index = array("tokens", dtype), array("index", INDEX)
        self.folder, self.total, self.count = folder, len(tokens), len(self._index)
        self.tokens = tokens.read
        self.dtype, self.histogram = dtype, np.array(summary["histogram"], np.int64)
        self.fingerprint: str = summary["fingerprint"]

    def stem(self, label: str, key: object) -> Path:
        """For what is worked out from these documents. Files named from it go when they go."""
        return self.folder / name_for(f"{label}-{self.fingerprint}", key)

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> Iterator[bytes]:
        """The tokens of each of some sorted ranges. Near neighbours are read together."""
        groups = np.flatnonzero(np.diff(starts // _NEAR)) + 1
        for own in filter(len, np.split(np.stack([starts, starts + lengths], 1), groups)):
            tokens = self.tokens(first := int(own[0, 0]), int(own[-1, 1]) - first).data
            yield from (tokens[start:stop].tobytes() for start, stop in (own - first).tolist())

    def documents(self) -> Iterator[Documents]:
        """In blocks of a fixed size, whichever files and shards they came from."""
        start = 0
        for entries in self._index.blocks(_BLOCK):
            ends = start + np.cumsum(entries["length"])
            yield Documents(ends - entries["length"], entries["length"], entries["digest"])
            start = int(ends[-1])
