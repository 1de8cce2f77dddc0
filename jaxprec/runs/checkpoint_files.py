"""A checkpoint's folder: what its metadata says, and why it cannot be read."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from jaxprec.errors import InputError
from jaxprec.runs.divergence import Divergence
from jaxprec.runs.migrations import implied_summary
from jaxprec.runs.run_folder import replace_file

_METADATA = "_CHECKPOINT_METADATA"
_LOST = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class Damaged(InputError):
    """A checkpoint does not hold what was written. Nothing else is a reason to pass over one."""


class Summary(pydantic.BaseModel, frozen=True):
    """What can be known of a checkpoint without reading its arrays.

    Attributes:
      skipped: The steps so far that were not finite.
      awaits_evaluation: Its evaluation was interrupted.
      stuck: The run failed, and must go on from an earlier checkpoint.
      general_until: The last step that takes the general program, since one before it overflowed.
      since_logged: What the next log line will say of the steps since the last, such as their
        largest loss.
    """

    eval_loss: pydantic.FiniteFloat | None = None
    skipped: int = 0
    awaits_evaluation: bool = False
    stuck: bool = False
    general_until: int = 0
    divergence: Divergence = Divergence()
    since_logged: dict[str, pydantic.FiniteFloat | int] = pydantic.Field(default_factory=dict)


def read_metadata(where: Path) -> dict[str, Any]:
    return json.loads((where / _METADATA).read_bytes())["custom_metadata"]


def read_summary(where: Path) -> Summary | None:
    """None if the metadata is damaged."""
    with contextlib.suppress(Damaged), reading(where):
        metadata = read_metadata(where)
        return Summary(**implied_summary(metadata) | metadata)
    return None


def amend(where: Path, **entries: object) -> None:
    with reading(where):
        content = json.loads((where / _METADATA).read_bytes())
    content["custom_metadata"] |= entries
    replace_file(where / _METADATA, json.dumps(content).encode())


@contextlib.contextmanager
def reading(where: Path) -> Iterator[None]:
    """Tells damage from a fault of the storage, which may pass."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Orbax and TensorStore raise plain Exceptions.
        if (code := _error_number(error)) not in (None, *_LOST):
            raise InputError(
                f"The checkpoint {where} cannot be read now: {os.strerror(code or 0)}. It was left "
                "as it is. Check the storage, and run the same command again."
            ) from error
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise InputError(f"The checkpoint {where} does not fit in memory: {error}") from error
        raise Damaged(f"The checkpoint {where} cannot be read ({reason(error)}).") from error


def reason(error: BaseException) -> str:
    """The gist of an error of orbax's or TensorStore's, which can fill a screen."""
    if code := _error_number(error):
        return os.strerror(code)
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.160}"


def _error_number(error: BaseException | None) -> int | None:
    """The operating system's, however the error was wrapped."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            return int(code[1])
        error = error.__cause__
    return None
