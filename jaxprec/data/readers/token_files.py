"""Token ids that are read where they lie: Megatron's `.bin` and `.idx`, and arrays."""

import dataclasses
import functools
import io
import math
import os
import struct
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from jaxprec.data.readers.paths import beside
from jaxprec.data.readers.remote import File, RemoteFile
from jaxprec.data.readers.text import read_head, reading
from jaxprec.errors import InputError
from jaxprec.files import refuse_lfs_pointer

Bounds = tuple[np.ndarray, np.ndarray]
"""The starts and the stops of documents, in tokens from a file's first."""

# A magic string, the version, the code of the ids' type, and the lengths of the index's arrays.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS, _TOKENS = 1 << 16, 1 << 20
_OPEN_FILES = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Integers:
    """An array that begins `offset` bytes into a file.

    It is not mapped into memory, where a file that is cut short would end the process by SIGBUS.
    """

    path: File
    dtype: np.dtype
    offset: int = 0

    def read(self, start: int, length: int) -> np.ndarray:
        at, size = self.offset + int(start) * self.dtype.itemsize, int(length) * self.dtype.itemsize
        if isinstance(self.path, RemoteFile):
            data = self.path.read_at(at, size)
        else:
            with reading(self.path):
                opened = _opened(self)
                data = os.pread(opened.descriptor, size, at)
        if len(data) != size:
            raise InputError(f"{self.path} is cut off before byte {at + size:,}. Get a new copy.")
        return np.frombuffer(data, self.dtype)

    def ids(self, start: int, length: int, vocab_size: int) -> np.ndarray:
        """As `read`, and in the narrowest type. A device would take a wrong id without a word."""
        if (at := first_unknown(ids := self.read(start, length), vocab_size)) is not None:
            raise InputError(f"{self.path}, token {start + at:,}: {unknown(ids[at], vocab_size)}")
        return ids.astype(np.min_scalar_type(vocab_size - 1), copy=False)


def first_unknown(ids: np.ndarray, vocab_size: int) -> int | None:
    lowest = 0 if ids.dtype.kind == "u" else int(ids.min(initial=0))
    if lowest >= 0 and int(ids.max(initial=0)) < vocab_size:
        return None
    return int(((ids < 0) | (ids >= vocab_size)).argmax())


def unknown(id: int, vocab_size: int) -> str:
    return (
        f"the id {id} is not among the tokenizer's {vocab_size:,}. Set data.tokenizer to the one "
        "that made the file, or else data.vocab_size and data.eos_id."
    )


class Megatron:
    """The index gives each sequence's length and offset, and each document's first sequence."""

    def __init__(self, path: File):
        if (index := beside(path, ".idx")) is None:
            raise InputError(
                f"{path} is Megatron's, but has no .idx file beside it. Copy that too."
            )
        refuse_lfs_pointer(head := read_head(index), index)
        magic, version, code, sequences, edges = _HEADER.unpack_from(head.ljust(_HEADER.size))
        if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
            raise InputError(
                f"{index} is not Megatron's index of integers, in version 1: it opens with "
                f"{head[:18]!r}. Write it again with Megatron's tools/preprocess_data.py."
            )
        at = np.cumsum([_HEADER.size, 4 * sequences, 8 * sequences, 8 * edges], dtype=object)
        if (size := index.stat().st_size) != at[-1]:
            fix = "Multimodal data is not read" if size == at[-1] + sequences else "Get a new copy"
            raise InputError(f"{index} has {size:,} bytes, and should have {at[-1]:,}. {fix}.")
        self._lengths, self._offsets, self._edges = (
            Integers(index, np.dtype(dtype), offset)
            for dtype, offset in zip(("<i4", "<i8", "<i8"), at, strict=False)
        )
        self.tokens, self._sequences = Integers(path, np.dtype(_DTYPES[code])), sequences
        # Some writers mark no document. Each sequence is then one.
        self._has_edges, self._count = edges > 1, edges - 1 if edges > 1 else sequences
        end = int(self._places(sequences - 1, sequences)[-1]) if sequences else 0
        if (end := end * self.tokens.dtype.itemsize) != (size := path.stat().st_size):
            refuse_lfs_pointer(read_head(path), path)
            raise InputError(
                f"{path} has {size:,} bytes, but its index describes {end:,}. One of the two is "
                "cut off, or belongs to another corpus. Get a new copy of both."
            )

    def documents(self, start: int, stop: int) -> Iterator[Bounds]:
        """Those between two byte offsets, taking them all to be of one size."""
        low, high = (at * self._count // self.tokens.path.stat().st_size for at in (start, stop))
        for first in range(low, high, _DOCUMENTS):
            last = min(first + _DOCUMENTS, high)
            edges = np.arange(first, last + 1)
            if self._has_edges:
                edges = self._edges.read(first, len(edges))
            lowest = 0 if first == 0 else max(edges[0], 0)
            highest = self._sequences if last == self._count else min(edges[-1], self._sequences)
            if (edges[0], edges[-1]) != (lowest, highest) or (np.diff(edges) < 0).any():
                raise self._damaged("documents")
            if highest > lowest:
                places = self._places(int(lowest), int(highest))[edges - lowest]
                yield places[:-1], places[1:]

    def _places(self, first: int, last: int) -> np.ndarray:
        """The first token of each of these sequences, and of the next."""
        lengths = self._lengths.read(first, last - first)
        offsets = self._offsets.read(first, min(last + 1, self._sequences) - first)
        itemsize = self.tokens.dtype.itemsize
        start = np.int64(max(offsets[0], 0) // itemsize if first else 0)
        places = np.cumsum(np.append(start, lengths))
        if lengths.min() < 0 or (places[: len(offsets)] * itemsize != offsets).any():
            raise self._damaged("sequences")
        return places

    def _damaged(self, what: str) -> InputError:
        return InputError(
            f"{self._lengths.path} is damaged: its {what} do not follow one another from the first "
            "to the last. Get a new copy."
        )


class TokenArray:
    """A `.npy` file, or bare ids of `dtype`. A document ends at a separator, or with its row.

    Args:
      separators: The ids that lie between documents.
      padding: The one that does so too, if the array has rows.
    """

    def __init__(self, path: File, dtype: str | None, separators: Sequence[int], padding: int):
        refuse_lfs_pointer(head := read_head(path), path)
        size = path.stat().st_size
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            self.tokens, shape = _npy(path)
        elif dtype is not None:
            self.tokens = Integers(path, np.dtype(dtype).newbyteorder("<"))
            shape = (-(-size // self.tokens.dtype.itemsize),)
        else:
            raise InputError(
                f"{path} has neither NumPy's header nor Megatron's .idx file beside it. If it "
                "holds bare token ids, set data.token_dtype to their type, such as uint16. If it "
                "holds something else, set data.format."
            )
        self._total, self._row = math.prod(shape), shape[-1]
        self._separators = list({*separators, *[padding] * (len(shape) == 2)})
        if size != (expected := self.tokens.offset + self._total * self.tokens.dtype.itemsize):
            raise InputError(
                f"{path} has {size:,} bytes, and should have {expected:,} for {self._total:,} ids "
                f"of {self.tokens.dtype}. Get a new copy."
            )

    def documents(self, start: int, stop: int) -> Iterator[Bounds]:
        """Those that open between two byte offsets."""
        low, high = (at * self._total // self.tokens.path.stat().st_size for at in (start, stop))
        opens = np.empty(0, np.int64)
        for at in range(low, self._total + 1, _TOKENS):
            if at >= high and not len(opens):
                return
            # From the token before these. Before the first and after the last, there is no text.
            first, last = max(at - 1, 0), min(at + _TOKENS, self._total)
            is_text = ~np.isin(self.tokens.read(first, last - first), self._separators, kind="sort")
            is_text = np.pad(is_text, (int(at == 0), int(at + _TOKENS > self._total)))
            is_edge = is_text[:-1] != is_text[1:]
            is_edge[-at % self._row :: self._row] = True
            edges = np.flatnonzero(is_edge)
            opens = np.append(opens, at + edges[is_text[edges + 1] & (at + edges < high)])
            if len(opens):
                closes = at + edges[is_text[edges] & (at + edges > opens[0])][: len(opens)]
                if len(closes):
                    yield opens[: len(closes)], closes
                opens = opens[len(closes) :]


def _npy(path: File) -> tuple[Integers, tuple[int, ...]]:
    """Only its header is parsed, so nothing is ever unpickled."""
    with reading(path), path.open("rb") as file:
        head, numpy = io.BytesIO(file.read(1 << 14)), np.lib.format
        is_first = numpy.read_magic(head) == (1, 0)
        read = numpy.read_array_header_1_0 if is_first else numpy.read_array_header_2_0
        shape, by_column, dtype = read(head)
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise InputError(
            f"{path} must hold integers in one or two dimensions, row by row, but has {dtype} of "
            f"shape {shape}{', column by column' * by_column}. Save such an array of token ids, "
            "with np.save(file, np.ascontiguousarray(ids))."
        )
    return Integers(path, dtype, head.tell()), shape


class _Descriptor:
    def __init__(self, path: str):
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@functools.lru_cache(_OPEN_FILES)
def _opened(array: Integers) -> _Descriptor:
    return _Descriptor(str(array.path))
