"""Arrays on disk, with a checksum for each block that is verified whenever the block is read."""

import bisect
import concurrent.futures as futures
import contextlib
import functools
import itertools
import os
import struct
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from jaxprec.data.cache.store import new_file, unreadable
from jaxprec.errors import InputError

# A block is its data and then their checksum. A file's last block is short, if need be empty.
_BLOCK, _CHECKSUM = 1 << 13, 8
_DATA = _BLOCK - _CHECKSUM
_SYNCED_EVERY = 4 << 20
_LONGEST_READ = 1 << 18
_OPEN_FILES = 384
_PAGE_ROWS, _CACHED_PAGES = 128, 1 << 11


class Extent(NamedTuple):
    """Neighbouring items of one file."""

    path: Path
    start: int
    length: int


@contextlib.contextmanager
def new_array(path: Path) -> Iterator["Writer"]:
    with new_file(path) as file, futures.ThreadPoolExecutor(1) as thread:
        yield (writer := Writer(file, _seed(path), thread))
        writer.finish()


@functools.cache
def load_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """All of a file, in memory, read once by each process."""
    file = _File(path)
    whole = np.empty(size := file.size(), np.uint8)
    for at in range(0, size, _LONGEST_READ):
        whole.data[at : at + _LONGEST_READ] = b"".join(file.read(at, min(size - at, _LONGEST_READ)))
    return whole.view(dtype)


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Of their bytes, end to end."""
    running = xxhash.xxh3_64()
    for array in arrays:
        running.update(array.tobytes())
    return running.hexdigest()


class Writer:
    """Appends bytes. It keeps the disk going, so that the last sync has little to wait for."""

    def __init__(self, file: IO[bytes], seed: int, thread: futures.Executor):
        self._file, self._seed, self._thread = file, seed, thread
        self._held, self._synced, self.size = bytearray(), 0, 0
        self._sync = thread.submit(lambda: None)

    def write(self, data: bytes) -> None:
        view, start = memoryview(data), _DATA - len(self._held)
        self.size += len(view)
        self._held += view[:start]
        if len(self._held) == _DATA:
            ends = range(start, len(view) + 1, _DATA)
            self._write_blocks([self._held, *(view[end - _DATA : end] for end in ends[1:])])
            self._held = bytearray(view[ends[-1] :])
        if self.size - self._synced >= _SYNCED_EVERY and self._sync.done():
            # The system reports a failed write to one sync only.
            self._sync.result()
            self._sync, self._synced = self._thread.submit(os.fsync, self._file.fileno()), self.size

    def finish(self) -> None:
        self._write_blocks([self._held])
        self._sync.result()

    def _write_blocks(self, blocks: list[bytearray | memoryview]) -> None:
        checksums = map(xxhash.xxh3_64_digest, blocks, itertools.count(self._seed))
        self._file.write(b"".join(itertools.chain(*zip(blocks, checksums, strict=True))))
        self._seed += len(blocks)


class Array:
    """Extents end to end, read as they are needed. It can be pickled, for a worker.

    Nothing is mapped into memory, where a file that is cut short would end the process by SIGBUS.
    """

    def __init__(self, extents: Iterable[Extent], dtype: DTypeLike):
        extents = [extent for extent in extents if extent.length]
        self.dtype, self._extents = np.dtype(dtype), extents
        sizes = (extent.length * self.dtype.itemsize for extent in extents)
        self._starts = [0, *itertools.accumulate(sizes)]
        self._owner = object()

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self._extents, self.dtype)

    def __len__(self) -> int:
        return self._starts[-1] // self.dtype.itemsize

    def read(self, start: int, length: int) -> np.ndarray:
        """As `array[start : start + length]`, and read-only."""
        itemsize, starts, pieces = self.dtype.itemsize, self._starts, []
        at = int(start) * itemsize
        left = min(int(length) * itemsize, starts[-1] - at)
        while left > 0:
            number = bisect.bisect_right(starts, at) - 1
            size = min(left, starts[number + 1] - at, _LONGEST_READ)
            offset = self._extents[number].start * itemsize + at - starts[number]
            pieces += _opened(self._owner, self._extents[number].path).read(offset, size)
            at, left = at + size, left - size
        return np.frombuffer(b"".join(pieces), self.dtype)

    def blocks(self, length: int = 1 << 18) -> Iterator[np.ndarray]:
        """All the items, `length` at a time."""
        return (self.read(start, length) for start in range(0, len(self), length))


class Table(Array):
    """A file of rows of 64-bit integers, sorted by their first column."""

    def __init__(self, path: Path, columns: int):
        self._columns, self._row = columns, struct.Struct(f"<{columns}q")
        super().__init__([Extent(path, 0, _File(path).size() // self._row.size)], ("<i8", columns))
        self._pages = range(0, len(self), _PAGE_ROWS)
        # Every search begins with the same few keys, which are soon all here.
        self._key = functools.lru_cache(4 * _CACHED_PAGES)(lambda at: int(self.read(at, 1)[0, 0]))
        self._page = functools.lru_cache(_CACHED_PAGES)(
            lambda at: self.read(at, _PAGE_ROWS).data.cast("B").cast("q")
        )

    def find(self, key: int) -> int:
        """The index of the last row that opens with `key` or less, or else 0."""
        at = _PAGE_ROWS * (bisect.bisect_right(self._pages, key, 1, key=self._key) - 1)
        return at + bisect.bisect_right(self._page(at)[:: self._columns], key, 1) - 1

    def rows_from(self, key: int) -> Iterator[tuple[int, ...]]:
        """The row that `find` gives, and those after it."""
        first, skipped = divmod(self.find(key) if self._pages else 0, _PAGE_ROWS)
        for at in self._pages[first:]:
            yield from self._row.iter_unpack(self._page(at)[skipped * self._columns :])
            skipped = 0


class _File:
    def __init__(self, path: Path):
        self._path, self._seed = path, _seed(path)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(path, error) from None
        weakref.finalize(self, os.close, self._descriptor)

    def size(self) -> int:
        """Of the data. The last block vouches for it."""
        blocks, rest = divmod(os.fstat(self._descriptor).st_size, _BLOCK)
        self.read(blocks * _DATA, last := max(rest - _CHECKSUM, 0))
        return blocks * _DATA + last

    def read(self, offset: int, size: int) -> list[memoryview]:
        """In pieces. `offset` counts data alone."""
        first, skipped = divmod(offset, _DATA)
        count = (skipped + size - 1) // _DATA + 1 or 1
        try:
            stored = memoryview(os.pread(self._descriptor, count * _BLOCK, first * _BLOCK))
        except OSError as error:
            raise unreadable(self._path, error) from None
        pieces = []
        for number in range(count):
            block = stored[number * _BLOCK : (number + 1) * _BLOCK]
            data, seed = block[:-_CHECKSUM], self._seed + first + number
            if xxhash.xxh3_64_digest(data, seed) != block[-_CHECKSUM:].tobytes():
                raise self._damaged()
            pieces.append(piece := data[skipped : skipped + size])
            skipped, size = 0, size - len(piece)
        if size:
            raise self._damaged()
        return pieces

    def _damaged(self) -> InputError:
        try:
            self._path.unlink(missing_ok=True)
            fix = "It has been removed. Run the command again, which rebuilds it"
        except OSError:
            fix = "Remove it and run the command again, or set data.cache_dir to another folder"
        return InputError(f"The token cache's file {self._path} is damaged or cut short. {fix}.")


@functools.lru_cache(_OPEN_FILES)
def _opened(owner: object, path: Path) -> _File:
    """One limit for all arrays, however many sources a mixture has. A new array opens it anew."""
    return _File(path)


def _seed(path: Path) -> int:
    """With a block's number added, so that a block is right only in its own file and place."""
    return xxhash.xxh3_64_intdigest(path.name.encode()) >> 1
