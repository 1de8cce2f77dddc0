"""Documents to fixed-length rows: overlapping windows, packed."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jaxprec.data.cache.arrays import Table, new_array
from jaxprec.data.cache.store import Summary, write_summary
from jaxprec.data.dataset import Batch
from jaxprec.data.sequences.split import Ranges
from jaxprec.data.sequences.withheld import Withheld
from jaxprec.data.tokenizers import Tokenizer

IGNORED = -100
"""The label of a position that is not in the loss."""

Fill = Literal["cut", "whole", "pad"]

# Each row is a place, a start and a length. The place is a document's first row in the table of
# full windows, and a window's offset in the rows laid end to end in that of short ones. A last row
# gives the end.
_TABLES = ".full", ".short"
_LETTERS, _PAIRED = b"ACGTRYKMBVDH", b"TGCAYRMKVBHD"
_COMPLEMENT = bytes.maketrans(_LETTERS + _LETTERS.lower(), _PAIRED + _PAIRED.lower())


class Packing(NamedTuple):
    """Each document is split into windows of up to `seq_len` tokens, BOS and EOS included.

    A full window is a row. The short ones that end the documents are shuffled, and go into rows by
    `fill`: "cut" lets one overflow into the next row, without a new BOS; "whole" moves it there;
    "pad" gives each its own row.
    """

    seq_len: int
    overlap: int
    fill: Fill

    @property
    def body(self) -> int:
        return self.seq_len - 2

    @property
    def stride(self) -> int:
        return self.body - self.overlap


def write_tables(stem: Path, blocks: Iterable[Ranges], packing: Packing) -> Summary:
    """Write the tables that `PackedRows` reads."""
    rows = filled = 0
    files = [stem.with_suffix(suffix) for suffix in _TABLES]
    with new_array(files[0]) as full, new_array(files[1]) as short:
        for number, (starts, lengths) in enumerate(blocks):
            strides = -(-np.maximum(lengths - packing.body, 0) // packing.stride)
            skipped = strides * packing.stride
            is_short = lengths - skipped < packing.body
            windows = strides + ~is_short
            ends = rows + np.cumsum(windows)
            full.write(np.stack([ends - windows, starts, lengths], 1)[windows > 0].tobytes())
            rows += int(windows.sum())

            # Not by the run's seed, so that one cache serves every seed.
            order = np.random.RandomState(number).permutation(is_short.nonzero()[0])
            last_lengths = (lengths - skipped)[order]
            at, filled = _lay_out(last_lengths + 2, filled, packing)
            short.write(np.stack([at, (starts + skipped)[order], last_lengths], 1).tobytes())
        for file, end in [(full, rows), (short, filled)]:
            file.write(np.array([end, 0, 0]).tobytes())
    return write_summary(stem, files)


class PackedRows:
    """A random-access source of rows. Its tables stay on disk.

    A row has `input_ids`, `segment_ids` (from 1; 0 is padding) and `labels`: the next token of
    the same window, as `label_of` maps it. EOS is a label only where the document does end.

    `tokens` takes a start and a length. What is `withheld` is no label. `map_reads` is the
    corpus's `map`.
    """

    def __init__(
        self,
        stem: Path,
        tokens: Callable[[int, int], np.ndarray],
        packing: Packing,
        tokenizer: Tokenizer,
        label_of: np.ndarray,
        withheld: Withheld | None = None,
        map_reads: Callable[..., Iterable[np.ndarray]] = map,
    ):
        self._tokens, self._tokenizer, self._label_of = tokens, tokenizer, label_of.astype(np.int32)
        self.packing, self.withheld, self._map_reads = packing, withheld, map_reads
        self._full, self._short = tables = [Table(stem.with_suffix(s), 3) for s in _TABLES]
        self._full_rows, filled = (int(table.read(len(table) - 1, 1)[0, 0]) for table in tables)
        self._rows = self._full_rows - (-filled // packing.seq_len)

    def __len__(self) -> int:
        return self._rows

    def batch(
        self, indices: Sequence[int], is_reversed: Callable[[int, int], bool] | None = None
    ) -> Batch:
        """An index past the last row gives a row of padding.

        `is_reversed` gets a row's number in the batch and a window's start, and says whether that
        window of DNA is read from the other strand.
        """
        # Each row has a margin on either side, for the windows that overhang it.
        row, shape = self.packing.seq_len, (len(indices), 3 * self.packing.seq_len)
        ids, segments, scored = (np.zeros(shape, t) for t in (np.int32, np.int32, bool))
        ids[:, row : 2 * row + 1] = self._tokenizer.pad_id
        windows = [
            (n, segment, *window)
            for n, index in enumerate(indices)
            for segment, window in enumerate(self._windows(index), 1)
        ]
        bodies = self._map_reads(self._tokens, [w[3] for w in windows], [w[4] for w in windows])
        for window, body in zip(windows, bodies, strict=True):
            (n, segment, place, start, length, opens, ends), direction = window, 1
            if is_reversed and is_reversed(n, start):
                body = np.frombuffer(body.tobytes()[::-1].translate(_COMPLEMENT), np.uint8)
                ends, direction = opens, -1
            wrapped = self._tokenizer.wrap(body)
            at, end = row + place, row + place + len(wrapped)
            ids[n, at:end], segments[n, at:end], scored[n, at + 1 : end] = wrapped, segment, 1
            if not ends and wrapped[-1] != body[-1]:
                scored[n, end - 1] = False
            if self.withheld is not None:
                at += int(wrapped[0] != body[0])
                self.withheld.clear(scored[n, at : at + length][::direction], start)
        own, following = np.s_[:, row : 2 * row], np.s_[:, row + 1 : 2 * row + 1]
        labels = self._label_of.take(ids[following])
        labels[~scored[following]] = IGNORED
        return {"input_ids": ids[own].copy(), "segment_ids": segments[own].copy(), "labels": labels}

    def _windows(self, index: int) -> Iterator[tuple[int, int, int, bool, bool]]:
        """Where each one's BOS falls in the row, its start and length, and whether it is known to
        open its document, and to end it.
        """
        packing = self.packing
        if index < self._full_rows:
            first_row, start, length = next(self._full.rows_from(index))
            skipped = (index - first_row) * packing.stride
            yield 0, start + skipped, packing.body, not skipped, skipped + packing.body >= length
            return
        begin = (index - self._full_rows) * packing.seq_len
        for place, start, length in self._short.rows_from(begin):
            if place >= begin + packing.seq_len or not length:
                return
            yield place - begin, start, length, False, True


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
