"""A part of the token cache: some tens of megabytes of the source, which one process tokenizes."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from jaxprec.data.chunks import Advance, is_plain
from jaxprec.data.documents import Stretch, can_be_divided, read_stretch
from jaxprec.data.sources import Format, detect_format
from jaxprec.data.store import Write, new_file, syncing_behind, write_summary
from jaxprec.data.texts import Texts
from jaxprec.data.tokenizer import Tokenizer

INDEX = np.dtype([("length", "<i8"), ("digest", "<u8")])
"""A document's entry. Its digest finds its copies."""

PART_BYTES = 64 << 20
_USUAL_COMPRESSION = 4
_CHECKED_EARLY = 1 << 22

Part = list[Stretch]


@dataclasses.dataclass(frozen=True)
class Reading:
    """How files become tokens.

    Attributes:
      format: None detects it for each file.
      check: Given a file's count of each token id, it raises if the file is of the wrong kind.
    """

    tokenizer: Tokenizer
    alphabet: str
    format: Format | None
    field: str | None
    check: Callable[[np.ndarray, Path], None]


def plan_parts(files: list[Path], reading: Reading) -> Iterator[Part]:
    """Small files share a part, and a large one is divided if it can be."""
    part: Part = []
    weight = 0
    for path in files:
        usual: Format = "text" if reading.alphabet == "text" else "fasta"
        format, size = reading.format or detect_format(path, usual), path.stat().st_size
        own_weight = size * (1 if is_plain(path) else _USUAL_COMPRESSION)
        if part and weight + own_weight > PART_BYTES:
            yield part
            part, weight = [], 0
        if size > PART_BYTES and can_be_divided(path, format):
            for start in range(0, size, PART_BYTES):
                yield [Stretch(path, format, start, min(start + PART_BYTES, size))]
        else:
            part.append(Stretch(path, format, 0, size))
            weight += own_weight
    if part:
        yield part


def write_part(stem: Path, part: Part, reading: Reading, advance: Advance) -> None:
    files = stem.with_suffix(".tokens"), stem.with_suffix(".index")
    histogram = np.zeros(reading.tokenizer.vocab_size, np.int64)
    with new_file(files[0]) as tokens, new_file(files[1]) as index, syncing_behind(tokens) as write:
        for stretch in part:
            histogram += _write_stretch(stretch, reading, write, _Index(index), advance)
    (ids,) = histogram.nonzero()
    write_summary(stem, files, ids=ids.tolist(), counts=histogram[ids].tolist())


class _Index:
    """Writes each document's entry, once it is known to have ended. Empty ones are left out."""

    def __init__(self, file: IO[bytes]):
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


def _write_stretch(
    stretch: Stretch, reading: Reading, write: Write, index: _Index, advance: Advance
) -> np.ndarray:
    tokenizer, done, reported = reading.tokenizer, 0, 0
    histogram = np.zeros(tokenizer.vocab_size, np.int64)
    count = _count_bases if reading.alphabet == "dna" else _count

    def advance_within(size: int) -> None:
        nonlocal reported
        size = min(size, stretch.stop - stretch.start - reported)
        reported += size
        advance(size)

    for block in tokenizer.encode_blocks(read_stretch(stretch, reading.field, advance_within)):
        ids = np.frombuffer(block.joined, tokenizer.dtype)
        write(ids.data)
        index.add(block, ids.itemsize)
        count(ids, histogram)
        # So that a wrong file is refused at once, not after hours.
        if done < _CHECKED_EARLY <= done + len(ids):
            reading.check(histogram, stretch.path)
        done += len(ids)
    index.end_document()
    reading.check(histogram, stretch.path)
    advance_within(stretch.stop)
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
