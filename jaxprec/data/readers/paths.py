"""The files that a path, a folder or a pattern names, and the format of each."""

import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from jaxprec.data.readers.text import read_chunks, read_head, reading, whole_lines
from jaxprec.errors import InputError, suggest
from jaxprec.files import PathLike

Format = Literal["fasta", "fastq", "jsonl", "parquet", "text"]

_BUNDLED_PREFIX = "bundled:"
_BUNDLED = Path(__file__).parents[1] / "bundled"
_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas", ".fsa", ".mfa"], "fasta"),
    ".a3m": "fasta",
    **dict.fromkeys([".fq", ".fastq"], "fastq"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_COMPRESSED = {".gz", ".bgz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
_INDEXES = {".fai", ".gzi", ".dict", ".md5", ".sha256", ".crc"}
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}

_NOTES = re.compile(r"(?i)(readme|licen[cs]e|copying|notice|changelog|md5\w*sums?)(\.\w+)?$")

_COMMENTS = rb"(?:\s|[;#!].*\n)*+"
_FASTQ = re.compile(_COMMENTS + rb"@.*\n(?:[A-Za-z.* \t-]*+\n)++[ \t]*\+")
_JSONL = re.compile(rb'\s*+\{\s*"(?:.*\}[ \t]*+(?:\s*+\Z|\n\s*+\{)|[^"]*"\s*:.{65000})')
_ROWS = re.compile(rb'\s*+\{(?:.*\}[ \t]*+\n\s*+\{|.*"(?:text|sequence)"\s*:\s*")')
_NOT_WORDS = re.compile(rb"[A-Za-z]{25,}|[A-Z]{10,}|[ACGTUNacgtun]{10,}")


def find_file(path: PathLike) -> Path:
    """The file that `path` or "bundled:NAME" names, which must exist and hold something."""
    name = os.fspath(path)
    if name.startswith(_BUNDLED_PREFIX):
        choices = {_BUNDLED_PREFIX + file.name: file for file in sorted(_BUNDLED.glob("*.gz"))}
        if name not in choices:
            raise InputError(f"There is no {name!r}. {suggest(name, choices)}")
        return choices[name]
    file = Path(os.path.expanduser(name))
    try:
        size = file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"The file {name} does not exist. Check the path; it starts from {Path.cwd()}."
        ) from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if not file.is_file():
        kind = "a folder" if file.is_dir() else "a pipe or a device"
        raise InputError(f"{name} is {kind}. Give the path of one ordinary file.")
    if size == 0:
        raise InputError(f"The file {name} is empty. Download or write it again.")
    return file


def find_files(path: PathLike | Sequence[PathLike], leave_out: Path | None = None) -> list[Path]:
    """One file, or those of a folder or a pattern, in order of name and none under `leave_out`.

    A list of those gives its files in its own order, each once.
    """
    if not isinstance(path, str | os.PathLike):
        if not path:
            raise InputError("The list of files is empty. Name a file, a folder or a pattern.")
        found = (file for one in path for file in find_files(one, leave_out))
        return list({file.resolve(): file for file in found}.values())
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
    """By the file's suffix, or else by its first lines if they leave no doubt."""
    named = _FORMATS.get(_suffix(path))
    if named in ("jsonl", "parquet"):
        return named
    if read_head(path).startswith(b"PAR1\x15"):
        return "parquet"
    head = b""
    for chunk in read_chunks(path):
        if len(head := (head + chunk)[: 1 << 16]) == 1 << 16:
            break
    # FASTA and FASTQ are often named as each other.
    if _FASTQ.match(head) and (named or otherwise != "text" or _has_sequences(head, 5)):
        return "fastq"
    if re.match(_COMMENTS + b">", head) and (named or _has_sequences(head, 2)):
        return "fasta"
    return named or ("jsonl" if _JSONL.match(head) else otherwise)


def _has_rows(path: Path) -> bool:
    """Whether it is JSONL. Metadata is one object, which has no text of its own."""
    pieces = whole_lines(path, read_chunks(path), 1 << 30, "Write one object to a line.")
    return bool(_ROWS.match(b"".join(text for _, text in itertools.islice(pieces, 2))))


def _has_sequences(head: bytes, one_in: int) -> bool:
    """Whether more than one in so many characters below the headers are of sequences."""
    body = re.sub(rb"(?m)^[ \t]*+[>@+;#!].*", b"", head).replace(b"-", b"")
    return one_in * sum(map(len, _NOT_WORDS.findall(body))) > len(b"".join(body.split()))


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
    """Those that are named as data; or else the `.txt` files, the rest, or the `.json` files."""

    def rank(path: Path) -> int:
        if path.suffix.lower() == ".json" and not _has_rows(path):
            return 3
        return 0 if _suffix(path) in _FORMATS else 1 if _suffix(path) == ".txt" else 2

    ranks = {p: rank(p) for p in files if _suffix(p) in _FORMATS or not _NOTES.match(p.name)}
    best, pattern = min(ranks.values(), default=0), os.path.join(folder, "*")
    chosen, others = ([p for p in ranks if (ranks[p] == best) == side] for side in (True, False))
    if best and sum(p.stat().st_size for p in others) > sum(p.stat().st_size for p in chosen):
        raise InputError(
            f"It is not clear whether the data in {folder} is {_some(chosen)} or {_some(others)}. "
            f"Give a pattern, such as '{pattern}{others[0].suffix}'."
        )
    if others := sorted({*files} - {*chosen}):
        warnings.warn(
            f"{len(others):,} file(s) in {folder} are not named as data, and are not read: "
            f"{_some(others)}. A pattern such as '{pattern}' reads them too.",
            stacklevel=3,
        )
    return chosen


def _some(paths: list[Path]) -> str:
    return ", ".join([path.name for path in paths[:3]] + ["..."] * (len(paths) > 3))
