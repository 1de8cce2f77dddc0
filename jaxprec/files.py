"""What readers and writers of files have in common: atomic writes, checks, and object stores."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxprec.errors import InputError, MissingExtra, require_extra

PathLike = str | os.PathLike[str]

LFS_POINTER = b"version https://git-lfs"
"""How the file opens that a clone without Git LFS leaves in place of a large one."""


@contextlib.contextmanager
def atomic_write(path: Path, suffix: str = "draft") -> Iterator[IO[bytes]]:
    """A file that replaces `path` once it is all on the disk, so a crash leaves the old or the new.

    Until then it is `.NAME.SUFFIX`. Processes that may write one path at once each need a `suffix`.
    """
    draft = path.with_name(f".{path.name}.{suffix}")
    # One that is already there may be a link to somewhere else.
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb", buffering=1 << 18) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    """`head` is the start of the file that the error will call `name`."""
    if head.startswith(LFS_POINTER):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file that it stands for. Install Git LFS, and "
            "run `git lfs install` and `git lfs pull` in that clone."
        )


def confine(folder: Path, names: Iterable[str], also: Iterable[Path] = ()) -> None:
    """Refuse these entries, and anything below them, if reading one would leave `folder`.

    Links may lead into the folders `also`. An entry that is absent is no fault here.
    """
    roots = [folder.resolve(), *also]
    waiting, seen = [folder / name for name in names], set()
    while waiting:
        path = waiting.pop()
        target = Path(os.path.realpath(path))
        if not any(target.is_relative_to(root) for root in roots):
            raise InputError(
                f"{path} leads to {target}, and nothing outside {folder} is read. "
                "If you trust it, put the real thing in the link's place."
            )
        if target in seen:
            continue
        seen.add(target)
        if os.path.isdir(target):
            # `walk` does not mind that a running job has just removed the folder.
            _, folders, files = next(os.walk(target), ("", [], []))
            waiting += [path / name for name in folders + files]
        elif not os.path.isfile(target) and os.path.exists(target):
            raise InputError(f"{path} is a pipe or a device, not a file. Remove it.")


def is_url(name: PathLike) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+://", os.fspath(name)) is not None


def object_store(url: str) -> tuple[Any, str]:
    """fsspec's file system for an address, and the path within it. It caches no listing.

    Credentials come from the environment and the usual files. A cloud's metadata service is asked
    for them only under `AWS_EC2_METADATA_DISABLED=false`, or `FSSPEC_GS_TOKEN=cloud`.
    """
    scheme = url.partition("://")[0]
    require_extra("storage", "fsspec")
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("s3", "s3a"):
        require_extra("storage", "s3fs")
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            profile = fsspec.config.conf.get("s3", {}).get("profile")
            options["session"] = _aws_session(profile, os.getpid())
    elif scheme in ("gs", "gcs"):
        settings = fsspec.config.conf.get("gs", {}) | fsspec.config.conf.get("gcs", {})
        login = Path("~/.config/gcloud/application_default_credentials.json").expanduser()
        file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or (login.is_file() and str(login))
        options["token"] = settings.get("token") or file or "anon"
    try:
        return fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        raise MissingExtra(f"{url} cannot be read: {error}") from None
    except ValueError as error:
        raise InputError(f"{url} cannot be read: {error}") from None


@functools.cache
def _aws_session(profile: str | None, process: int) -> Any:
    """One for each process, so that fsspec reuses its connections."""
    from aiobotocore.session import AioSession

    session = AioSession(profile=profile)
    session.get_component("credential_provider").remove("iam-role")
    return session


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxprec"
