"""The files that a path, a folder or a pattern names, and the format of each."""

import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from jaxprec.data.readers.remote import File, RemoteFile, list_objects, look_up
from jaxprec.data.readers.text import read_chunks, read_head, reading, whole_lines
from jaxprec.errors import InputError, suggest
from jaxprec.files import PathLike, is_url

Format = Literal["fasta", "fastq", "jsonl", "parquet", "text", "megatron", "npy"]
IN_PLACE = ("megatron", "npy")
"""The formats of token ids that are read where they lie."""

_File = TypeVar("_File", bound=File)

_BUNDLED_PREFIX = "bundled:"
_BUNDLED = Path(__file__).parents[1] / "bundled"
_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas", ".fsa", ".mfa"], "fasta"),
    ".a3m": "fasta",
    **dict.fromkeys([".fq", ".fastq"], "fastq"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_TOKEN_FILES = {".bin", ".npy"}
_COMPRESSED = {".gz", ".bgz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
_INDEXES = {".fai", ".gzi", ".dict", ".md5", ".sha256", ".crc"}
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}

_NOTES = re.compile(r"(?i)(readme|licen[cs]e|copying|notice|changelog|md5\w*sums?)(\.\w+)?$")

_COMMENTS = rb"(?:\s|[;#!].*\n)*+"
_FASTQ = re.compile(_COMMENTS + rb"@.*\n(?:[A-Za-z.* \t-]*+\n)++[ \t]*\+")
_JSONL = re.compile(rb'\s*+\{\s*"(?:.*\}[ \t]*+(?:\s*+\Z|\n\s*+\{)|[^"]*"\s*:.{65000})')
_ROWS = re.compile(rb'\s*+\{(?:.*\}[ \t]*+\n\s*+\{|.*"(?:text|sequence)"\s*:\s*")')
_ID_ROWS = re.compile(rb'\s*+\{.*"(?:input_ids|token_ids)"\s*:\s*\[')
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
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


def find_data(path: PathLike | Sequence[PathLike], leave_out: Path) -> list[File]:
    """As `find_files`, and in object storage too.

    Megatron's two files are named by either, or by what they share, and found as the `.bin`.
    """
    if not isinstance(path, str | os.PathLike):
        found = [file for one in path for file in find_data(one, leave_out)]
        return [*{file.resolve(): file for file in found}.values()] or [*find_files(path)]
    files: Sequence[File]
    if is_url(name := os.path.expanduser(path)):
        files = _find_objects(name)
    else:
        is_prefix = not os.path.lexists(name) and os.path.exists(f"{name}.idx")
        files = find_files(f"{name}.bin" if is_prefix else path, leave_out)
    pairs = ((file.suffix == ".idx" and beside(file, ".bin")) or file for file in files)
    return list(dict.fromkeys(pairs))


def _find_objects(url: str) -> list[RemoteFile]:
    if (is_pattern := bool(re.search(r"[*?[]", url))) or not (one := look_up(url)):
        listed = [x for x in list_objects(url) if x.suffix.lower() not in _INDEXES]
        if empty := [file for file in listed if not file.size and not file.url.endswith("/")]:
            _warn_of_empty(empty)
        files = [file for file in listed if file.size]
        files = files if is_pattern else _choose(url, files)
        if files := files or [*filter(None, [look_up(f"{url}.bin")])]:
            return files
        raise InputError(f"{url} has no file to read. Check the name.")
    if not one.size:
        raise InputError(f"The file {url} is empty. Download or write it again.")
    return [one]


def beside(path: File, suffix: str) -> File | None:
    """The file whose name has that suffix in place of its own, if there is one."""
    name = str(path).removesuffix(path.suffix) + suffix
    if isinstance(path, RemoteFile):
        return look_up(name)
    return Path(name) if os.path.isfile(name) else None


def token_format(path: File, has_dtype: bool) -> Format | None:
    """If it is named as a file of token ids, and is not plainly text."""
    if path.suffix.lower() != ".bin":
        return "npy" if path.suffix.lower() == ".npy" else None
    if beside(path, ".idx"):
        return "megatron"
    return "npy" if has_dtype or _CONTROL.search(read_head(path)) else None


def detect_format(path: File, otherwise: Format) -> Format:
    """By the file's suffix, or else by its first lines if they leave no doubt."""
    named = _FORMATS.get(_suffix(path))
    if named in ("jsonl", "parquet"):
        return named
    if (head := read_head(path)).startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith(b"MMIDIDX"):
        raise InputError(
            f"{path} is Megatron's index, and has no .bin file beside it. Copy that too."
        )
    if head.startswith(b"\x93NUMPY"):
        raise InputError(f"{path} is a NumPy array. If it holds token ids, set data.format=npy.")
    if _suffix(path) in _TOKEN_FILES and path.suffix.lower() in _COMPRESSED:
        raise InputError(f"{path} is compressed, and token ids are read where they lie. Unpack it.")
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


def _has_rows(path: File) -> bool:
    """Whether it is JSONL. Metadata is one object, which has no text of its own."""
    pieces = whole_lines(path, read_chunks(path), 1 << 30, "Write one object to a line.")
    head = b"".join(text for _, text in itertools.islice(pieces, 2))
    return bool(_ROWS.match(head) or _ID_ROWS.match(head))


def _has_sequences(head: bytes, one_in: int) -> bool:
    """Whether more than one in so many characters below the headers are of sequences."""
    body = re.sub(rb"(?m)^[ \t]*+[>@+;#!].*", b"", head).replace(b"-", b"")
    return one_in * sum(map(len, _NOT_WORDS.findall(body))) > len(b"".join(body.split()))


def _suffix(path: File) -> str:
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
        _warn_of_empty(empty)
    return files


def _warn_of_empty(files: Sequence[File]) -> None:
    warnings.warn(f"{len(files):,} empty file(s) are not read: {_some(files)}.", stacklevel=4)


def _choose(folder: str, files: list[_File]) -> list[_File]:
    """Those that are named as data; or else token ids, if they are most of the folder; or else the
    `.txt` files, the rest, or the `.json` files.
    """
    tokens = {path for path in files if path.suffix.lower() in _TOKEN_FILES}
    indexes = {str(path).removesuffix(".bin") + ".idx" for path in tokens}
    files = [path for path in files if str(path) not in indexes]
    # Tokenizer files may be larger than a small corpus, but an index leaves no doubt.
    are_tokens = any(path.suffix == ".bin" and beside(path, ".idx") for path in tokens) or (
        sum(path.stat().st_size * (1 if path in tokens else -1) for path in files) > 0
    )

    def rank(path: File) -> int:
        if path.suffix.lower() == ".json" and not _has_rows(path):
            return 4
        if _suffix(path) in _FORMATS:
            return 0
        return 1 if are_tokens and path in tokens else 2 if _suffix(path) == ".txt" else 3

    ranks = {p: rank(p) for p in files if _suffix(p) in _FORMATS or not _NOTES.match(p.name)}
    best, pattern = min(ranks.values(), default=0), os.path.join(folder, "*")
    chosen, others = ([p for p in ranks if (ranks[p] == best) == side] for side in (True, False))
    if best > 1 and sum(p.stat().st_size for p in others) > sum(p.stat().st_size for p in chosen):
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


def _some(paths: Sequence[File]) -> str:
    return ", ".join([path.name for path in paths[:3]] + ["..."] * (len(paths) > 3))
