"""The FASTA reader."""

import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxprec.data.files import PathLike, find_file, read_chunks
from jaxprec.errors import InputError

# `*` is a stop codon, `-` and `.` are gaps, and OpenGenome2 joins contigs with `@` and `#`.
_RESIDUES = (string.ascii_letters + "*-.@#").encode()
# Digits are the position numbers of GenBank-style listings; 0x1A ends a DOS file.
_LAYOUT = (string.whitespace + string.digits + "\x1a").encode()
_COMMENT = re.compile(rb"^[ \t]*[;#!].*", re.MULTILINE)
_INVISIBLE = re.compile(rb"\xc2\xa0|\xa0|\xe2\x80[\x80-\x8b\xaf]")
_BARE_SEQUENCE = re.compile(rb"^[ \t]*(?:[ACGTUNacgtun]{12,}|[A-Z]{25,})[ \t]*$", re.MULTILINE)


class Record(NamedTuple):
    id: str
    """The header up to its first space. It need not be unique."""
    sequence: str


def read_fasta(path: PathLike) -> Iterator[Record]:
    """Every record of a FASTA file, in order, with its letters in the case that they have.

    The file may be compressed. Blank lines, comment lines (`;`, `#`, `!`), text before the first
    header, and spaces and digits among the letters are passed over.
    """
    return _records(find_file(path))


def _records(path: Path) -> Iterator[Record]:
    header: bytes | None = None
    parts: list[bytes] = []
    line = 1
    for chunk in read_chunks(path):
        for next_header, body in _sections(chunk):
            if next_header is not None:
                if header is not None:
                    yield _record(header, parts)
                header, parts = next_header, []
                line += 1
            if header is None:
                _check_preamble(path, body, line)
            else:
                parts.append(_residues(path, body, line))
            line += body.count(b"\n")
    if header is None:
        raise InputError(f"{path} has no FASTA records. Each must open with a line like '>name'.")
    yield _record(header, parts)


def _sections(chunk: bytes) -> Iterator[tuple[bytes | None, bytes]]:
    """Each header with the lines below it. The lines above the first come with None."""
    header, start, mark = None, 0, chunk.find(b">")
    while mark >= 0:
        line_start = chunk.rfind(b"\n", 0, mark) + 1
        line_end = chunk.find(b"\n", mark) + 1 or len(chunk)
        if not _INVISIBLE.sub(b"", chunk[line_start:mark]).strip():
            yield header, chunk[start:line_start]
            header, start = chunk[mark + 1 : line_end], line_end
        mark = chunk.find(b">", line_end)
    yield header, chunk[start:]


def _record(header: bytes, parts: list[bytes]) -> Record:
    try:
        title = header.decode()
    except UnicodeDecodeError:
        title = header.decode("cp1252", errors="replace")
    return Record(next(iter(title.split()), ""), b"".join(parts).decode("ascii"))


def _residues(path: Path, body: bytes, first_line: int) -> bytes:
    letters = body.translate(None, _LAYOUT)
    if letters.isalpha():
        return letters
    body = _INVISIBLE.sub(b"", _COMMENT.sub(b"", body))
    if strays := body.translate(None, _LAYOUT + _RESIDUES):
        at = body.index(strays[:1])
        line = first_line + body.count(b"\n", 0, at)
        stray = body[at : at + 4].decode(errors="replace")[0]
        fix = "Start each header on a line of its own." if stray == ">" else "Remove it."
        raise InputError(f"{path}, line {line}: {stray!r} cannot be part of a sequence. {fix}")
    return body.translate(None, _LAYOUT)


def _check_preamble(path: Path, text: bytes, first_line: int) -> None:
    if first_line == 1 and re.match(rb"@.*\n.*\n\+", text):
        raise InputError(f"{path} is FASTQ. Convert it to FASTA, for example with `seqtk seq -a`.")
    if bare := _BARE_SEQUENCE.search(text):
        line = first_line + text.count(b"\n", 0, bare.start())
        raise InputError(
            f"{path}, line {line}: a sequence has no header. Put a line like '>name' above it."
        )
