"""The folder that a run writes, and that one job at a time may hold."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
from flax import traverse_util

from jaxprec.data.files import PathLike
from jaxprec.errors import InputError
from jaxprec.parallel.hosts import is_first_process

FORMAT = 1
MANIFEST = "run.json"
RECIPE = "recipe.yaml"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
ORIGIN = "origin"
PROFILE = "profile"


@contextlib.contextmanager
def open_run_folder(run_dir: PathLike) -> Iterator[Path]:
    """Create or reopen a run folder and hold its lock, which ends with the process."""
    if "://" in os.fspath(run_dir):
        raise InputError(f"run_dir must be a folder on a mounted file system, not {run_dir}.")
    folder = Path(run_dir).expanduser().resolve()
    if not is_first_process():
        yield folder
        return
    lock = filelock.FileLock(folder / ".lock", timeout=0, is_singleton=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another job is using {folder}. Stop it, or change run_dir.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be the run_dir: {error.strerror}.") from None
    try:
        if not read_manifest(folder):
            _claim(folder)
        yield folder
    finally:
        lock.release()


def read_manifest(folder: Path) -> dict:
    """Empty if the folder holds no run."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder / MANIFEST} is not a jaxprec run's manifest. Restore it, or change run_dir."
        ) from None
    if newer:
        raise InputError(
            f"{folder} has run format {manifest['format']}, and this jaxprec reads up to {FORMAT}. "
            "Upgrade jaxprec."
        )
    return manifest


def saved_steps(folder: Path) -> list[int]:
    """The steps whose checkpoints are complete, oldest first."""
    return sorted(
        int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdigit()
    )


def recorded_section(manifest: dict, name: str) -> dict:
    """A section of the recipe that a run was last started with."""
    settings = manifest.get("settings", {})
    inside = {key: value for key, value in settings.items() if key.startswith(f"{name}.")}
    return traverse_util.unflatten_dict(inside, sep=".").get(name, {})


def write_manifest(folder: Path, **entries: object) -> None:
    replace_text(folder / MANIFEST, json.dumps({"format": FORMAT, **entries}, indent=2) + "\n")


def replace_text(path: Path, text: str) -> None:
    """Write a file so that a crash leaves the old one or the new one, never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _claim(folder: Path) -> None:
    for name in (RECIPE, METRICS, CHECKPOINTS, ORIGIN):
        if (folder / name).exists():
            raise InputError(
                f"{folder} is not a jaxprec run, and training would overwrite its {name}. "
                "Set run_dir to a new folder."
            )
    write_manifest(folder)
