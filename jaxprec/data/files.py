"""Reading a text file however it was saved: compressed or not, in any common encoding."""

import bz2
import codecs
import gzip
import itertools
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxprec.errors import InputError, suggest

PathLike = str | os.PathLike[str]

_BUNDLED_PREFIX = "bundled:"
_BUNDLED = Path(__file__).with_name("bundled")
_CHUNK = 1 << 22
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as plain text",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or compress it with gzip",
    b"PAR1\x15": "a Parquet file. Convert it to JSONL",
    b"{\\rtf": "a rich text document. Save it as plain text",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def find_file(path: PathLike) -> Path:
    """The file that `path` or "bundled:NAME" names, which must exist and hold something."""
    name = os.fspath(path)
    if name.startswith(_BUNDLED_PREFIX):
        choices = {_BUNDLED_PREFIX + file.name: file for file in sorted(_BUNDLED.glob("*.gz"))}
        if name not in choices:
            raise InputError(f"There is no {name!r}. {suggest(name, choices)}")
        return choices[name]
    file = Path(name).expanduser()
    if not file.exists():
        raise InputError(
            f"The file {name} does not exist. Check the path; it starts from {Path.cwd()}."
        )
    if not file.is_file():
        kind = "a folder" if file.is_dir() else "a pipe or a device"
        raise InputError(f"{name} is {kind}. Give the path of one ordinary file.")
    if file.stat().st_size == 0:
        raise InputError(f"The file {name} is empty. Download or write it again.")
    return file


def read_chunks(path: Path) -> Iterator[bytes]:
    """The file in pieces of whole lines, which end in "\\n". UTF-16 and UTF-32 become UTF-8."""
    held: list[bytes] = []
    try:
        for chunk in _transcode(path, _decompress(path)):
            # A "\r" at the very end may be half of a "\r\n".
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
            if end:
                yield _normalise(path, b"".join([*held, chunk[:end]]))
                held.clear()
            held.append(chunk[end:])
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Get a new copy.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    if rest := b"".join(held):
        yield _normalise(path, rest)


def decode(path: Path, text: bytes, first_line: int = 1) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, line {line}: the byte 0x{text[error.start]:02X} is not UTF-8. "
            "Save the file with the encoding UTF-8."
        ) from None


def read_text(path: Path) -> str:
    return decode(path, b"".join(read_chunks(path)))


def _decompress(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        head = file.read(16)
    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), open)
    with opener(path, "rb") as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _transcode(path: Path, chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    for magic, advice in _UNREADABLE.items():
        if first.startswith(magic):
            raise InputError(f"{path} is {advice}.")
    encoding = next((name for mark, name in _MARKS.items() if first.startswith(mark)), None)
    if encoding is None and len(first) >= 4:
        # Without a mark, UTF-16 shows as a zero in every other byte.
        zeros = "".join("x" if byte else "0" for byte in first[:4])
        encoding = {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)
    chunks = itertools.chain([first], chunks)
    return (text.encode() for text in codecs.iterdecode(chunks, encoding)) if encoding else chunks


def _normalise(path: Path, lines: bytes) -> bytes:
    if b"\0" in lines:
        raise InputError(
            f"{path} holds zero bytes, so it is not text. If it is an archive, unpack it."
        )
    if b"\r" in lines:
        lines = lines.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Files joined with `cat` carry their byte-order marks at the starts of lines.
    return lines.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(find_file(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value
