"""A shard of the token cache: some tens of megabytes of the source, which one process tokenizes."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jaxprec.data.cache.arrays import Writer, new_array
from jaxprec.data.cache.corpus import INDEX
from jaxprec.data.cache.in_place import PLACES, open_tokens, scan
from jaxprec.data.cache.store import Summary, write_summary
from jaxprec.data.readers.documents import ByteRange, can_be_divided, read_range
from jaxprec.data.readers.paths import IN_PLACE, Format, detect_format
from jaxprec.data.readers.remote import File
from jaxprec.data.readers.text import Advance, Texts, is_plain
from jaxprec.data.tokenizers import Tokenizer

SHARD_BYTES = 64 << 20
_USUAL_COMPRESSION = 4
# Tokens that stay in place are only hashed, so a shard takes on this many times more of them.
_IN_PLACE_SHARDS = 16
_CHECKED_EARLY = 1 << 22
_ENOUGH_TO_TELL = 100

Shard = dict[str, ByteRange]
"""Byte ranges, by names that change whenever their files do."""


class Reading(NamedTuple):
    """How files become tokens. With no `format`, each file's is detected.

    `check` gets a count of each token id and the file's name. It raises for another alphabet.
    """

    tokenizer: Tokenizer
    alphabet: str
    format: Format | None
    field: str | None
    check: Callable[[np.ndarray, object], None]
    token_dtype: str | None = None


def divide(path: File, format: Format | None, alphabet: str) -> list[ByteRange]:
    """A large file is divided if it can be."""
    usual: Format = "text" if alphabet == "text" else "fasta"
    format, size = format or detect_format(path, usual), path.stat().st_size
    if format in IN_PLACE:
        step = SHARD_BYTES * _IN_PLACE_SHARDS
    else:
        step = SHARD_BYTES if size <= SHARD_BYTES or can_be_divided(path, format) else size
    return [ByteRange(path, format, at, min(at + step, size)) for at in range(0, size, step)]


def plan_shards(ranges: Shard) -> Iterator[Shard]:
    """Small files go into one shard together."""
    shard: Shard = {}
    weight = 0
    for key, source in ranges.items():
        own = source.stop - source.start
        if source.format in IN_PLACE:
            own //= _IN_PLACE_SHARDS
        elif not is_plain(source.path):
            own *= _USUAL_COMPRESSION
        if shard and weight + own > SHARD_BYTES:
            yield shard
            shard, weight = {}, 0
        shard[key] = source
        weight += own
    if shard:
        yield shard


def write_shard(reading: Reading, task: tuple[Path, Shard], advance: Advance) -> Summary:
    """Its summary has the start and the length of each range, in the tokens and in the index.

    For tokens that stay in place, it has each document's place instead of them.
    """
    # Once it has freed a block this large, glibc stops giving each chunk's memory back to the
    # system, which takes a fifth of the time.
    np.empty(8 << 20, np.uint8)
    stem, shard = task
    in_place = next(iter(shard.values())).format in IN_PLACE
    write, dtype = (_scan_range, PLACES) if in_place else (_write_range, reading.tokenizer.dtype)
    files = stem.with_suffix(".places" if in_place else ".tokens"), stem.with_suffix(".index")
    histogram, places = np.zeros(reading.tokenizer.vocab_size, np.int64), {}
    itemsizes = np.array([dtype.itemsize, INDEX.itemsize])
    with new_array(files[0]) as tokens, new_array(files[1]) as index:
        for key, source in shard.items():
            starts = (tokens.size, index.size) // itemsizes
            histogram += write(source, reading, tokens, index, advance)
            lengths = (tokens.size, index.size) // itemsizes - starts
            places[key] = np.stack([starts, lengths], axis=1).tolist()
    ids, counts = histogram.nonzero()[0].tolist(), histogram[histogram > 0].tolist()
    return write_summary(stem, files, ranges=places, ids=ids, counts=counts)


def _scan_range(
    source: ByteRange, reading: Reading, places: Writer, index: Writer, advance: Advance
) -> np.ndarray:
    """Gives the count of each letter of DNA or protein. Counting text would take too long."""
    tokenizer, histogram = reading.tokenizer, np.zeros(reading.tokenizer.vocab_size, np.int64)
    count = {"dna": _count_bases, "protein": _count}.get(reading.alphabet)
    file = open_tokens(source.path, source.format, reading.token_dtype, tokenizer)
    for bounds in file.documents(source.start, source.stop):
        for scanned in scan(file.tokens, bounds, tokenizer):
            places.write(scanned.places.astype(PLACES).tobytes())
            index.write(scanned.entries.tobytes())
            advance(int(scanned.entries["length"].sum()) * file.tokens.dtype.itemsize)
            if count:
                for ids in scanned.tokens:
                    count(ids, histogram)
    _check(reading, histogram, source.path)
    return histogram


def _check(reading: Reading, histogram: np.ndarray, path: File) -> None:
    """A protein file among genomes would be lost in their total. A gap alone tells nothing."""
    if reading.alphabet != "text":
        gaps = histogram[list({*reading.tokenizer.encode("Nn-.")})].sum()
        if histogram.sum() - gaps >= _ENOUGH_TO_TELL:
            reading.check(histogram, path)


def _write_range(
    source: ByteRange, reading: Reading, tokens: Writer, index: Writer, advance: Advance
) -> np.ndarray:
    """Gives the count of each token id."""
    tokenizer, done = reading.tokenizer, 0
    histogram = np.zeros(tokenizer.vocab_size, np.int64)
    count = _count_bases if reading.alphabet == "dna" else _count
    read = read_range(source, reading.field, advance, tokenizer.is_seam, tokenizer.vocab_size)
    first = list(itertools.islice(read, 1))
    read = itertools.chain(first, read)
    if any(block.are_ids for block in first):
        blocks: Iterator[Texts] = (_bare(block, tokenizer) for block in read)
    else:
        blocks = tokenizer.encode_blocks(read) if first else read
    for block in _indexed(blocks, index, tokenizer.dtype.itemsize):
        tokens.write(block.joined)
        count(ids := np.frombuffer(block.joined, tokenizer.dtype), histogram)
        done += len(ids)
        # So that a wrong file is refused at once, not after hours.
        if done - len(ids) < _CHECKED_EARLY <= done:
            _check(reading, histogram, source.path)
    _check(reading, histogram, source.path)
    return histogram


def _bare(block: Texts, tokenizer: Tokenizer) -> Texts:
    """Rows of ids as their texts would be tokenized: with no padding, BOS or EOS."""
    ids, stops = np.frombuffer(block.joined, np.int64), block.lengths.cumsum() // 8
    real = np.flatnonzero(ids != tokenizer.pad_id)
    first, after = real.searchsorted([stops - block.lengths // 8, stops])
    first, after = first[first < after], after[first < after]
    spans = zip(*tokenizer.unwrap(ids, real[first], real[after - 1] + 1), strict=True)
    narrow = ids.astype(tokenizer.dtype)
    return Texts([narrow[start:stop].tobytes() for start, stop in spans])


def _indexed(blocks: Iterator[Texts], index: Writer, itemsize: int) -> Iterator[Texts]:
    """Passes the blocks on, and writes each document's entry as it ends, unless it is empty."""
    size, running = 0, xxhash.xxh3_64()
    for block in itertools.chain(blocks, [Texts([b""])]):
        if block.continues:
            size += len(block.texts[0])
            running.update(block.texts[0])
        if opened := block.texts[block.continues :]:
            entries = np.empty(len(opened), INDEX)
            entries["length"] = (
                np.append(np.int64(size), block.lengths[block.continues : -1]) // itemsize
            )
            digests = [running.digest(), *map(xxhash.xxh3_64_digest, opened[:-1])]
            entries["digest"] = np.frombuffer(b"".join(digests), ">u8")
            index.write(entries[entries["length"] > 0].tobytes())
            size, running = len(opened[-1]), xxhash.xxh3_64(opened[-1])
        yield block


def _count_bases(ids: np.ndarray, histogram: np.ndarray) -> None:
    """As upper case. A few comparisons are faster still than `_count`."""
    upper, counts = ids & np.uint8(0xDF), {}
    for letter in b"ACGTN":
        counts[letter] = np.count_nonzero(upper == letter)
        if sum(counts.values()) == len(ids):
            histogram[list(counts)] += list(counts.values())
            return
    _count(np.frombuffer(ids.tobytes().upper(), np.uint8), histogram)


def _count(ids: np.ndarray, histogram: np.ndarray) -> None:
    """Add to the histogram. `np.bincount` alone would be the slowest step of a build."""
    if ids.itemsize == 1 and len(ids) >= 1 << 16:
        even = len(ids) & ~1
        pairs = np.bincount(ids[:even].view(np.uint16))
        (seen,) = (pairs != 0).nonzero()
        for byte in divmod(seen, 256):
            np.add.at(histogram, byte, pairs[seen])
        ids = ids[even:]
    histogram += np.bincount(ids, minlength=len(histogram))
