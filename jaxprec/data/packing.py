"""Documents to fixed-length rows: overlapping windows, packed."""

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxprec.data.split import Spans
from jaxprec.data.tokenizer import Tokenizer
from jaxprec.errors import InputError

IGNORED = -100
"""The label of a position that is not in the loss."""

Row = dict[str, np.ndarray]
Share = tuple[int, int]
"""Which of how many equal parts of each batch a process reads."""


def own_rows(rows: int, share: Share) -> slice:
    index, count = share
    if not 0 <= index < count or rows % count:
        raise InputError(f"A batch of {rows} rows has no part {index} of {count} equal parts.")
    return slice(rows // count * index, rows // count * (index + 1))


class PackedRows:
    """A random-access source of rows, whose index takes memory by documents, not by tokens.

    Each document is cut into windows of up to `seq_len` tokens, BOS and EOS included. A full
    window is a row. The short ones that end the documents go into rows in a seeded order, by
    `fill`: "cut" lets one overflow into the next row, without a new BOS; "whole" moves it there;
    "pad" gives each its own row.

    A row has `input_ids`, `segment_ids` (from 1; 0 is padding) and `labels`: the next token of
    the same window, as `label_of` maps it. EOS is a label only where the document does end.
    """

    def __init__(
        self,
        spans: Spans,
        tokenizer: Tokenizer,
        label_of: np.ndarray,
        *,
        seq_len: int,
        overlap: int,
        fill: Literal["cut", "whole", "pad"],
        seed: int,
    ):
        self._spans, self._tokenizer, self._label_of = spans, tokenizer, label_of
        self._seq_len, self._body = seq_len, seq_len - 2
        self._stride = self._body - overlap

        strides = -(-np.maximum(spans.lengths - self._body, 0) // self._stride)
        last_length = spans.lengths - strides * self._stride
        is_short = last_length < self._body
        self._full_offsets = _offsets(strides + ~is_short)

        short = np.random.RandomState(seed).permutation(is_short.nonzero()[0])
        self._short_starts = (spans.starts + strides * self._stride)[short]
        self._short_lengths = last_length[short]
        sizes = np.where(fill == "pad", seq_len, self._short_lengths + 2)
        self._short_offsets = _whole_offsets(sizes, seq_len) if fill == "whole" else _offsets(sizes)

    def __len__(self) -> int:
        return int(self._full_offsets[-1] - (-self._short_offsets[-1] // self._seq_len))

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        row, full_rows = self.blank(), self._full_offsets[-1]
        if index < full_rows:
            document = self._full_offsets.searchsorted(index, "right") - 1
            window = index - self._full_offsets[document]
            self._place(row, 1, 0, self._spans.starts[document] + window * self._stride, self._body)
            if window * self._stride + self._body < self._spans.lengths[document]:
                row["labels"][-2] = IGNORED
            return row
        begin = (index - full_rows) * self._seq_len
        first = self._short_offsets.searchsorted(begin, "right") - 1
        end = self._short_offsets[:-1].searchsorted(begin + self._seq_len)
        for segment, window in enumerate(range(first, end), 1):
            at = self._short_offsets[window] - begin
            self._place(row, segment, at, self._short_starts[window], self._short_lengths[window])
        return row

    def blank(self) -> Row:
        fills = {"input_ids": self._tokenizer.pad_id, "segment_ids": 0, "labels": IGNORED}
        return {name: np.full(self._seq_len, fill, np.int32) for name, fill in fills.items()}

    def _place(self, row: Row, segment: int, at: int, start: int, length: int) -> None:
        """Write a window whose BOS falls at `at`, less what lies outside the row."""
        body = self._spans.tokens[start : start + length]
        ids = np.concatenate([[self._tokenizer.bos_id], body, [self._tokenizer.eos_id]])
        labels = np.append(self._label_of[ids[1:]], IGNORED)
        low, high = max(at, 0), min(at + len(ids), self._seq_len)
        row["input_ids"][low:high] = ids[low - at : high - at]
        row["labels"][low:high] = labels[low - at : high - at]
        row["segment_ids"][low:high] = segment


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])


def _whole_offsets(sizes: np.ndarray, row: int) -> np.ndarray:
    """As `_offsets`, with a gap wherever a window would cross into the next row."""

    def end_of_next(end: int, size: int) -> int:
        return end + size if end % row + size <= row else end + -end % row + size

    running: Iterator[int] = itertools.accumulate(map(int, sizes), end_of_next)
    ends = np.fromiter(running, np.int64, len(sizes))
    return np.concatenate([ends - sizes, ends[-1:] if len(ends) else [0]])
