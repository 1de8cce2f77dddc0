"""Finding the spans of a corpus that share a k-mer with the held-out data.

Looking up every k-mer would miss the processor's cache at every token. Few need it: none whose seed
the held-out data lacks, and none that lies between two near k-mers that are shared.
"""

import functools
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxprec.data.cache.arrays import Writer, new_array, open_array
from jaxprec.data.cache.corpus import Corpus
from jaxprec.data.cache.workers import map_tasks
from jaxprec.data.readers.text import Advance
from jaxprec.data.sequences.key_sets import (
    add_to_filter,
    in_filter,
    in_table,
    new_filter,
    write_table,
)
from jaxprec.data.sequences.kmers import SEED_EVERY, Kmers, Windows
from jaxprec.data.sequences.split import Split
from jaxprec.data.sequences.withheld import Bounds, merge

TASK_TOKENS = 1 << 24
_CHUNK = 1 << 18
# No more than any k.
_STRIDE = 16
_DOCUMENT = np.dtype([("start", "<i8"), ("withheld", "<i8")])


class _Search(NamedTuple):
    """What a worker needs.

    Attributes:
      table: A file with the held-out k-mers' keys, in `slots` slots.
      seeds: A file with a Bloom filter of their seeds.
      documents: A file with each document's start, and that of its withheld end.
    """

    corpus: Corpus
    kmers: Kmers
    slots: int
    table: Path
    seeds: Path
    documents: Path


def withheld_spans(split: Split, kmers: Kmers | None, workers: int | None) -> Iterator[Bounds]:
    """What is in no training row, and each held-out k-mer that is not of low complexity."""
    corpus = split.train.corpus
    if kmers is None:
        for documents in corpus.documents():
            starts, kept = split.train.choose(documents)
            cut = kept < documents.lengths
            yield (starts + kept)[cut], (starts + documents.lengths)[cut]
        return
    # Names that are never used again, since `_in_memory` goes by them.
    files = [corpus.folder / f"{uuid.uuid4()}.tmp" for _ in range(3)]
    try:
        with new_array(files[0]) as table, new_array(files[1]) as seeds:
            search = _Search(corpus, kmers, _write_held_out(split, kmers, table, seeds), *files)
        with new_array(search.documents) as bounds:
            for starts, kept in map(split.train.choose, corpus.documents()):
                bounds.write(np.stack([starts, starts + kept], 1).tobytes())
            bounds.write(np.array([corpus.total] * 2).tobytes())
        firsts = range(0, corpus.total, TASK_TOKENS)
        tasks = [(start, min(start + TASK_TOKENS, corpus.total)) for start in firsts]
        yield from map_tasks(
            functools.partial(_search, search),
            tasks,
            [stop - start for start, stop in tasks],
            workers=workers,
            description="finding overlap",
            unit="token",
        )
    finally:
        _in_memory.cache_clear()
        for file in files:
            file.unlink(missing_ok=True)


def _write_held_out(split: Split, kmers: Kmers, table: Writer, seeds: Writer) -> int:
    """Gives the table's slots."""
    tokens, lengths = split.held_out.joined
    starts = np.cumsum(lengths) - lengths
    keys, count, bloom = np.empty(len(tokens), np.uint64), 0, new_filter(len(tokens))

    def read(start: int, length: int) -> np.ndarray:
        return tokens[start : start + length]

    for _, windows in _windows(kmers, read, starts, range(len(tokens)), len(tokens), _CHUNK // 8):
        own = windows.keys(np.flatnonzero(windows.valid & ~windows.is_low_complexity()))
        keys[count : count + len(own)] = own
        count += len(own)
        add_to_filter(bloom, windows.seeds(1))
    seeds.write(bloom.tobytes())
    return write_table(table, keys[:count])


def _search(search: _Search, task: tuple[int, int], advance: Advance) -> Bounds:
    (start, stop), (corpus, kmers, *_) = task, search
    has = functools.partial(in_table, _in_memory(search.table, np.uint64), search.slots)
    seeds, documents = _in_memory(search.seeds, np.uint8), open_array(search.documents, _DOCUMENT)
    first, last = (documents.bisect_right(at, "start") for at in (start, stop + kmers.k))
    near = documents.read(first - 1, last - first + 2)
    starts, kept = near["start"].copy(), near["withheld"]
    lows, highs = np.clip(kept[:-1], start, stop), np.clip(starts[1:], start, stop)
    spans = [(lows[lows < highs], highs[lows < highs])]
    for at, windows in _windows(kmers, corpus.tokens, starts, range(*task), corpus.total, _CHUNK):
        edges = np.flatnonzero(np.diff(_shared(windows, seeds, has), prepend=False, append=False))
        spans.append((at + edges[::2], at + edges[1::2] + kmers.k - 1))
        advance(len(windows.valid))
    lows, highs = map(np.concatenate, zip(*spans, strict=True))
    order = lows.argsort()
    return merge(lows[order], highs[order])


def _shared(
    windows: Windows, seeds: np.ndarray, has: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Which windows cover just the tokens that the held-out k-mers among them do."""
    count = len(windows.valid)
    seeded = np.repeat(in_filter(seeds, windows.seeds(SEED_EVERY)), SEED_EVERY)
    maybe = windows.valid & seeded[SEED_EVERY - 1 :][:count]
    sampled = maybe[::_STRIDE].copy()
    sampled[sampled] = has(windows.keys(np.flatnonzero(sampled) * _STRIDE))
    shared = np.repeat(sampled & np.append(sampled[1:], False), _STRIDE)[:count]
    rest = np.flatnonzero(maybe & ~shared)
    shared[rest] = has(windows.keys(rest))
    return shared


def _windows(
    kmers: Kmers,
    read: Callable[[int, int], np.ndarray],
    documents: np.ndarray,
    starts: range,
    total: int,
    chunk: int,
) -> Iterator[tuple[int, Windows]]:
    """Those at `starts` that lie within `total` tokens, in chunks, each with its place."""
    stop = min(starts.stop, total - kmers.k + 1)
    for at in range(starts.start, stop, chunk):
        tokens = read(at, min(chunk, stop - at) + kmers.k - 1)
        breaks = documents[slice(*documents.searchsorted([at + 1, at + len(tokens)]))]
        yield at, Windows(kmers, tokens, breaks - at)


@functools.cache
def _in_memory(path: Path, dtype: type) -> np.ndarray:
    """Read once by each process. A mapped file that is cut short would end it by SIGBUS."""
    whole: np.ndarray = np.empty(len(stored := open_array(path, dtype)), dtype)
    for at in range(0, len(whole), _CHUNK):
        whole[at : at + _CHUNK] = stored.read(at, _CHUNK)
    return whole
