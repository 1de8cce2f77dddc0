"""The token cache: files tokenized once, under names that change whenever they do."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jaxprec.data import chunks, store
from jaxprec.data.corpus import Corpus
from jaxprec.data.parts import INDEX, Part, Reading, plan_parts
from jaxprec.data.sources import find_files
from jaxprec.data.workers import write_parts
from jaxprec.errors import InputError


class _Stamp(NamedTuple):
    """`changed_ns` catches an edit that put the size and the time back, as `cp -p` does."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxprec" / "tokens"


def load_corpus(name: str, reading: Reading, cache_dir: Path, workers: int | None) -> Corpus:
    """Open the cache of what `name` names, building what is missing of it first."""
    stamps = [(path, _stamp(path)) for path in find_files(name, leave_out=cache_dir)]
    place = os.path.commonpath([stamp.path for _, stamp in stamps])
    label = re.sub(r"[^\w.-]", "_", Path(place).name[:40], flags=re.ASCII)
    # Without the format version, so that a newer cache is found, and refused.
    key = place, reading.format, reading.field, reading.alphabet, reading.tokenizer.name
    folder = cache_dir.absolute() / store.name_for(label, key)
    stem = folder / store.name_for("corpus", [stamp for _, stamp in stamps])
    if (summary := store.read_summary(stem)) is None:
        with store.building(folder):
            summary = store.read_summary(stem) or _build(stem, name, stamps, reading, workers)
    return Corpus(folder, summary, reading.tokenizer.dtype)


def _stamp(path: Path) -> _Stamp:
    with chunks.reading(path):
        stat = path.stat()
    return _Stamp(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _build(
    stem: Path, name: str, stamps: list[tuple[Path, _Stamp]], reading: Reading, workers: int | None
) -> store.Summary:
    stamp_of = dict(stamps)
    _wait_for_the_next_tick(max(stamp.changed_ns for stamp in stamp_of.values()))
    # A part is named for its own files alone, so it outlives a change to the others.
    plan = [
        (stem.with_name(store.name_for("part", [(stamp_of[s.path], *s[1:]) for s in part])), part)
        for part in plan_parts([path for path, _ in stamps], reading)
    ]
    write_parts(dict(plan), reading, workers)
    for path, stamp in stamps:
        if _stamp(path) != stamp:
            raise InputError(
                f"{path} changed while it was being read. Run the command again once it is whole."
            )
    histogram = _histogram([part for part, _ in plan], reading.tokenizer.vocab_size)
    if not histogram.any():
        raise InputError(f"{name} holds no sequence or text. Give a file that does.")
    if np.isin(histogram.nonzero(), reading.tokenizer.encode(" \t\n")).all():
        raise InputError(f"{name} holds only blank lines. Give a file with something in it.")
    tokens = [part.with_suffix(".tokens") for part, _ in plan]
    indexes = list(_indexes(plan, reading.tokenizer.dtype.itemsize))
    return store.write_summary(
        stem,
        [*tokens, *indexes],
        tokens=[path.name for path in tokens],
        indexes=[path.name for path in indexes],
        fingerprint=_digest(indexes).hexdigest(),
        histogram=histogram.tolist(),
    )


def _wait_for_the_next_tick(changed_ns: int) -> None:
    """An edit in the same tick of the file system's clock as the last would go unnoticed."""
    tick = 2.0 if changed_ns % 10**9 == 0 else 0.02
    if 0 <= (age := time.time() - changed_ns / 1e9) < tick:
        time.sleep(tick - age)


def _histogram(parts: list[Path], vocab_size: int) -> np.ndarray:
    histogram = np.zeros(vocab_size, np.int64)
    for part in parts:
        if (summary := store.read_summary(part)) is None:
            raise OSError("another program removed some of it")
        histogram[summary["ids"]] += np.array(summary["counts"], np.int64)
    return histogram


def _indexes(plan: list[tuple[Path, Part]], itemsize: int) -> Iterator[Path]:
    """A text file is one document, so the parts that it was divided among get one entry."""
    groups: list[list[Path]] = []
    for stem, (stretch, *_) in plan:
        if not (stretch.format == "text" and stretch.start):
            groups.append([])
        groups[-1].append(stem)
    for stems in groups:
        if len(stems) == 1:
            yield stems[0].with_suffix(".index")
            continue
        files, joined = [s.with_suffix(".tokens") for s in stems], stems[0].with_suffix(".joined")
        length = sum(file.stat().st_size for file in files) // itemsize
        with store.new_file(joined) as index:
            index.write(np.array([(length, _digest(files).intdigest())][:length], INDEX).tobytes())
        yield joined


def _digest(files: Iterable[Path]) -> xxhash.xxh3_64:
    digest = xxhash.xxh3_64()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest
