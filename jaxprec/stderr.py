"""A standard error that never fails: no work is lost because nobody reads about it."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_QUIET_SECONDS = 30


class Stderr:
    """Writes to `sys.stderr` unless that is None, closed, full or a broken pipe."""

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except (AttributeError, ValueError):
            pass
        except OSError:
            # Python would try again as it exits, and change the exit status.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


def say(message: str, *, every_process: bool = False) -> None:
    for line in message.splitlines() if every_process or is_first_process() else ():
        with tqdm.external_write_mode(sys.stderr):
            Stderr().write(f"jaxprec: {line}\n")


def counting(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Says now and then how far a long pass has come."""
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > _QUIET_SECONDS:
            say(f"{done:,} of {total:,} {what}")
            last = time.monotonic()
        yield item


def is_first_process() -> bool:
    jax = sys.modules.get("jax")
    return jax is None or not jax.distributed.is_initialized() or jax.process_index() == 0
