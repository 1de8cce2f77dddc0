"""The text of a file however it was saved: compressed or not, in any form of Unicode."""

import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import filetype
import numpy as np
from xopen import xopen

from jaxprec.data.readers.remote import File
from jaxprec.errors import InputError, JaxprecError
from jaxprec.files import refuse_lfs_pointer

Advance = Callable[[int], object]
"""Is told how many more bytes of the file have been read."""

# Small enough that every pass over a chunk finds it in the CPU's cache.
_CHUNK = 1 << 19
_COMPRESSIONS = ("gz", "bz2", "xz", "zst", "zip")
# MMseqs2 and ColabFold end each alignment of an A3M file with a zero byte.
_END_OF_ENTRY = re.compile(rb"(?m)^\0(?=[>#\n])|\0\Z")

CONTEXT = 1 << 10
"""How many bytes a tokenizer is shown on either side of where a long document is divided."""


@dataclasses.dataclass
class Texts:
    """Neighbouring documents, in UTF-8 or as the bytes of their ids.

    Attributes:
      continues: Whether the first text is more of the document before.
      headers: Those of the FASTA or FASTQ records that open here.
      before: The end of what another process reads of the first text's document.
      are_ids: Whether a file held ids in place of text. They have 64 bits.
    """

    texts: list[bytes]
    continues: bool = False
    headers: Iterable[bytes] = ()
    before: bytes = b""
    are_ids: bool = False

    @functools.cached_property
    def joined(self) -> bytes:
        return b"".join(self.texts)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """A reader that knows them may set them."""
        return np.fromiter(map(len, self.texts), np.int64, len(self.texts))


class LineError(InputError):
    """Takes a path, a line that counts from where the reading began, and the problem."""

    def __str__(self) -> str:
        return "{}, line {}: {}".format(*self.args)


class _File(io.BufferedReader):
    """lzma and bz2 pass over whatever follows a stream, so they may stop short of the end."""

    has_more = False

    def read(self, size: int | None = -1) -> bytes:
        self.has_more = bool(data := super().read(size))
        return data


def unwatched(size: int) -> None:
    """The `Advance` of work that has no progress bar."""


def read_chunks(
    path: File, start: int = 0, stop: int | None = None, advance: Advance = unwatched
) -> Iterator[bytes]:
    """The file in pieces, with "\\n" for line endings. UTF-16 and UTF-32 become UTF-8.

    A piece is whole lines, or else a part of one line: a very long one, or the last. `start` and
    `stop` are for a file that `is_plain`.
    """
    held, chunks = b"", _unpacked(path, start, stop, advance)
    with reading(path):
        for raw in chunks if start else _as_utf8(path, chunks):
            end = _end_of_piece(text := held + raw)
            if lines := _normalise(path, text[:end]):
                yield lines
            held = text[end:]
    lines, newline, rest = _normalise(path, held).rpartition(b"\n")
    yield from filter(None, [lines + newline, rest])


def read_text(path: File, limit: int) -> str:
    """`limit` is in bytes, once unpacked. Reading stops there."""
    text = bytearray()
    for chunk in read_chunks(path):
        text += chunk
        if len(text) > limit:
            raise InputError(
                f"{path} is too large: a file of its kind may have up to {limit:,} bytes. "
                "Check that it is the right file."
            )
    return decode(path, bytes(text))


def whole_lines(
    path: File, chunks: Iterable[bytes], longest: int, fix: str
) -> Iterator[tuple[int, bytes]]:
    """Pieces of whole lines, each with the number of its first line."""
    line, held = 1, bytearray()
    for chunk in chunks:
        if chunk.endswith(b"\n"):
            yield line, b"".join([held, chunk])
            line += chunk.count(b"\n")
            held.clear()
            continue
        held += chunk
        if len(held) > longest:
            raise LineError(path, line, f"a line may have up to {longest >> 20:,} MiB. {fix}")
    if held:
        yield line, bytes(held)


def decode(path: File, text: bytes, first_line: int = 1) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        problem = f"the byte 0x{text[error.start]:02X} is not UTF-8. Save the file as UTF-8."
        raise LineError(path, first_line + text.count(b"\n", 0, error.start), problem) from None


def read_head(path: File) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(256)


def is_plain(path: File) -> bool:
    """Whether the bytes on disk are the text, so that reading can begin anywhere."""
    head = read_head(path)
    return not _compression(head) and json.detect_encoding(head).startswith("utf-8")


@contextlib.contextmanager
def reading(path: File, damage: str = "cut off or damaged") -> Iterator[None]:
    try:
        yield
    except (JaxprecError, MemoryError):
        raise
    except Exception as error:  # Each decompressor, and pyarrow, has an error of its own.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        raise InputError(f"{path} is {damage} ({error}). Get a new copy.") from None


def _compression(head: bytes) -> str | None:
    kind = filetype.archive_match(head)
    return kind.extension if kind and kind.extension in _COMPRESSIONS else None


def _unpacked(path: File, start: int, stop: int | None, advance: Advance) -> Iterator[bytes]:
    compression = _compression(read_head(path))
    with _File(path.open("rb", buffering=0)) as file, _open(path, file, compression) as text:
        done = start if compression else file.seek(start)
        while raw := text.read(_CHUNK if stop is None else min(_CHUNK, stop - done)):
            before, done = done, file.tell()
            advance(done - before)
            yield raw
        if compression in ("bz2", "xz") and file.has_more:
            raise EOFError("what follows its last whole stream cannot be unpacked")


def _open(path: File, file: _File, compression: str | None) -> IO[bytes]:
    if compression == "zip":
        archive = zipfile.ZipFile(file)
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise InputError(
                f"{path} is an Office document, or a zip archive of {len(names)} files or with a "
                "password. Save it as plain text, or unpack it."
            )
        return archive.open(names[0])
    # Cut between two blocks, bgzip is still valid gzip. A whole file's last block is empty.
    if compression == "gz" and file.peek()[12:16] == b"BC\2\0":
        file.seek(-4, io.SEEK_END)
        if any(file.read()):
            raise EOFError("it lacks bgzip's last block")
        file.seek(0)
    return xopen(file, "rb", threads=0, format=compression) if compression else file


def _as_utf8(path: File, chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = b""
    while len(first) < 512 and (more := next(chunks, b"")):
        first += more
    refuse_lfs_pointer(first, path)
    # Text can open as some binary files do, but has no zero byte.
    kind, encoding = filetype.guess_extension(first), json.detect_encoding(first)
    if kind in ("pdf", "rtf") or (kind and b"\0" in first and encoding == "utf-8"):
        raise InputError(f"{path} holds a .{kind} file. Unpack it, or save it as plain text.")
    chunks = itertools.chain([first], chunks)
    is_utf8 = encoding.startswith("utf-8")
    return chunks if is_utf8 else map(str.encode, codecs.iterdecode(chunks, encoding))


def _end_of_piece(text: bytes) -> int:
    # The last two bytes may open a "\r\n", or the "\r\r\n" of a file that was converted twice.
    end = text.rfind(b"\n") + 1
    end = max(end, text.rfind(b"\r", end, -2) + 1)
    if end or len(text) < _CHUNK:
        return end
    # Within a line: before a character, and not beside a zero byte.
    starts = (at for at in range(len(text) - 2, 0, -1)[:8] if text[at] & 0xC0 != 0x80)
    return next((at for at in starts if all(text[at - 1 : at + 1])), len(text) - 2)


def _normalise(path: File, lines: bytes) -> bytes:
    if b"\r" in lines:
        lines = lines.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in lines and b"\0" in (lines := _END_OF_ENTRY.sub(b"", lines)):
        raise InputError(
            f"{path} holds zero bytes, so it is damaged or is not text. Unpack it if it is an "
            "archive, and convert BAM or 2bit to FASTA."
        )
    # Files joined with `cat` carry their byte-order marks in the middle.
    return lines.replace(codecs.BOM_UTF8, b"") if b"\xef" in lines else lines
