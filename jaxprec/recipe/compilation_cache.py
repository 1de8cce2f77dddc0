"""JAX's persistent cache of compiled programs, for a command that may be killed at any moment."""

import os
from pathlib import Path

import filelock
import jax

from jaxprec.files import PathLike, cache_home
from jaxprec.stderr import say

_MAX_BYTES = 4 * 10**9


def use_compilation_cache(run_dir: PathLike) -> None:
    """Keep programs in the user's cache folder, unless JAX has been told of another, or of none."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None:
        return
    if not settings["jax_enable_compilation_cache"]:
        return
    folder = (cache_home() / "programs").resolve()
    # What is in the cache is run, and a run folder may be someone else's.
    if folder.is_relative_to(Path(run_dir).expanduser().resolve()):
        say(f"compiled programs are not kept, because {folder} is inside the run folder")
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove_unfinished(folder)
    except OSError as error:
        say(f"compiled programs are not kept in {folder}: {error.strerror or error}")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # With a limit, JAX also locks the folder, and follows each entry with its time of use.
    if settings["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    # JAX's default of a second leaves out most of a small model's programs.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _remove_unfinished(folder: Path) -> None:
    """JAX writes an entry in place, and never replaces one that a kill has cut short."""
    with filelock.FileLock(folder / ".lockfile", timeout=10):
        for entry in folder.glob("*-cache"):
            time_of_use = entry.with_name(entry.name.removesuffix("cache") + "atime")
            if not (time_of_use.exists() and entry.stat().st_size):
                entry.unlink()
