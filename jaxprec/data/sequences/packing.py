"""Documents to fixed-length rows: overlapping windows, packed."""

import bisect
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from jaxprec.data.cache.arrays import new_array, open_array
from jaxprec.data.sequences.split import Ranges
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError

IGNORED = -100
"""The label of a position that is not in the loss."""

Row = dict[str, np.ndarray]
Share = tuple[int, int]
"""Which of how many equal parts of each batch a process reads."""

# `at` is a document's first row in the table of full windows, and a window's place in the rows laid
# end to end in that of short ones. A last entry gives the end.
_ENTRY = np.dtype([("at", "<i8"), ("start", "<i8"), ("length", "<i8")])
_TABLES = ".full", ".short"


def own_rows(rows: int, share: Share) -> slice:
    index, count = share
    if not 0 <= index < count or rows % count:
        raise InputError(f"A batch of {rows} rows has no part {index} of {count} equal parts.")
    return slice(rows // count * index, rows // count * (index + 1))


@dataclasses.dataclass(frozen=True)
class Packing:
    """Each document is cut into windows of up to `seq_len` tokens, BOS and EOS included.

    A full window is a row. The short ones that end the documents are shuffled, and go into rows by
    `fill`: "cut" lets one overflow into the next row, without a new BOS; "whole" moves it there;
    "pad" gives each its own row.
    """

    seq_len: int
    overlap: int
    fill: Literal["cut", "whole", "pad"]

    @property
    def body(self) -> int:
        return self.seq_len - 2

    @property
    def stride(self) -> int:
        return self.body - self.overlap


def write_tables(stem: Path, blocks: Iterable[Ranges], packing: Packing) -> list[Path]:
    """Write the tables that `PackedRows` reads. Gives their files."""
    rows = filled = 0
    files = [stem.with_suffix(suffix) for suffix in _TABLES]
    with new_array(files[0]) as full, new_array(files[1]) as short:
        for number, (starts, lengths) in enumerate(blocks):
            strides = -(-np.maximum(lengths - packing.body, 0) // packing.stride)
            skipped = strides * packing.stride
            is_short = lengths - skipped < packing.body
            windows = strides + ~is_short
            ends = rows + np.cumsum(windows)
            full.write(_table(ends - windows, starts, lengths)[windows > 0].tobytes())
            rows += int(windows.sum())

            # Not by the run's seed, so that one cache serves every seed.
            order = np.random.RandomState(number).permutation(is_short.nonzero()[0])
            last_lengths = (lengths - skipped)[order]
            at, filled = _lay_out(last_lengths + 2, filled, packing)
            short.write(_table(at, (starts + skipped)[order], last_lengths).tobytes())
        for file, end in [(full, rows), (short, filled)]:
            file.write(np.array((end, 0, 0), _ENTRY).tobytes())
    return files


class PackedRows:
    """A random-access source of rows. Its tables stay on disk.

    A row has `input_ids`, `segment_ids` (from 1; 0 is padding) and `labels`: the next token of
    the same window, as `label_of` maps it. EOS is a label only where the document does end.

    `tokens` and `withheld` take a start and a length. The second flags tokens as no label.
    """

    def __init__(
        self,
        stem: Path,
        tokens: Callable[[int, int], np.ndarray],
        packing: Packing,
        tokenizer: Tokenizer,
        label_of: np.ndarray,
        withheld: Callable[[int, int], np.ndarray] | None = None,
    ):
        self._tokens, self._tokenizer, self._label_of = tokens, tokenizer, label_of.astype(np.int32)
        self._packing, self._seq_len, self._withheld = packing, packing.seq_len, withheld
        tables = [open_array(stem.with_suffix(suffix), _ENTRY) for suffix in _TABLES]
        self._full, self._short = tables
        self._full_rows, filled = (int(t.read(len(t) - 1, 1)["at"][0]) for t in tables)
        self._rows = self._full_rows - (-filled // self._seq_len)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if index < self._full_rows:
            document = self._full.bisect_right(index, "at") - 1
            first_row, start, length = self._full.read(document, 1).item()
            skipped = (index - first_row) * self._packing.stride
            ends = skipped + self._packing.body >= length
            return self._row([(0, start + skipped, self._packing.body)], 0, ends)
        begin = (index - self._full_rows) * self._seq_len
        first = self._short.bisect_right(begin, "at") - 1
        # A window is at least three tokens long.
        near = self._short.read(first, min(self._seq_len // 3 + 2, len(self._short) - 1 - first))
        windows = near[: bisect.bisect_left(near["at"], begin + self._seq_len)]
        return self._row(windows.tolist(), begin)

    def blank(self) -> Row:
        fills = {"input_ids": self._tokenizer.pad_id, "segment_ids": 0, "labels": IGNORED}
        return {name: np.full(self._seq_len, fill, np.int32) for name, fill in fills.items()}

    def _row(self, windows: list[tuple[int, int, int]], begin: int, ends: bool = True) -> Row:
        """Each is where its BOS falls, its start and its length. The row is from `begin` on."""
        # All of each window is laid out, though the first and the last may overhang the row.
        first, (last, _, length) = windows[0][0], windows[-1]
        size = max(last + length + 2, begin + self._seq_len + 1) - first
        ids, segments = np.full(size, self._tokenizer.pad_id, np.int32), np.zeros(size, np.int32)
        ignored = np.ones(size, bool)
        for segment, (place, start, length) in enumerate(windows, 1):
            wrapped = self._tokenizer.wrap(body := self._tokens(start, length))
            at, end = place - first, place - first + len(wrapped)
            ids[at:end], segments[at:end], ignored[at + 1 : end] = wrapped, segment, False
            if self._withheld:
                at += int(wrapped[0] != body[0])
                ignored[at : at + length] |= self._withheld(start, length)
        if not ends and wrapped[-1] != body[-1]:
            ignored[end - 1] = True
        own = slice(begin - first, begin - first + self._seq_len)
        labels = self._label_of.take(ids[1:][own])
        labels[ignored[1:][own]] = IGNORED
        return {"input_ids": ids[own], "segment_ids": segments[own], "labels": labels}


def _table(at: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.stack([at, starts, lengths], axis=1).astype("<i8", copy=False)


def _lay_out(sizes: np.ndarray, filled: int, packing: Packing) -> tuple[np.ndarray, int]:
    """Where each window goes in the rows laid end to end, and how far those are then filled."""
    row = packing.seq_len

    def end_of_next(end: int, size: int) -> int:
        return end + size if end % row + size <= row else end + -end % row + size

    if packing.fill == "pad":
        sizes = np.full_like(sizes, row)
    step = end_of_next if packing.fill == "whole" else operator.add
    running: Iterable[int] = itertools.accumulate(sizes.tolist(), step, initial=filled)
    ends = np.fromiter(running, np.int64)
    return ends[1:] - sizes, int(ends[-1])
