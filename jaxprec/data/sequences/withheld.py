"""The spans of a corpus that are no training label: a sorted table in the token cache."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxprec.data.cache.arrays import Table, new_array

_CHUNK = 1 << 20


def merge(spans: np.ndarray) -> np.ndarray:
    """Each row is a start and a stop, in order of start. Spans that touch or overlap become one."""
    stops, opens = np.maximum.accumulate(spans[:, 1]), np.ones(len(spans), bool)
    opens[1:] = spans[1:, 0] > stops[:-1]
    return np.stack([spans[opens, 0], stops[np.roll(opens, -1)]], 1)


def write_withheld(stem: Path, blocks: Iterable[np.ndarray]) -> Path:
    spans = np.empty((0, 2), np.int64)
    with new_array(path := stem.with_suffix(".withheld")) as file:
        for block in blocks:
            # The last span may go on in the next block.
            spans = merge(np.vstack([spans[-1:], block]))
            file.write(spans[:-1].tobytes())
        file.write(spans[-1:].tobytes())
    return path


class Withheld(Table):
    """What `write_withheld` wrote at `stem`."""

    def __init__(self, stem: Path):
        super().__init__(stem.with_suffix(".withheld"), 2)

    def clear(self, flags: np.ndarray, start: int) -> np.ndarray:
        """`flags` are those of the tokens from `start` on. Sets each withheld one's to False."""
        for low, high in self.rows_from(start):
            if low >= start + len(flags):
                break
            flags[max(low - start, 0) : max(high - start, 0)] = False
        return flags

    def count_outside(self, other: "Withheld") -> int:
        """How many of its tokens `other` does not withhold. It must have some."""
        count = 0
        for start in range(0, self.read(len(self) - 1, 1)[0, 1], _CHUNK):
            trained = other.clear(np.ones(_CHUNK, bool), start)
            count += int(np.count_nonzero(trained) - np.count_nonzero(self.clear(trained, start)))
        return count
