"""The token cache: files tokenized once, under names that change whenever they do."""

import collections
import contextlib
import fcntl
import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxprec.data.cache import store
from jaxprec.data.cache.arrays import Array, Extent, digest, new_array
from jaxprec.data.cache.corpus import INDEX, Corpus
from jaxprec.data.cache.in_place import open_in_place, open_tokens, sample_of, write_pages
from jaxprec.data.cache.shards import Reading, Shard, divide, plan_shards, write_shard
from jaxprec.data.cache.workers import map_tasks
from jaxprec.data.readers import text
from jaxprec.data.readers.paths import IN_PLACE, find_data, token_format
from jaxprec.data.readers.remote import File, RemoteFile, look_up
from jaxprec.errors import InputError
from jaxprec.files import cache_home, is_url

Names = str | Sequence[str]
Stamp = tuple[str, str, int, int, int]
_Result = TypeVar("_Result")

_THREADS = 16


class Cache:
    """That of the files which `name` names. `workers` processes build what is missing of it."""

    def __init__(self, name: Names, reading: Reading, cache_dir: str | None, workers: int | None):
        self._name, self._reading, self._workers = name, reading, workers
        if is_url(cache_dir or ""):
            raise InputError(f"data.cache_dir must be on a file system, not {cache_dir}.")
        root = Path(os.path.expanduser(cache_dir or cache_home() / "tokens")).absolute()
        files, has_dtype = find_data(name, root), reading.token_dtype is not None
        self._formats = _of_each(files, lambda x: reading.format or token_format(x, has_dtype))
        kinds = {format in IN_PLACE: path for path, format in self._formats.items()}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} is read in place, as token ids, and {kinds[False]} is not. Give "
                "files of one kind, or make each kind a source in data.sources."
            )
        self._in_place = True in kinds
        self._stamps = _of_each(files, self._stamp)
        names = [name] if isinstance(name, str | os.PathLike) else name
        place = os.pathsep.join(
            one if is_url(one) else os.path.realpath(one) for one in map(os.path.expanduser, names)
        )
        label = re.sub(r"[^\w.-]", "_", Path(place).name[:40], flags=re.ASCII)
        # Without the format version, so that a newer cache is found, and refused.
        key = place, reading.format, reading.field, reading.alphabet, reading.tokenizer.digest
        corpus = store.name_for("corpus", list(self._stamps.values()))
        self._stem = root / f"{label}-{store.digest(key)}" / corpus
        if self._in_place and not self._stem.with_suffix(".json").exists():
            # The same tokens may have been prepared at another path, as when a job stages them.
            prepared = (path.with_suffix("") for path in sorted(root.glob(f"*/{corpus}.json")))
            self._stem = next(filter(store.read_summary, prepared), self._stem)

    def open(self) -> Corpus:
        stem, folder, tokenizer = self._stem, self._stem.parent, self._reading.tokenizer
        summary = store.cached(stem, self._build)
        if self._in_place:
            corpus = open_in_place(folder, summary, list(self._stamps), tokenizer)
        else:
            corpus = Corpus(folder, summary, tokenizer.dtype)
        store.hold(stem, corpus)
        if len(list(folder.glob("corpus-*.json"))) > 1:
            # A cache that is read-only, or that another job is building, is tidied later.
            with contextlib.suppress(InputError), store.building(folder, wait=False):
                _remove_superseded(folder)
        self._reading.check(corpus.histogram, self._name)
        return corpus

    def build_share(self, task: int, tasks: int) -> None:
        """The shards of one of some equal runs of the files' bytes, beside the other tasks."""
        if store.read_summary(self._stem):
            return
        sizes = [source.stop - source.start for source in self._ranges.values()]
        starts, total = itertools.accumulate(sizes, initial=0), sum(sizes)
        pairs = zip(self._ranges, starts, strict=False)
        own = {key for key, start in pairs if start * tasks // total == task}
        with store.building(self._stem.parent, shared=True):
            list(self._write({key: x for key, x in self._on_disk()[1].items() if key in own}))
        self._check_unchanged()

    def missing_bytes(self) -> int:
        """Of the files, that no shard has yet."""
        missing = {} if store.read_summary(self._stem) else self._on_disk()[1]
        return sum(source.stop - source.start for source in missing.values())

    def _stamp(self, path: File) -> Stamp:
        """`st_ctime_ns` catches an edit that put the size and the time back, as `cp -p` does.

        Tokens that stay in place go by samples instead, so that a copy of them is known too.
        """
        if isinstance(path, RemoteFile):
            place, size, times = f"{path} {path.version}", path.size, (0, 0)
        else:
            with text.reading(path):
                stat = path.stat()
            place, size, times = (
                str(path.resolve()),
                stat.st_size,
                (stat.st_mtime_ns, stat.st_ctime_ns),
            )
        if not self._in_place:
            return path.name, place, size, *times
        reading, tokenizer = self._reading, self._reading.tokenizer
        how = [self._formats[path], reading.token_dtype, reading.alphabet, tokenizer.digest]
        ids = [tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id]
        return path.name, store.digest([sample_of(path), how, ids]), size, times[0], times[0]

    def _check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            now = look_up(path.url) if isinstance(path, RemoteFile) else path
            if now != path or self._stamp(path) != stamp:
                raise InputError(
                    f"{path} changed while it was being read. Run the command once it is whole."
                )

    @functools.cached_property
    def _by_file(self) -> list[Shard]:
        # An edit in the same tick of the file system's clock as the last would go unnoticed.
        changed_ns = max(stamp[-1] for stamp in self._stamps.values())
        tick = 2.0 if changed_ns % 10**9 == 0 else 0.02
        if 0 <= (age := time.time() - changed_ns / 1e9) < tick:
            time.sleep(tick - age)
        # A range is named for its own file alone, so its tokens outlive a change to the others.
        by_file, seen = [], collections.Counter[Stamp]()
        for path, stamp in self._stamps.items():
            seen[stamp] += 1
            ranges = divide(path, self._formats[path], self._reading.alphabet)
            by_file += [{store.digest([stamp, seen[stamp], *own[1:]]): own for own in ranges}]
        return by_file

    @functools.cached_property
    def _ranges(self) -> Shard:
        return {key: source for own in self._by_file for key, source in own.items()}

    def _on_disk(self) -> tuple[list[tuple[Path, store.Summary]], Shard]:
        """Finished shards that hold no range twice, and nothing else; and the ranges they lack."""
        finished, missing = [], dict(self._ranges)
        # A file's name seeds its checksums, so shards keep the name that earlier caches gave them.
        for path in sorted(self._stem.parent.glob("part-*.json")):
            summary = store.read_summary(path.with_suffix(""))
            if summary and summary["ranges"].keys() <= missing.keys():
                for key in summary["ranges"]:
                    del missing[key]
                finished.append((path, summary))
        return finished, missing

    def _write(self, ranges: Shard) -> Iterable[tuple[Path, store.Summary]]:
        plan = {self._stem.with_name(store.name_for("part", [*x])): x for x in plan_shards(ranges)}
        tasks = [(task, sum(r.stop - r.start for r in task[1].values())) for task in plan.items()]
        write = functools.partial(write_shard, self._reading)
        doing = "indexing" if self._in_place else "tokenizing"
        return zip(plan, map_tasks(write, tasks, self._workers, doing), strict=True)

    def _build(self) -> store.Summary:
        stem, tokenizer = self._stem, self._reading.tokenizer
        histogram = np.zeros(tokenizer.vocab_size, np.int64)
        tokens, entries = {}, {}
        files: list[Any] = []
        finished, missing = self._on_disk()
        for shard, summary in itertools.chain(finished, self._write(missing)):
            histogram[summary["ids"]] += np.array(summary["counts"], np.int64)
            files += map(shard.with_name, summary["sizes"])
            for key, (of_tokens, of_index) in summary["ranges"].items():
                tokens[key] = Extent(files[-2], *of_tokens)
                entries[key] = Extent(files[-1], *of_index)
        self._check_unchanged()
        is_empty = not any(extent.length for extent in entries.values())
        if is_empty or (histogram.any() and {*histogram.nonzero()[0]} <= tokenizer.spaces):
            problem = "no sequence or text" if is_empty else "only blank lines"
            raise InputError(f"{self._name} holds {problem}. Give a file with something in it.")
        index = []
        for own in self._by_file:
            if len(own) > 1 and next(iter(own.values())).format == "text":
                whole = Array([tokens[key] for key in own], tokenizer.dtype)
                files.append(stem.with_name(store.name_for("joined", list(own)) + ".index"))
                index.append(_one_entry(files[-1], whole))
            else:
                index += [entries[key] for key in own]
        more: dict[str, Any] = {}
        if self._in_place:
            files.append(write_pages(stem.with_suffix(".pages"), Array(index, INDEX)))
            layouts = [self._layout(own, entries) for own in self._by_file]
            more = {"pages": files[-1].name, "in_place": layouts}
        return store.write_summary(
            stem,
            sorted(files),
            tokens=_merged(tokens[key] for key in self._ranges),
            index=_merged(index),
            fingerprint=digest(Array(index, INDEX).blocks()),
            histogram=histogram.tolist(),
            **more,
        )

    def _layout(self, ranges: Shard, entries: dict[str, Extent]) -> tuple[str, int, int]:
        """Of a file that is read in place: its ids' type, their offset, and its documents."""
        (path, format, *_), reading = next(iter(ranges.values())), self._reading
        ids = open_tokens(path, format, reading.token_dtype, reading.tokenizer).tokens
        return ids.dtype.str, ids.offset, sum(entries[key].length for key in ranges)


def _of_each(files: list[File], look: Callable[[File], _Result]) -> dict[File, _Result]:
    """On a shared file system or an object store, a look at a file is nearly all waiting."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(files, pool.map(look, files), strict=True))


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
