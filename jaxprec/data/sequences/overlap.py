"""Finding the spans of a corpus that share a k-mer with the held-out data.

Looking up every k-mer would miss the processor's cache at every token. Few need it: none whose seed
the held-out data lacks, and none that lies between two near k-mers that are shared.
"""

import functools
import uuid
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxprec.data.cache.arrays import Table, Writer, load_array, new_array
from jaxprec.data.cache.workers import map_tasks
from jaxprec.data.readers.text import Advance
from jaxprec.data.sequences import key_sets
from jaxprec.data.sequences.kmers import SEED_EVERY, Kmers, Windows
from jaxprec.data.sequences.split import Spans
from jaxprec.data.sequences.withheld import merge

TASK_TOKENS = 1 << 24
_CHUNK = 1 << 18
# No more than any k.
_STRIDE = 16


def withheld_spans(
    train: Spans, held_out: Sequence[Spans], kmers: Kmers | None, workers: int | None
) -> Iterator[np.ndarray]:
    """The starts and stops of what is in no training row, and of each held-out k-mer in one."""
    corpus = train.corpus
    if kmers is None:
        for documents in corpus.documents():
            starts, kept = train.choose(documents)
            yield np.stack([starts + kept, starts + documents.lengths], 1)[kept < documents.lengths]
        return
    # Names that are never used again, since `load_array` goes by them.
    files = table, seeds, bounds = [corpus.folder / f"{uuid.uuid4()}.tmp" for _ in range(3)]

    def search(task: range, advance: Advance) -> np.ndarray:
        has = functools.partial(key_sets.in_table, load_array(table, np.uint64), slots)
        bloom, documents = load_array(seeds, np.uint8), Table(bounds, 2)
        first, last = documents.find(task.start), documents.find(task.stop + kmers.k)
        starts, kept = documents.read(first, last - first + 2).T.copy()
        ends = np.stack([kept[:-1], starts[1:]], 1).clip(task.start, task.stop)
        spans = [ends[ends[:, 0] < ends[:, 1]]]
        for at, windows in _windows(kmers, corpus.tokens, starts, task, corpus.total, _CHUNK):
            edges = np.diff(_shared(windows, bloom, has), prepend=False, append=False)
            spans.append(np.flatnonzero(edges).reshape(-1, 2) + np.array([[at, at + kmers.k - 1]]))
            advance(len(windows.valid))
        found = np.vstack(spans)
        return merge(found[found[:, 0].argsort()])

    try:
        with new_array(table) as table_file, new_array(seeds) as seeds_file:
            slots = _write_held_out(held_out, kmers, table_file, seeds_file)
        # Each document's start, and that of its withheld end.
        with new_array(bounds) as bounds_file:
            for starts, kept in map(train.choose, corpus.documents()):
                bounds_file.write(np.stack([starts, starts + kept], 1).tobytes())
            bounds_file.write(np.array([corpus.total] * 2).tobytes())
        tokens = range(corpus.total)
        tasks = [(task := tokens[at : at + TASK_TOKENS], len(task)) for at in tokens[::TASK_TOKENS]]
        yield from map_tasks(search, tasks, workers, "finding overlap", "token")
    finally:
        load_array.cache_clear()
        for file in files:
            file.unlink(missing_ok=True)


def _write_held_out(held_out: Sequence[Spans], kmers: Kmers, table: Writer, seeds: Writer) -> int:
    """A hash table of the k-mers but those of low complexity, and a Bloom filter of their seeds.

    Gives the table's slots.
    """
    tokens, lengths = map(np.concatenate, zip(*(x.joined for x in held_out), strict=True))
    starts = np.cumsum(lengths) - lengths
    keys, count, bloom = np.empty(len(tokens), np.uint64), 0, key_sets.new_filter(len(tokens))

    def read(start: int, length: int) -> np.ndarray:
        return tokens[start : start + length]

    for _, windows in _windows(kmers, read, starts, range(len(tokens)), len(tokens), _CHUNK // 8):
        own = windows.keys(np.flatnonzero(windows.valid & ~windows.is_low_complexity()))
        keys[count : count + len(own)] = own
        count += len(own)
        key_sets.add_to_filter(bloom, windows.seeds(1))
    seeds.write(bloom.tobytes())
    return key_sets.write_table(table, keys[:count])


def _shared(
    windows: Windows, seeds: np.ndarray, has: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Which windows cover just the tokens that the held-out k-mers among them do."""
    count = len(windows.valid)
    seeded = np.repeat(key_sets.in_filter(seeds, windows.seeds(SEED_EVERY)), SEED_EVERY)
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
