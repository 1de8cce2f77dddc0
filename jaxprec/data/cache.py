"""The token cache: a file tokenized once, then memory-mapped."""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import filelock
import numpy as np

from jaxprec.data.documents import Document, Format, read_documents
from jaxprec.data.tokenizer import Tokenizer
from jaxprec.errors import InputError

_FORMAT = 1
_INDEX = np.dtype([("length", "<i8"), ("digest", "<u8")])
_SLAB = 1 << 22


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The documents of one file, end to end. Empty ones are left out.

    Attributes:
      digests: A hash of each document, which finds its copies.
      histogram: How often each token id occurs.
      fingerprint: A hash of all the documents, whatever the file's name, format or encoding.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    digests: np.ndarray
    histogram: np.ndarray
    fingerprint: str

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxprec" / "tokens"


def load_corpus(
    path: Path, format: Format, field: str | None, tokenizer: Tokenizer, cache_dir: Path
) -> Corpus:
    """Open the cache of `path`, building it first if the file is new or has changed."""
    stat = path.stat()
    # ctime catches an edit that put the size and mtime back, as `cp -p` does.
    source = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    key = json.dumps([_FORMAT, *source, format, field, tokenizer.name])
    folder = cache_dir.expanduser() / f"{path.name[:40]}-{_digest(key.encode())}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if (corpus := _open(folder, tokenizer.dtype)) is None:
                _build(folder, read_documents(path, format, field), tokenizer, path)
                corpus = _open(folder, tokenizer.dtype)
    except OSError as error:
        raise InputError(
            f"The token cache {folder} cannot be written: {error.strerror}. "
            "Set data.cache_dir to a folder with room."
        ) from None
    assert corpus is not None
    return corpus


def _open(folder: Path, dtype: np.dtype) -> Corpus | None:
    """None if the cache is absent, unfinished or cut short."""
    try:
        summary = json.loads((folder / "summary.json").read_text())
        index = np.memmap(folder / "index.bin", _INDEX, "r")
        tokens = np.memmap(folder / "tokens.bin", dtype, "r")
    except (FileNotFoundError, ValueError):
        return None
    if not len(tokens) == index["length"].sum() == sum(summary["histogram"]):
        return None
    histogram = np.array(summary["histogram"])
    return Corpus(tokens, index["length"], index["digest"], histogram, summary["fingerprint"])


def _build(folder: Path, documents: Iterable[Document], tokenizer: Tokenizer, source: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        fingerprint = _write_tokens(folder, documents, tokenizer)
        if (folder / "tokens.bin").stat().st_size == 0:
            raise InputError(f"{source} holds no sequence or text. Give a file that does.")
        tokens = np.memmap(folder / "tokens.bin", tokenizer.dtype, "r")
        histogram = np.zeros(tokenizer.vocab_size, np.int64)
        for start in range(0, len(tokens), _SLAB):
            histogram += np.bincount(tokens[start : start + _SLAB], minlength=len(histogram))
        if np.isin(histogram.nonzero(), tokenizer.encode(" \t\n")).all():
            raise InputError(f"{source} holds only blank lines. Give a file with something in it.")
        # Written last: a cache without it is unfinished.
        summary = {"format": _FORMAT, "fingerprint": fingerprint, "histogram": histogram.tolist()}
        (folder / "summary.json").write_text(json.dumps(summary))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_tokens(folder: Path, documents: Iterable[Document], tokenizer: Tokenizer) -> str:
    fingerprint = hashlib.sha256()
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "index.bin").open("wb") as index:
        for document in documents:
            length, digest = 0, hashlib.sha256()
            for piece in document:
                ids = tokenizer.encode(piece)
                tokens.write(ids.data)
                digest.update(ids.data)
                length += len(ids)
            if length:
                entry = length.to_bytes(8, "little") + digest.digest()[:8]
                index.write(entry)
                fingerprint.update(entry)
    return fingerprint.hexdigest()[:16]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
