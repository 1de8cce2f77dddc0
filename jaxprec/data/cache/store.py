"""The cache's folder: files that a crash leaves whole or absent, their summaries, and locks."""

import contextlib
import errno
import fcntl
import json
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import xxhash

from jaxprec.errors import InputError
from jaxprec.files import atomic_write
from jaxprec.stderr import say

FORMAT = 2
"""Raise it when the layout changes, or when the same file would give other tokens."""

Summary = dict[str, Any]

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def digest(key: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(key).encode())


def name_for(label: str, key: object) -> str:
    return f"{label}-{digest([FORMAT, key])}"


def cached(stem: Path, write: Callable[[], Summary]) -> Summary:
    """The summary at `stem`. If there is none, one process calls `write`, and the others wait."""
    if summary := read_summary(stem):
        return summary
    with building(stem.parent):
        return read_summary(stem) or write()


def new_file(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    # A worker of a build that was killed, or a task on another host, may write the same file.
    return atomic_write(path, f"{uuid.uuid4().hex[:12]}.tmp")


def write_summary(stem: Path, files: Iterable[Path], **values: Any) -> Summary:
    """Written last, it vouches for `files`, which lie beside it."""
    values["sizes"] = {file.name: file.stat().st_size for file in files}
    text = json.dumps({"format": FORMAT, "checksum": name_for(stem.name, values), **values})
    with new_file(stem.with_suffix(".json")) as file:
        file.write(text.encode())
    return json.loads(text)


def read_summary(stem: Path) -> Summary | None:
    """None if it is absent, damaged or older, or if one of its files is absent or cut short."""
    path = stem.with_suffix(".json")
    try:
        summary = json.loads(path.read_bytes())
        values = {key: summary[key] for key in summary if key not in ("format", "checksum")}
        version = int(summary["format"])
        if summary.get("checksum") == name_for(stem.name, values):
            # This format wrote it, so another version is damage.
            sizes = {name: path.with_name(name).stat().st_size for name in summary["sizes"]}
            return summary if (version, sizes) == (FORMAT, summary["sizes"]) else None
        if version <= FORMAT:
            return None
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None
    raise InputError(
        f"The token cache {path.parent} has format {version}, and this jaxprec reads format "
        f"{FORMAT}. Upgrade jaxprec, or set data.cache_dir to another folder."
    )


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"The token cache's file {path} cannot be read: {error.strerror}. Run the command again, "
        "which rebuilds what is missing, or set data.cache_dir to another folder."
    )


@contextlib.contextmanager
def building(folder: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Keeps other processes waiting. The lock ends with its process, however that ends.

    Those that each write their own shards have it `shared`.
    """
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "a+b") as lock:
            notice = f"waiting for another process to build {folder}"
            (timer := threading.Timer(5, say, [notice], {"every_process": True})).start()
            try:
                kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
                fcntl.flock(lock, kind | (0 if wait else fcntl.LOCK_NB))
            finally:
                timer.cancel()
                timer.join()
            folder.mkdir(exist_ok=True)
            # A folder of a newer format may hold nothing else that this version knows.
            if read_summary(folder / "format") is None:
                write_summary(folder / "format", [])
            for unfinished in () if shared else folder.glob("*.tmp"):
                unfinished.unlink(missing_ok=True)
            yield
    except OSError as error:
        if error.errno in _NO_FLOCK:
            raise InputError(
                f"Building the token cache {folder} needs flock, which its file system lacks. Set "
                "data.cache_dir to a folder on another, or mount this one with flock."
            ) from None
        raise InputError(
            f"The token cache {folder} cannot be written: {error.strerror or error}. Free some "
            "space there and run the command again, which keeps the finished shards, or set "
            "data.cache_dir to another folder."
        ) from None


def hold(stem: Path, holder: object) -> None:
    """A shared lock, which keeps a superseded summary for as long as `holder` lives."""
    try:
        descriptor = os.open(stem.with_suffix(".json"), os.O_RDONLY)
        weakref.finalize(holder, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError as error:
        # Where there is no flock, nothing is removed.
        if error.errno not in _NO_FLOCK:
            raise unreadable(stem.with_suffix(".json"), error) from None
