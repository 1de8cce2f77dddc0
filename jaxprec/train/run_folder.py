"""The folder that a run writes, and that one job at a time may hold."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
from flax import traverse_util

from jaxprec.data.files import PathLike
from jaxprec.errors import InputError, TrainingError
from jaxprec.parallel.hosts import failing_together, is_first_process
from jaxprec.train.confine import confine
from jaxprec.train.settings_files import read_json_object

FORMAT = 1
MANIFEST = "run.json"
RECIPE = "recipe.yaml"
METRICS = "metrics.jsonl"
PLOT = "loss.png"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
ORIGIN = "origin"
PROFILE = "profile"
_LOCK = ".lock"
_REPLACED = (RECIPE, METRICS, PLOT, CHECKPOINTS, ORIGIN)


@contextlib.contextmanager
def open_run_folder(run_dir: PathLike) -> Iterator[Path]:
    """Create or reopen a run folder and hold its lock, which ends with the process.

    Every process of a job calls this, and the first holds the lock.
    """
    folder = _path(run_dir)
    with contextlib.ExitStack() as stack:
        with failing_together():
            if is_first_process():
                read_manifest(folder)
                stack.enter_context(_locked(folder))
                if not read_manifest(folder):
                    _claim(folder)
        yield folder


def check_available(run_dir: PathLike) -> None:
    """Refuse a folder that is in use or of a newer release, without making one."""
    folder = _path(run_dir)
    with failing_together():
        if is_first_process() and read_manifest(folder):
            with _locked(folder):
                pass


def read_manifest(folder: Path) -> dict:
    """Empty if the folder holds no run. Call this before reading anything else there."""
    confine(folder, (MANIFEST, _LOCK, TENSORBOARD, PROFILE, *_REPLACED))
    if not os.path.exists(path := folder / MANIFEST):
        return {}
    try:
        manifest = read_json_object(path)
        if manifest["format"] <= FORMAT:
            traverse_util.unflatten_dict(manifest.get("settings", {}), sep=".")
            return manifest
    except (ValueError, KeyError, TypeError, AssertionError):
        raise InputError(
            f"{path} is not a jaxprec run's manifest. Restore it, or change run_dir."
        ) from None
    raise InputError(
        f"{folder} has run format {manifest['format']}, and this jaxprec reads up to {FORMAT}. "
        "Upgrade jaxprec."
    )


def saved_steps(folder: Path) -> list[int]:
    """The steps whose checkpoints are complete, oldest first."""
    return sorted(
        int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()
    )


def recorded_section(manifest: dict, name: str) -> dict:
    """A section of the recipe that a run was last started with."""
    section = traverse_util.unflatten_dict(manifest.get("settings", {}), sep=".").get(name)
    return section if isinstance(section, dict) else {}


def write_manifest(folder: Path, **entries: object) -> None:
    text = json.dumps({"format": FORMAT, **entries}, indent=2) + "\n"
    replace_file(folder / MANIFEST, text.encode())


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that a crash leaves the old one or the new one, never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        # One that is already there may be a link to somewhere else.
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(path, error.strerror or str(error)) from None


def unwritable(path: Path, reason: str) -> TrainingError:
    return TrainingError(
        f"{path} cannot be written: {reason}. What was saved before is whole. Make room on the "
        "disk, or mend it, and the same command resumes."
    )


def _path(run_dir: PathLike) -> Path:
    if "://" in os.fspath(run_dir):
        raise InputError(f"run_dir must be a folder on a mounted file system, not {run_dir}.")
    return Path(run_dir).expanduser().resolve()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / _LOCK, timeout=0, is_singleton=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another job is using {folder}. Stop it, or change run_dir.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be the run_dir: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def _claim(folder: Path) -> None:
    for name in _REPLACED:
        if (folder / name).exists():
            raise InputError(
                f"{folder} is not a jaxprec run, and training would overwrite its {name}. "
                "Set run_dir to a new folder."
            )
    write_manifest(folder)
