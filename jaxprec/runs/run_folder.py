"""The folder that a run writes, and that one job at a time may hold."""

import contextlib
import fcntl
import fnmatch
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxprec.errors import InputError, TrainingError
from jaxprec.files import PathLike, atomic_write, confine
from jaxprec.parallel.hosts import failing_together
from jaxprec.stderr import is_first_process

FORMAT = 2
MANIFEST = "run.json"
RECIPE = "recipe.yaml"
METRICS = "metrics.jsonl"
PLOT = "loss.png"
NUMERICS_PLOT = "numerics.png"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
ORIGIN = "origin"
PROFILE = "profile"
_LOCK = ".lock"
_REPLACED = (RECIPE, METRICS, PLOT, NUMERICS_PLOT, CHECKPOINTS, ORIGIN)
_LARGEST_MANIFEST = 64_000_000
_ADDRESS = re.compile(r"://|^(gs|gcs|s3a?|az|abfss?):/")
# Orbax or TensorStore takes each of these for something other than a plain name.
_MISREAD = re.compile(r"\*\*|\\|\.__lock$|^(gs|s3|az):$")


@contextlib.contextmanager
def open_run_folder(run_dir: PathLike) -> Iterator[Path]:
    """Create or reopen a run folder and hold its lock, which ends with the process.

    Every process of a job calls this, and the first holds the lock.
    """
    folder = resolve(run_dir)
    with contextlib.ExitStack() as stack:
        with failing_together():
            if is_first_process():
                read_manifest(folder)
                stack.enter_context(_locked(folder))
                if not read_manifest(folder):
                    if taken := [name for name in _names(folder) if name in _REPLACED]:
                        raise InputError(
                            f"{folder} is not a jaxprec run, and training would overwrite its "
                            f"{taken[0]}. Set run_dir to a new folder."
                        )
                    write_manifest(folder)
        yield folder


def check_available(run_dir: PathLike) -> None:
    """Refuse a folder that is in use, of a newer release or out of reach, without making one."""
    folder = resolve(run_dir)
    with failing_together():
        if is_first_process():
            with _locked(folder, probe=not read_manifest(folder)):
                pass


def read_manifest(folder: Path) -> dict:
    """Empty if the folder holds no run. Call this before reading anything else there."""
    confine(folder, (MANIFEST, _LOCK, TENSORBOARD, PROFILE, *_REPLACED))
    with reading(path := folder / MANIFEST):
        if MANIFEST not in _names(folder):
            return {}
        with path.open("rb") as file:
            content = file.read(_LARGEST_MANIFEST)
    try:
        if (manifest := json.loads(content))["format"] <= FORMAT:
            return manifest
    except (ValueError, KeyError, TypeError, RecursionError):
        raise not_a_manifest(folder) from None
    raise InputError(
        f"{folder} has run format {manifest['format']}, and this jaxprec reads up to {FORMAT}. "
        "Upgrade jaxprec."
    )


def not_a_manifest(folder: Path) -> InputError:
    return InputError(
        f"{folder / MANIFEST} is not a jaxprec run's manifest. Restore it, or change run_dir."
    )


def saved_steps(folder: Path) -> list[int]:
    """The steps whose checkpoints are complete, oldest first."""
    names = _names(folder / CHECKPOINTS)
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def write_manifest(folder: Path, **entries: object) -> None:
    text = json.dumps({"format": FORMAT, **entries}, indent=2) + "\n"
    replace_file(folder / MANIFEST, text.encode())


def replace_file(path: Path, content: bytes) -> None:
    with writing(path), atomic_write(path) as file:
        file.write(content)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(path, error.strerror or str(error)) from None


def unwritable(path: Path, reason: str) -> TrainingError:
    return TrainingError(
        f"{path} cannot be written: {reason}. What was saved before is intact. Free disk "
        "space, or repair the storage, and the same command resumes."
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be read now: {error.strerror}. Nothing was changed. Check the "
            "storage, and run the same command again."
        ) from None


def _names(folder: Path) -> list[str]:
    """`glob` and `exists` would take a folder that cannot be read for an empty one."""
    with reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def resolve(run_dir: PathLike, key: str = "run_dir") -> Path:
    """The absolute path, if orbax can keep checkpoints there. An error calls it `key`."""
    # `Path` makes one slash of an address's two.
    if _ADDRESS.search(os.fspath(run_dir)):
        raise InputError(
            f"{key} must be a folder on a mounted file system, not {run_dir}: orbax cannot keep "
            "checkpoints on S3, and no object store has the lock and the renames that protect a "
            "run. Train on a disk or a shared file system, and copy the folder to the store and "
            "back, as with `aws s3 sync`. A copy resumes, branches and exports as the run does."
        )
    folder = Path(run_dir).expanduser().resolve()
    for name in folder.parts[1:]:
        if _MISREAD.search(name) or not fnmatch.fnmatchcase(name, name):
            raise InputError(
                f"{folder} cannot be the {key}: orbax takes {name!r} for a pattern or an "
                f"address, and could not read its checkpoints. Rename that folder, or set {key} "
                "to a path outside it."
            )
    return folder


@contextlib.contextmanager
def _locked(folder: Path, *, probe: bool = False) -> Iterator[None]:
    """A probe locks a nameless file, in the nearest folder that exists."""
    try:
        if probe:
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            lock: IO[bytes] = tempfile.TemporaryFile(dir=nearest)  # noqa: SIM115
        else:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / _LOCK).open("ab")
    except OSError as error:
        raise InputError(f"{folder} cannot be the run_dir: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another job is using {folder}. Stop it, or change run_dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"{folder} is on a file system without flock ({error.strerror}), so two jobs could "
                "overwrite each other there. Mount it with flock, or set run_dir to another."
            ) from None
        try:
            yield
        finally:
            # A process that was forked meanwhile shares the lock.
            fcntl.flock(lock, fcntl.LOCK_UN)
