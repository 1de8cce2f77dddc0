"""The files that a path, a folder or a pattern names, and the format of each."""

import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from jaxprec.data.chunks import read_chunks, read_head, reading
from jaxprec.data.files import PathLike, find_file
from jaxprec.errors import InputError

Format = Literal["fasta", "fastq", "jsonl", "parquet", "text"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas", ".fsa", ".mfa"], "fasta"),
    **dict.fromkeys([".fq", ".fastq"], "fastq"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_COMPRESSED = {".gz", ".bgz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
_INDEXES = {".fai", ".gzi", ".dict", ".md5", ".sha256", ".crc"}
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}

_FASTA = re.compile(rb"(?:\s|[;#!].*\n)*+>.*\n\s*[A-Za-z*-]{10,}[ \t]*(\n|$)")
_FASTQ = re.compile(rb"(?:\s|[;#].*\n)*+@.*\n(?:[A-Za-z.* \t-]*+\n)++[ \t]*\+")
_JSONL = re.compile(rb'\s*\{\s*".*\}[ \t]*(\n|$)')


def find_files(path: PathLike, leave_out: Path | None = None) -> list[Path]:
    """One file, or those of a folder or a pattern, in order of name and none under `leave_out`."""
    name = os.path.expanduser(path)
    if os.path.isdir(name):
        files = _choose(name, _with_data(list(_walk(Path(name), leave_out))))
    elif re.search(r"[*?[]", name) and not os.path.lexists(name):
        # A match that is a folder stands for nothing: `**` gives its files too.
        matches = {Path(match) for match in glob.glob(name, recursive=True)}
        files = _with_data([m for m in matches if not (m.is_dir() or _is_under(m, leave_out))])
    else:
        return [find_file(path)]
    if not files:
        raise InputError(
            f"{name} has no file to read. Check the path; it starts from {Path.cwd()}."
        )
    return files


def detect_format(path: Path, otherwise: Format) -> Format:
    """By the file's suffix or its first lines. FASTA and FASTQ are often named as each other."""
    named = _FORMATS.get(_suffix(path))
    if named == "parquet" or read_head(path).startswith(b"PAR1\x15"):
        return "parquet"
    if named == "jsonl":
        return named
    head = b""
    for chunk in read_chunks(path):
        if len(head := head + chunk) > 1 << 16:
            break
    if _FASTQ.match(head):
        return "fastq"
    if _FASTA.match(head):
        return "fasta"
    is_long_object = b"\n" not in head and re.match(rb'\s*\{\s*"[^"]*"\s*:', head)
    return named or ("jsonl" if is_long_object or _JSONL.match(head) else otherwise)


def _suffix(path: Path) -> str:
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix not in _COMPRESSED]
    return suffixes[-1] if suffixes else ""


def _is_under(path: Path, folder: Path | None) -> bool:
    return folder is not None and path.resolve().is_relative_to(folder.resolve())


def _walk(folder: Path, leave_out: Path | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, but not in circles."""
    if (real := folder.resolve()) in above or (above and leave_out and real == leave_out.resolve()):
        return
    with reading(folder):
        entries = list(folder.iterdir())
    for entry in entries:
        if not (entry.name.startswith((".", "~$")) or entry.name in _CLUTTER):
            yield from _walk(entry, leave_out, (*above, real)) if entry.is_dir() else [entry]


def _with_data(paths: list[Path]) -> list[Path]:
    files, empty = [], []
    for path in sorted(path for path in paths if path.suffix.lower() not in _INDEXES):
        if path.is_file() and path.stat().st_size == 0:
            empty.append(path)
        else:
            files.append(find_file(path))
    if empty:
        warnings.warn(f"{len(empty):,} empty file(s) are not read: {_some(empty)}.", stacklevel=3)
    return files


def _choose(folder: str, files: list[Path]) -> list[Path]:
    """Beside data, `.json` and `.txt` files are notes about it. Alone, they are the data."""

    def rank(path: Path) -> int:
        if (suffix := _suffix(path)) in _FORMATS and path.suffix.lower() != ".json":
            return 0
        return 1 if suffix == ".txt" else 2 if suffix == ".json" else 3

    best = min(map(rank, files), default=0)
    if others := [path for path in files if rank(path) != best]:
        warnings.warn(
            f"{len(others):,} file(s) in {folder} are not named as data, and are not read: "
            f"{_some(others)}. A pattern such as '{os.path.join(folder, '*')}' reads them too.",
            stacklevel=3,
        )
    return [path for path in files if rank(path) == best]


def _some(paths: list[Path]) -> str:
    return ", ".join([path.name for path in paths[:3]] + ["..."] * (len(paths) > 3))
