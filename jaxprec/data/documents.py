"""The documents of a FASTA, JSONL or text file."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from jaxprec.data.fasta import read_fasta
from jaxprec.data.files import decode, read_chunks
from jaxprec.errors import InputError

Format = Literal["fasta", "jsonl", "text"]
Document = Iterable[str]
"""A document in pieces, since a text file is one document of any size."""

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "fasta": (".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas", ".fsa"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
}
_COMPRESSED = {".gz", ".bgz", ".bz2", ".xz"}
_USUAL_FIELDS = ("text", "sequence")


def detect_format(path: Path, otherwise: Format) -> Format:
    """By the file's suffix or, failing that, its first lines."""
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix not in _COMPRESSED]
    for format, known in _SUFFIXES.items():
        if suffixes and suffixes[-1] in known:
            return format
    head = next(read_chunks(path), b"")
    if re.match(rb"\s*>.*\n\s*[A-Za-z*-]{10,}[ \t]*(\n|$)", head):
        return "fasta"
    return "jsonl" if re.match(rb'\s*\{\s*".*\}[ \t]*(\n|$)', head) else otherwise


def read_documents(path: Path, format: Format, field: str | None) -> Iterator[Document]:
    if format == "fasta":
        return ([record.sequence] for record in read_fasta(path))
    if format == "jsonl":
        return ([text] for text in _read_jsonl(path, field))
    return iter([(text for _, text in _decoded_chunks(path))])


def _decoded_chunks(path: Path) -> Iterator[tuple[int, str]]:
    """Pieces of whole lines, each with the number of its first line."""
    line = 1
    for chunk in read_chunks(path):
        yield line, decode(path, chunk, line)
        line += chunk.count(b"\n")


def _read_jsonl(path: Path, field: str | None) -> Iterator[str]:
    for first_line, chunk in _decoded_chunks(path):
        for number, line in enumerate(chunk.split("\n"), first_line):
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            entry = _parse_object(line.strip(), where)
            field = field or next((name for name in _USUAL_FIELDS if name in entry), None)
            if field not in entry:
                wanted = repr(field) if field else " or ".join(map(repr, _USUAL_FIELDS))
                raise InputError(
                    f"{where}: there is no field {wanted}, only {list(entry)[:20]}. "
                    "Name the one to train on in data.field."
                )
            if not isinstance(entry[field], str):
                raise InputError(f"{where}: {field!r} must be a string, not {entry[field]!r:.40}.")
            yield entry[field]


def _parse_object(line: str, where: str) -> dict:
    try:
        entry = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "nested too deeply or a number too long")
    else:
        if isinstance(entry, dict):
            return entry
        problem = "not an object"
    raise InputError(
        f"{where}: {line[:40]!r} is not JSONL ({problem}). "
        'Write one whole object to a line, like {"text": "..."}.'
    )
