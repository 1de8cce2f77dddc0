"""Files of the cache, written so that a crash at any moment leaves each whole or absent."""

import concurrent.futures as futures
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import xxhash

from jaxprec.errors import InputError

FORMAT = 1
Summary = dict[str, Any]
Write = Callable[[memoryview], None]

_BEHIND = 4 << 20


def name_for(label: str, key: object) -> str:
    return f"{label}-{xxhash.xxh3_64_hexdigest(json.dumps(key).encode())}"


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """It gets its name once it is all on the disk."""
    # A worker of a build that was killed may still be writing the same file.
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def syncing_behind(file: IO[bytes]) -> Iterator[Write]:
    """Gives a `write` that keeps the disk going, so that the last sync has little to wait for."""
    with futures.ThreadPoolExecutor(1) as thread:
        sync, synced = thread.submit(lambda: None), 0

        def write(data: memoryview) -> None:
            nonlocal sync, synced
            file.write(data)
            if file.tell() - synced >= _BEHIND and sync.done():
                # The system reports a failed write to one sync only.
                sync.result()
                sync, synced = thread.submit(os.fsync, file.fileno()), file.tell()

        yield write
        sync.result()


def write_summary(stem: Path, files: Iterable[Path], **values: Any) -> Summary:
    """Written last, it vouches for `files`, which lie beside it."""
    summary = {"format": FORMAT, **values, "sizes": {f.name: f.stat().st_size for f in files}}
    with new_file(stem.with_suffix(".json")) as file:
        file.write(json.dumps(summary).encode())
    return summary


def read_summary(stem: Path) -> Summary | None:
    """None if it is absent or older, or if one of its files is absent or cut short."""
    path = stem.with_suffix(".json")
    try:
        summary = json.loads(path.read_bytes())
        version = int(summary["format"])
        if version <= FORMAT:
            sizes = {name: path.with_name(name).stat().st_size for name in summary["sizes"]}
            return summary if (version, sizes) == (FORMAT, summary["sizes"]) else None
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None
    except OSError as error:
        raise InputError(
            f"The token cache {path.parent} cannot be read: {error.strerror}. "
            "Set data.cache_dir to another folder."
        ) from None
    raise InputError(
        f"The token cache {path.parent} has format {version}, and this jaxprec reads format "
        f"{FORMAT}. Upgrade jaxprec, or set data.cache_dir to another folder."
    )


@contextlib.contextmanager
def building(folder: Path) -> Iterator[None]:
    """Keeps other processes waiting. The lock ends with its process, however that ends."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f"{folder}.lock")
        try:
            held = lock.acquire(timeout=5)
        except filelock.Timeout:
            print(f"jaxprec: waiting for another process to build {folder}", file=sys.stderr)
            held = lock.acquire()
        with held:
            folder.mkdir(exist_ok=True)
            # A folder of a newer format may hold nothing else that this version knows.
            if read_summary(folder / "format") is None:
                write_summary(folder / "format", [])
            for unfinished in folder.glob("*.tmp"):
                unfinished.unlink(missing_ok=True)
            yield
    except OSError as error:
        raise InputError(
            f"The token cache {folder} cannot be written: {error.strerror or error}. Make room "
            "there and run the command again, which keeps the finished parts, or set "
            "data.cache_dir to another folder."
        ) from None
