"""Corpora whose tokens stay in their own files. The cache has only where each document is."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jaxprec.data.cache.arrays import Array, Extent, Table, new_array
from jaxprec.data.cache.corpus import INDEX, Corpus
from jaxprec.data.cache.store import Summary
from jaxprec.data.readers.paths import Format, beside
from jaxprec.data.readers.remote import File, RemoteFile
from jaxprec.data.readers.text import reading
from jaxprec.data.readers.token_files import Bounds, Integers, Megatron, TokenArray
from jaxprec.data.tokenizers import Tokenizer

PLACES = np.dtype("<i8")
"""Where in its file each document of the index starts."""

_TOKENS = 1 << 20
_PAGE = 256
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14
# An object store takes tens of milliseconds to answer, and a batch is hundreds of documents.
_REQUESTS = 32


class Scanned(NamedTuple):
    """The places and index entries of some documents, and tokens to count."""

    places: np.ndarray
    entries: np.ndarray
    tokens: Iterator[np.ndarray]


def open_tokens(
    path: File, format: Format, dtype: str | None, tokenizer: Tokenizer
) -> Megatron | TokenArray:
    if format == "megatron":
        return Megatron(path)
    return TokenArray(path, dtype, [tokenizer.bos_id, tokenizer.eos_id], tokenizer.pad_id)


def sample_of(path: File) -> list[object]:
    """What a file of tokens and its index are known by, wherever they lie."""
    facts: list[object] = []
    for file in filter(None, [path, beside(path, ".idx")]):
        if isinstance(file, RemoteFile):
            facts.append(file.version)
            continue
        with reading(file):
            stat, running = file.stat(), xxhash.xxh3_64()
        size = min(_SAMPLE_BYTES, stat.st_size)
        array = Integers(file, np.dtype("u1"))
        for at in sorted({n * (stat.st_size - size) // (_SAMPLES - 1) for n in range(_SAMPLES)}):
            running.update(array.read(at, size).data)
        facts += [stat.st_size, stat.st_mtime_ns, running.hexdigest()]
    return facts


def scan(tokens: Integers, bounds: Bounds, tokenizer: Tokenizer) -> Iterator[Scanned]:
    """Each document gets the entry that its text would get if we tokenized it."""
    starts, stops = bounds
    is_long = stops - starts > _TOKENS
    groups = np.flatnonzero((np.diff(starts // _TOKENS) != 0) | is_long[1:]) + 1
    for own in np.split(np.stack([starts, stops]), groups, axis=1):
        first, last = int(own[0, 0]), int(own[1, -1])
        if last - first > 2 * _TOKENS:
            yield _scan_long(tokens, first, last, tokenizer)
            continue
        ids = tokens.ids(first, last - first, tokenizer.vocab_size)
        low, high = tokenizer.unwrap(ids, own[0] - first, own[1] - first)
        low, high, data = low[low < high], high[low < high], ids.data
        spans = list(map(slice, low.tolist(), high.tolist()))
        digests = b"".join(map(xxhash.xxh3_64_digest, map(data.__getitem__, spans)))
        entries = np.empty(len(low), INDEX)
        entries["length"], entries["digest"] = high - low, np.frombuffer(digests, ">u8")
        yield Scanned(first + low, entries, _joined(ids, spans))


def _joined(ids: np.ndarray, spans: list[slice]) -> Iterator[np.ndarray]:
    yield np.concatenate([ids[:0], *map(ids.__getitem__, spans)])


def _scan_long(tokens: Integers, start: int, stop: int, tokenizer: Tokenizer) -> Scanned:
    """A chromosome is never held whole."""
    ends = np.append(tokens.read(start, 1), tokens.read(stop - 1, 1))
    low, high = tokenizer.unwrap(ends, np.array([0]), np.array([2]))
    start, stop = start + int(low[0]), stop - 2 + int(high[0])

    def blocks() -> Iterator[np.ndarray]:
        for at in range(start, stop, _TOKENS):
            yield tokens.ids(at, min(_TOKENS, stop - at), tokenizer.vocab_size)

    running = xxhash.xxh3_64()
    for ids in blocks():
        running.update(ids.data)
    entry = np.array([(stop - start, running.intdigest())], INDEX)
    return Scanned(np.array([start]), entry, blocks())


def write_pages(path: Path, index: Array) -> Path:
    """The first token and the number of every 256th document, and then of the end."""
    token = number = 0
    with new_array(path) as file:
        for entries in index.blocks(_PAGE << 10):
            ends = token + np.cumsum(entries["length"])
            rows = np.stack([ends - entries["length"], number + np.arange(len(ends))], 1)
            file.write(rows[::_PAGE].tobytes())
            token, number = int(ends[-1]), number + len(ends)
        file.write(np.array([token, number]).tobytes())
    return path


def open_in_place(
    folder: Path, summary: Summary, paths: Sequence[File], tokenizer: Tokenizer
) -> Corpus:
    threads = _REQUESTS if any(isinstance(path, RemoteFile) for path in paths) else 0
    tokens = _Documents(folder, summary, paths, tokenizer)
    return Corpus(folder, summary, tokenizer.dtype, tokens, threads)


class _Documents(Array):
    """The documents of some files end to end, without what lies between them there."""

    def __init__(self, folder: Path, summary: Summary, paths: Sequence[File], tokenizer: Tokenizer):
        def array(kind: str, dtype: np.dtype) -> Array:
            return Array([Extent(folder / name, *at) for name, *at in summary[kind]], dtype)

        self._arguments, self.dtype = (folder, summary, paths, tokenizer), tokenizer.dtype
        self._places, self._index = array("tokens", PLACES), array("index", INDEX)
        self._pages, self._vocab_size = Table(folder / summary["pages"], 2), tokenizer.vocab_size
        self._total = int(self._pages.read(len(self._pages) - 1, 1)[0, 0])
        dtypes, offsets, counts = zip(*summary["in_place"], strict=True)
        self._files = list(map(Integers, paths, map(np.dtype, dtypes), offsets))
        self._firsts = [0, *itertools.accumulate(counts)]

    def __reduce__(self) -> tuple[type, tuple]:
        return _Documents, self._arguments

    def __len__(self) -> int:
        return self._total

    def read(self, start: int, length: int) -> np.ndarray:
        """Its ids are checked each time, since the files may have changed since `prepare`."""
        pieces, stop = [np.empty(0, self.dtype)], min(start + length, self._total)
        while start < stop:
            token, page = next(self._pages.rows_from(start))
            lengths = self._index.read(page, _PAGE)["length"]
            ends = token + np.cumsum(lengths)
            first, last = ends.searchsorted([start, stop - 1], "right").tolist()
            file = bisect.bisect_right(self._firsts, page + first) - 1
            own = slice(first, min(last + 1, len(ends), self._firsts[file + 1] - page))
            starts = ends[own] - lengths[own]
            shifts = self._places.read(page + first, len(starts)) - starts
            low = (np.maximum(starts, start) + shifts).tolist()
            high = (np.minimum(ends[own], stop) + shifts).tolist()
            ids = self._files[file].ids(low[0], high[-1] - low[0], self._vocab_size)
            pieces += [ids[a - low[0] : b - low[0]] for a, b in zip(low, high, strict=True)]
            start = int(ends[own][-1])
        return np.concatenate(pieces)
