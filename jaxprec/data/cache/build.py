"""The token cache: files tokenized once, under names that change whenever they do."""

import collections
import contextlib
import fcntl
import functools
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jaxprec.data.cache import store
from jaxprec.data.cache.arrays import Array, Extent, digest, new_array
from jaxprec.data.cache.corpus import INDEX, Corpus
from jaxprec.data.cache.shards import Reading, Shard, divide, plan_shards, write_shard
from jaxprec.data.cache.workers import map_tasks
from jaxprec.data.readers import text
from jaxprec.data.readers.paths import find_files
from jaxprec.errors import InputError
from jaxprec.files import cache_home

Names = str | Sequence[str]
Stamp = tuple[str, str, int, int, int]


def open_corpus(name: Names, reading: Reading, cache: str | None, workers: int | None) -> Corpus:
    """Open the cache of what `name` names, building what is missing of it first."""
    cache_dir = Path(os.path.expanduser(cache or cache_home() / "tokens"))
    stamps = {path: _stamp(path) for path in find_files(name, leave_out=cache_dir)}
    names = [name] if isinstance(name, str | os.PathLike) else name
    place = os.pathsep.join(os.path.realpath(os.path.expanduser(one)) for one in names)
    label = re.sub(r"[^\w.-]", "_", Path(place).name[:40], flags=re.ASCII)
    # Without the format version, so that a newer cache is found, and refused.
    key = place, reading.format, reading.field, reading.alphabet, reading.tokenizer.digest
    folder = cache_dir.absolute() / f"{label}-{store.digest(key)}"
    stem = folder / store.name_for("corpus", list(stamps.values()))
    summary = store.cached(stem, lambda: _build(stem, name, stamps, reading, workers))
    store.hold(stem, corpus := Corpus(folder, summary, reading.tokenizer.dtype))
    if len(list(folder.glob("corpus-*.json"))) > 1:
        # A cache that is read-only, or that another job is building, is tidied at a later start.
        with contextlib.suppress(InputError), store.building(folder, wait=False):
            _remove_superseded(folder)
    reading.check(corpus.histogram, name)
    return corpus


def _stamp(path: Path) -> Stamp:
    """`st_ctime_ns` catches an edit that put the size and the time back, as `cp -p` does."""
    with text.reading(path):
        stat = path.stat()
    return path.name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _build(
    stem: Path, name: Names, stamps: dict[Path, Stamp], reading: Reading, workers: int | None
) -> store.Summary:
    # An edit in the same tick of the file system's clock as the last would go unnoticed.
    changed_ns = max(stamp[-1] for stamp in stamps.values())
    tick = 2.0 if changed_ns % 10**9 == 0 else 0.02
    if 0 <= (age := time.time() - changed_ns / 1e9) < tick:
        time.sleep(tick - age)
    # A range is named for its own file alone, so its tokens outlive a change to the others.
    by_file, seen = [], collections.Counter[Stamp]()
    for path, stamp in stamps.items():
        seen[stamp] += 1
        by_file += [{store.digest([stamp, seen[stamp], *s[1:]]): s for s in divide(path, reading)}]
    ranges = {key: source for own in by_file for key, source in own.items()}
    histogram = np.zeros(reading.tokenizer.vocab_size, np.int64)
    tokens, entries, files = {}, {}, []
    for shard, summary in _shards(stem.parent, ranges, reading, workers):
        histogram[summary["ids"]] += np.array(summary["counts"], np.int64)
        files += [shard.with_suffix(".tokens"), shard.with_suffix(".index")]
        for key, (of_tokens, of_index) in summary["ranges"].items():
            tokens[key], entries[key] = Extent(files[-2], *of_tokens), Extent(files[-1], *of_index)
    for path, stamp in stamps.items():
        if _stamp(path) != stamp:
            raise InputError(
                f"{path} changed while it was being read. Run the command again once it is whole."
            )
    if np.isin(histogram.nonzero(), reading.tokenizer.encode(" \t\n")).all():
        problem = "only blank lines" if histogram.any() else "no sequence or text"
        raise InputError(f"{name} holds {problem}. Give a file with something in it.")
    index = []
    for own in by_file:
        if len(own) > 1 and next(iter(own.values())).format == "text":
            whole = Array([tokens[key] for key in own], reading.tokenizer.dtype)
            files.append(stem.with_name(store.name_for("joined", list(own)) + ".index"))
            index.append(_one_entry(files[-1], whole))
        else:
            index += [entries[key] for key in own]
    return store.write_summary(
        stem,
        sorted(files),
        tokens=_merged(tokens[key] for key in ranges),
        index=_merged(index),
        fingerprint=digest(Array(index, INDEX).blocks()),
        histogram=histogram.tolist(),
    )


def _shards(
    folder: Path, ranges: Shard, reading: Reading, workers: int | None
) -> Iterable[tuple[Path, store.Summary]]:
    """Shards that hold each range once, and nothing else: those on disk, and then new ones."""
    missing = dict(ranges)
    # A file's name seeds its checksums, so shards keep the name that earlier caches gave them.
    for path in sorted(folder.glob("part-*.json")):
        summary = store.read_summary(path.with_suffix(""))
        if summary and summary["ranges"].keys() <= missing.keys():
            for key in summary["ranges"]:
                del missing[key]
            yield path, summary
    plan = {folder / store.name_for("part", list(own)): own for own in plan_shards(missing)}
    tasks = [(task, sum(r.stop - r.start for r in task[1].values())) for task in plan.items()]
    write = functools.partial(write_shard, reading)
    yield from zip(plan, map_tasks(write, tasks, workers, "tokenizing"), strict=True)


def _one_entry(path: Path, tokens: Array) -> Extent:
    """A text file is one document, however many shards it was divided among."""
    if store.read_summary(path.with_suffix("")) is None:
        with new_array(path) as index:
            index.write(np.array((len(tokens), int(digest(tokens.blocks()), 16)), INDEX).tobytes())
        store.write_summary(path.with_suffix(""), [path])
    return Extent(path, 0, min(len(tokens), 1))


def _merged(extents: Iterable[Extent]) -> list[tuple[str, int, int]]:
    merged: list[tuple[str, int, int]] = []
    for path, start, length in extents:
        if merged and merged[-1][0] == path.name and sum(merged[-1][1:]) == start:
            _, start, before = merged.pop()
            length += before
        merged.append((path.name, start, length))
    return merged


def _remove_superseded(folder: Path) -> None:
    """All but the corpora that are held, their shards, and what was worked out from them."""
    kept, fingerprints = {"format"}, []
    for path in folder.glob("corpus-*.json"):
        with contextlib.suppress(BlockingIOError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    for path in folder.glob("corpus-*.json"):
        if (summary := store.read_summary(path.with_suffix(""))) is None:
            return
        kept |= {Path(name).stem for name in [path.name, *summary["sizes"]]}
        fingerprints.append(summary["fingerprint"])
    for path in folder.iterdir():
        if path.stem not in kept and not any(mark in path.name for mark in fingerprints):
            # On NFS, a deleted file that is still open shows under a name that cannot be removed.
            with contextlib.suppress(OSError):
                path.unlink()
