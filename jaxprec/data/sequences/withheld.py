"""The spans of a corpus that are no training label: a sorted table in the token cache."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxprec.data.cache.arrays import digest, new_array, open_array

Bounds = tuple[np.ndarray, np.ndarray]
"""Starts, in order, and stops."""

_SPAN = np.dtype([("start", "<i8"), ("stop", "<i8")])
_BLOCK = 1 << 16


def merge(starts: np.ndarray, stops: np.ndarray) -> Bounds:
    """Spans that touch or overlap become one."""
    stops = np.maximum.accumulate(stops)
    opens = np.ones(len(starts), bool)
    opens[1:] = starts[1:] > stops[:-1]
    return starts[opens], stops[np.roll(opens, -1)]


def table_file(stem: Path) -> Path:
    return stem.with_suffix(".withheld")


def write_withheld(stem: Path, blocks: Iterable[Bounds]) -> None:
    last = np.empty((0, 2), np.int64)
    with new_array(table_file(stem)) as file:
        for starts, stops in blocks:
            spans = np.stack(merge(*np.vstack([last, np.stack([starts, stops], 1)]).T), 1)
            file.write(spans[:-1].tobytes())
            # It may go on in the next block.
            last = spans[-1:]
        file.write(last.tobytes())


class Withheld:
    """What `write_withheld` wrote at `stem`."""

    def __init__(self, stem: Path):
        self._spans = open_array(table_file(stem), _SPAN)

    def size(self) -> int:
        return sum(int((own["stop"] - own["start"]).sum()) for own in self._spans.blocks())

    def digest(self) -> str:
        return digest(self._spans.blocks())

    def within(self, start: int, length: int) -> np.ndarray:
        """For each of these tokens, whether it is withheld."""
        withheld, (first, end) = np.zeros(length, bool), self._places(start, start + length)
        for low, high in self._spans.read(first, end - first).tolist():
            withheld[max(low - start, 0) : high - start] = True
        return withheld

    def count_outside(self, other: "Withheld") -> int:
        """How many of its tokens `other` does not withhold."""
        count = self.size()
        for own in self._spans.blocks():
            first, end = other._places(int(own["start"][0]), int(own["stop"][-1]))
            for at in range(first, end, _BLOCK):
                theirs = other._spans.read(at, min(_BLOCK, end - at))
                count -= int((_before(theirs, own["stop"]) - _before(theirs, own["start"])).sum())
        return count

    def _places(self, start: int, stop: int) -> tuple[int, int]:
        """Of the spans that have a token from `start` up to `stop`."""
        return self._spans.bisect_right(start, "stop"), self._spans.bisect_right(stop - 1, "start")


def _before(spans: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How many of the spans' tokens lie before each place."""
    at = np.maximum(spans["start"].searchsorted(places) - 1, 0)
    lengths = spans["stop"] - spans["start"]
    return (np.cumsum(lengths) - lengths)[at] + np.clip(places - spans["start"][at], 0, lengths[at])
