"""A part of the token cache: some tens of megabytes of the source, which one process tokenizes."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from jaxprec.data.cache.arrays import Writer, new_array
from jaxprec.data.cache.corpus import INDEX
from jaxprec.data.cache.store import Summary, write_summary
from jaxprec.data.readers.documents import ByteRange, can_be_divided, read_range
from jaxprec.data.readers.paths import Format, detect_format
from jaxprec.data.readers.text import Advance, Texts, is_plain
from jaxprec.data.sequences import dna, protein
from jaxprec.data.tokenizers import Tokenizer

SHARD_BYTES = 64 << 20
_USUAL_COMPRESSION = 4
_CHECKED_EARLY = 1 << 22
_ENOUGH_TO_TELL = 100
_NOT_DNA = "For other data, set data.alphabet=text or data.alphabet=protein."

Part = dict[str, ByteRange]
"""Byte ranges, by names that change whenever their files do."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """How files become tokens. With no `format`, each file's is detected."""

    tokenizer: Tokenizer
    alphabet: str
    format: Format | None
    field: str | None

    def check(self, histogram: np.ndarray, source: object) -> None:
        """Raises unless these counts of each token id are those of the alphabet."""
        if self.alphabet == "dna":
            dna.check_is_dna(histogram, source, _NOT_DNA)
        if self.alphabet == "protein":
            protein.check_is_protein(histogram, self.tokenizer, source)


def divide(path: Path, reading: Reading) -> list[ByteRange]:
    """A large file is divided if it can be."""
    usual: Format = "text" if reading.alphabet == "text" else "fasta"
    format, size = reading.format or detect_format(path, usual), path.stat().st_size
    if size <= SHARD_BYTES or not can_be_divided(path, format):
        return [ByteRange(path, format, 0, size)]
    starts = range(0, size, SHARD_BYTES)
    return [ByteRange(path, format, start, min(start + SHARD_BYTES, size)) for start in starts]


def plan_parts(ranges: Part) -> Iterator[Part]:
    """Small files share a part."""
    part: Part = {}
    weight = 0
    for key, source in ranges.items():
        own = (source.stop - source.start) * (1 if is_plain(source.path) else _USUAL_COMPRESSION)
        if part and weight + own > SHARD_BYTES:
            yield part
            part, weight = {}, 0
        part[key] = source
        weight += own
    if part:
        yield part


def write_part(reading: Reading, task: tuple[Path, Part], advance: Advance) -> Summary:
    """Its summary has the start and the length of each range, in the tokens and in the index."""
    stem, part = task
    files = stem.with_suffix(".tokens"), stem.with_suffix(".index")
    histogram, places = np.zeros(reading.tokenizer.vocab_size, np.int64), {}
    itemsizes = np.array([reading.tokenizer.dtype.itemsize, INDEX.itemsize])
    with new_array(files[0]) as tokens, new_array(files[1]) as index:
        for key, source in part.items():
            starts = (tokens.size, index.size) // itemsizes
            histogram += _write_range(source, reading, tokens, _Index(index), advance)
            lengths = (tokens.size, index.size) // itemsizes - starts
            places[key] = np.stack([starts, lengths], axis=1).tolist()
    (ids,) = histogram.nonzero()
    counts = histogram[ids].tolist()
    return write_summary(stem, files, ranges=places, ids=ids.tolist(), counts=counts)


class _Index:
    """Writes each document's entry, once it is known to have ended. Empty ones are left out."""

    def __init__(self, file: Writer):
        self._file, self._length, self._digest = file, 0, xxhash.xxh3_64()

    def add(self, block: Texts, itemsize: int) -> None:
        if block.continues:
            self._extend(block.texts[0], itemsize)
        if opened := block.texts[block.continues :]:
            self.end_document()
            last = opened.pop()
            entries = np.empty(len(opened), INDEX)
            entries["length"] = block.lengths[block.continues : -1] // itemsize
            entries["digest"] = np.frombuffer(b"".join(map(xxhash.xxh3_64_digest, opened)), ">u8")
            self._file.write(entries[entries["length"] > 0].tobytes())
            self._extend(last, itemsize)

    def end_document(self) -> None:
        if self._length:
            self._file.write(np.array((self._length, self._digest.intdigest()), INDEX).tobytes())
        self._length = 0
        self._digest.reset()

    def _extend(self, ids: bytes, itemsize: int) -> None:
        self._length += len(ids) // itemsize
        self._digest.update(ids)


def _write_range(
    source: ByteRange, reading: Reading, tokens: Writer, index: _Index, advance: Advance
) -> np.ndarray:
    tokenizer, done = reading.tokenizer, 0
    histogram = np.zeros(tokenizer.vocab_size, np.int64)
    count = _count_bases if reading.alphabet == "dna" else _count

    def check() -> None:
        """A protein file among genomes would be lost in their total. A gap alone tells nothing."""
        if done - histogram[np.unique(tokenizer.encode("Nn-."))].sum() >= _ENOUGH_TO_TELL:
            reading.check(histogram, source.path)

    blocks = read_range(source, reading.field, advance, tokenizer.is_seam)
    for block in tokenizer.encode_blocks(blocks):
        ids = np.frombuffer(block.joined, tokenizer.dtype)
        tokens.write(block.joined)
        index.add(block, ids.itemsize)
        count(ids, histogram)
        done += len(ids)
        # So that a wrong file is refused at once, not after hours.
        if done - len(ids) < _CHECKED_EARLY <= done:
            check()
    index.end_document()
    check()
    return histogram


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
