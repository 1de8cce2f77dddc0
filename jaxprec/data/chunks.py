"""The text of a file however it was saved: compressed or not, in any form of Unicode."""

import bz2
import codecs
import contextlib
import gzip
import itertools
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxprec.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Advance = Callable[[int], object]
"""Is told how many more bytes of the file have been read."""

# Small enough that every pass over a chunk finds it in the CPU's cache.
_CHUNK = 1 << 19
_DAMAGE = (
    *(EOFError, UnicodeError, zlib.error, gzip.BadGzipFile),
    *(lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile),
)
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_UNREADABLE = {
    b"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it, or compress it with gzip or zstd",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it",
    b"Rar!\x1a\x07": "a RAR archive. Unpack it",
    b"BAM\x01": "BAM. Convert it, for example with `samtools fastq`",
    b"\x43\x27\x41\x1a": "a 2bit file. Convert it with `twoBitToFa`",
    b"PAR1\x15": "Parquet, not text. Give it uncompressed, as a recipe's data.path",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as plain text",
    b"{\\rtf": "a rich text document. Save it as plain text",
    b"%PDF-": "a PDF document. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class LineError(InputError):
    """`line` counts from where the reading began."""

    def __init__(self, path: Path, line: int, problem: str):
        super().__init__(path, line, problem)
        self.path, self.line, self.problem = path, line, problem

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.problem}"


def read_chunks(
    path: Path, start: int = 0, stop: int | None = None, advance: Advance | None = None
) -> Iterator[bytes]:
    """The file in pieces, with "\\n" for line endings. UTF-16 and UTF-32 become UTF-8.

    A piece is whole lines, or else a part of one line: a very long one, or the last. `start` and
    `stop` are for a file that `is_plain`.
    """
    held = b""
    with reading(path):
        for raw in _transcode(path, _decompress(path, start, stop, advance), start):
            text = held + raw
            end = _end_of_piece(text)
            if lines := _normalise(path, text[:end]):
                yield lines
            held = text[end:]
    lines, newline, rest = _normalise(path, held).rpartition(b"\n")
    yield from filter(None, [lines + newline, rest])


def whole_lines(
    path: Path, chunks: Iterable[bytes], longest: int, fix: str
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


def decode(path: Path, text: bytes, first_line: int = 1) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        raise LineError(
            path,
            first_line + text.count(b"\n", 0, error.start),
            f"the byte 0x{text[error.start]:02X} is not UTF-8. "
            "Save the file with the encoding UTF-8.",
        ) from None


def read_head(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(32)


def is_plain(path: Path) -> bool:
    """Whether the bytes on disk are the text, so that reading can begin anywhere."""
    head = read_head(path)
    return _unpacker(head) is None and _encoding(head) is None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        raise InputError(f"{path} is cut off or damaged ({error}). Get a new copy.") from None


def _decompress(
    path: Path, start: int, stop: int | None, advance: Advance | None
) -> Iterator[bytes]:
    unpack = _unpacker(read_head(path))
    with path.open("rb") as file, unpack(file) if unpack else contextlib.nullcontext(file) as text:
        done = start if unpack else file.seek(start)
        while raw := text.read(_CHUNK if stop is None else min(_CHUNK, stop - done)):
            before, done = done, file.tell()
            if advance:
                advance(done - before)
            yield raw


def _unpacker(head: bytes) -> Callable[[IO[bytes]], Any] | None:
    if head.startswith(b"\x1f\x8b"):
        return _open_bgzip if head[12:14] == b"BC" and head[3] & 4 else gzip.open
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open
    # pzstd opens with a frame to be skipped.
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return _open_zstd
    return _open_zip if head.startswith(b"PK\x03\x04") else None


def _open_bgzip(file: IO[bytes]) -> Any:
    # Cut between two blocks, such a file is still valid gzip.
    file.seek(max(file.seek(0, os.SEEK_END) - len(_BGZF_END), 0))
    if file.read() != _BGZF_END:
        raise EOFError("it lacks bgzip's last block")
    file.seek(0)
    return gzip.open(file)


def _open_zstd(file: IO[bytes]) -> Any:
    # Corpora are often packed with `--long=31`, which is past the default limit.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


def _open_zip(file: IO[bytes]) -> Any:
    if not zipfile.is_zipfile(file):
        raise EOFError("the zip archive has no end")
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
    if len(names) != 1:
        raise InputError(
            f"{file.name} is an Office document or a zip archive of {len(names)} files. Save it as "
            "plain text, or unpack it."
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:
        raise InputError(f"{file.name} cannot be opened ({error}). Unpack it.") from None


def _transcode(path: Path, chunks: Iterator[bytes], start: int) -> Iterator[bytes]:
    if start:
        return chunks
    first = b""
    while len(first) < 32 and (more := next(chunks, b"")):
        first += more
    for magic, advice in _UNREADABLE.items():
        if first.startswith(magic):
            raise InputError(f"{path} is {advice}.")
    if _unpacker(first):
        raise InputError(f"{path} is compressed twice. Unpack it once.")
    chunks, encoding = itertools.chain([first], chunks), _encoding(first)
    return (text.encode() for text in codecs.iterdecode(chunks, encoding)) if encoding else chunks


def _encoding(head: bytes) -> str | None:
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    # Without a mark, UTF-16 shows as a zero in every other byte.
    zeros = "".join("x" if byte else "0" for byte in head[:4])
    return marked or {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)


def _end_of_piece(text: bytes) -> int:
    # The last two bytes may open a "\r\n", or the "\r\r\n" of a file that was converted twice.
    end = text.rfind(b"\n") + 1
    end = max(end, text.rfind(b"\r", end, -2) + 1)
    if end or len(text) < _CHUNK:
        return end
    return start_of_character(text, len(text) - 2)


def start_of_character(text: bytes, at: int) -> int:
    return next((i for i in range(at, max(at - 4, -1), -1) if text[i] & 0xC0 != 0x80), at)


def _normalise(path: Path, lines: bytes) -> bytes:
    if b"\0" in lines:
        raise InputError(
            f"{path} holds zero bytes, so it is not text. If it is an archive, unpack it."
        )
    if b"\r" in lines:
        lines = lines.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Files joined with `cat` carry their byte-order marks in the middle.
    return lines.replace(codecs.BOM_UTF8, b"") if b"\xef" in lines else lines
