"""Files in object storage, read by range through fsspec."""

import contextlib
import dataclasses
import io
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, Self

from jaxprec.errors import InputError, JaxprecError
from jaxprec.files import object_store

# Of these, the first that a store gives changes whenever the object does.
_VERSIONS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
_PAUSES = (0, 0.1, 1, 5, 20)
_FIRST_READ, _LONGEST_READ = 1 << 16, 1 << 24


class _Stat(NamedTuple):
    st_size: int


@dataclasses.dataclass(frozen=True, order=True)
class RemoteFile:
    """An object as it was when it was listed, with as much of `Path` as the readers use."""

    url: str
    size: int
    version: str

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.url).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.url).suffixes

    def resolve(self) -> Self:
        return self

    def stat(self) -> _Stat:
        return _Stat(self.size)

    def open(self, mode: Literal["rb"], buffering: int = -1) -> Any:
        return io.BufferedReader(_Stream(self)) if buffering else _Stream(self)

    def read_at(self, offset: int, size: int) -> bytes:
        """A request that fails, or whose answer is cut short, is made again."""
        if (stop := min(offset + size, self.size)) <= offset:
            return b""
        store, key = object_store(self.url)
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                if len(data := store.cat_file(key, start=offset, end=stop)) == stop - offset:
                    return data
                problem = f"{len(data):,} of {stop - offset:,} bytes came"
            except (FileNotFoundError, PermissionError) as error:
                problem = repr(error)
                break
            except Exception as error:  # Each store's client has errors of its own.
                problem = repr(error)
        raise _unreadable(self.url, problem)


File = Path | RemoteFile


def look_up(url: str) -> RemoteFile | None:
    """None unless there is such an object."""
    store, key = object_store(url)
    with _asking(url), contextlib.suppress(FileNotFoundError):
        return _listed(url, info) if (info := store.info(key))["type"] == "file" else None
    return None


def list_objects(url: str) -> list[RemoteFile]:
    """Those that a pattern matches, or else those under a folder. Hidden ones are passed over."""
    store, key = object_store(url)
    root = re.split(r"[^/]*[*?[]", key)[0]
    with _asking(url), contextlib.suppress(FileNotFoundError):
        found = (store.find if root == key else store.glob)(key, detail=True)
        return sorted(
            _listed(url.partition("://")[0] + "://" + name, info)
            for name, info in found.items()
            if info["type"] == "file" and "/." not in "/" + name.removeprefix(root)
        )
    return []


def _listed(url: str, info: Mapping[str, Any]) -> RemoteFile:
    return RemoteFile(url, info["size"], str(next(filter(None, map(info.get, _VERSIONS)), "")))


@contextlib.contextmanager
def _asking(url: str) -> Iterator[None]:
    try:
        yield
    except JaxprecError:
        raise
    except Exception as error:  # Each store's client has errors of its own.
        raise _unreadable(url, repr(error)) from None


def _unreadable(url: str, problem: str) -> InputError:
    return InputError(
        f"{url} cannot be read: {problem:.300}. Check the name, the credentials and the "
        "connection, and run the command again."
    )


class _Stream(io.RawIOBase):
    """Asks for more at a time, the longer that it is read in order."""

    def __init__(self, file: RemoteFile):
        self._file, self._at = file, 0
        self._held, self._held_at = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, self._file.size)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if not 0 <= (skipped := self._at - self._held_at) < len(self._held):
            ahead = 2 * len(self._held) if skipped == len(self._held) else 0
            size = max(min(ahead, _LONGEST_READ), len(buffer), _FIRST_READ)
            self._held, self._held_at = memoryview(self._file.read_at(self._at, size)), self._at
        data = self._held[self._at - self._held_at :][: len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
