"""A check, and how it came out. It imports no JAX, so that a parent process can use it."""

import dataclasses
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from jaxprec.errors import JaxprecError

_LONGEST_DETAIL = 1500


class Failed(JaxprecError):
    """A check ran to its end, and found something wrong."""


class Skipped(JaxprecError):
    """A check cannot run on this machine."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Check:
    """A named test of one kernel or feature.

    Attributes:
      test: Returns what it measured, or raises.
      remedy: The recipe key and value with which a run does without the kernel.
      obstacle: Why it cannot run here, if that is known beforehand.
    """

    name: str
    test: Callable[[], str]
    remedy: str | None = None
    obstacle: str | None = None

    def run(self) -> tuple[Outcome, Exception | None]:
        """The outcome, and the exception if it was not the check's own verdict."""
        if self.obstacle:
            return Outcome(self.name, "skipped", self.obstacle), None
        start, unexpected = time.monotonic(), None
        try:
            outcome = Outcome(self.name, "passed", self.test())
        except Skipped as reason:
            outcome = Outcome(self.name, "skipped", str(reason))
        except Failed as verdict:
            outcome = failure(self.name, str(verdict), self.remedy)
        except Exception as error:
            outcome, unexpected = failure(self.name, describe(error), self.remedy), error
        return dataclasses.replace(outcome, seconds=round(time.monotonic() - start, 1)), unexpected


def failure(name: str, cause: str, remedy: str | None = None) -> Outcome:
    advice = f" To train without it, set {remedy}." if remedy else ""
    return Outcome(name, "failed", f"{cause.rstrip('.')}.{advice}")


def describe(error: Exception) -> str:
    """On one line. XLA's messages can hold a whole program."""
    text = " ".join(str(error).split())[:_LONGEST_DETAIL]
    if isinstance(error, JaxprecError):
        return text
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {text}"
