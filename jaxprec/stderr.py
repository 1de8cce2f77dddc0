"""Messages on standard error. No work is lost because nobody can read them."""

import contextlib
import dataclasses
import os
import sys
from typing import Any


def say(message: str, *, every_process: bool = False) -> None:
    """Print each line after "jaxprec: ", above any progress bar. By default only process 0 does."""
    if message and (every_process or is_first_process()):
        from tqdm import tqdm  # Not before there is something to say.

        text = "".join(f"jaxprec: {line}\n" for line in message.splitlines())
        tqdm.write(text, file=Stderr(), end="")


def progress_bar(**options: Any) -> Any:
    """tqdm's. A job's log keeps every line, so there it moves twice a minute."""
    from tqdm import tqdm

    options |= {"mininterval": 0.1 if Stderr().isatty() else 30, "miniters": 1}
    return tqdm(file=Stderr(), unit_scale=True, ncols=80, **options)


def is_first_process() -> bool:
    """The one that prints, and writes a run's small files. Asking does not import JAX."""
    jax = sys.modules.get("jax")
    return jax is None or not jax.distributed.is_initialized() or jax.process_index() == 0


@dataclasses.dataclass(frozen=True)
class Stderr:
    """The `file` for tqdm: `sys.stderr`, unless that is None, closed, full or a broken pipe.

    All instances are equal, which is how `say` finds the bars to clear.
    """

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

    def flush(self) -> None:
        """Each write has been flushed."""

    def isatty(self) -> bool:
        return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)
