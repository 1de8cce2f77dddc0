"""Taking each step with the optimistic program, or with the general one where that overflows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxprec.sharding.gradient_step import OVERFLOWED
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.tasks.task import Batch

GENERAL_STEPS = 32
"""How many follow one that overflows. Each is a little slower, but a miss wastes two steps."""


@dataclasses.dataclass
class Attempt:
    """A step that has been dispatched. Until it is confirmed, it may have to be taken again."""

    step: int
    batch: Batch
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    general: bool = False
    overflowed: Any = False
    """On the device, until it is read."""


class Stepper:
    """Confirm each step before taking the one after the next, so that one is always queued.

    The two programs may round differently. Which one a step takes depends only on the earlier
    steps' flags, not on when they were read, so a run that keeps `general_until` resumes exactly.

    Attributes:
      state: After the last step that did not have to be taken again.
      general_until: The last step that is known to take the general program.
    """

    def __init__(
        self,
        compiled: Steps,
        state: TrainState,
        general_until: int,
        prepare: Callable[[Batch, bool], None],
    ):
        """`prepare(batch, general)` is called before each use of a program."""
        self._compiled, self._prepare = compiled, prepare
        self.state, self.general_until = state, general_until
        self._newest: Attempt | None = None

    def take(self, step: int, batch: Batch) -> Attempt:
        if self._newest and self._newest.general and step > self.general_until:
            self.confirm(self._newest)
        self._dispatch(attempt := Attempt(step, batch))
        self._newest = attempt
        return attempt

    def confirm(self, attempt: Attempt) -> dict[str, Any]:
        """Its final metrics. Every process reads the same flag."""
        overflowed, attempt.overflowed = bool(attempt.overflowed), False
        if overflowed:
            self.general_until = max(self.general_until, attempt.step + GENERAL_STEPS)
        if overflowed and not attempt.general:
            self._dispatch(attempt)
            # The step behind it found the state a step short, and changed nothing either.
            if self._newest and self._newest is not attempt:
                self._dispatch(self._newest)
            attempt.overflowed = False
        return attempt.metrics

    def _dispatch(self, attempt: Attempt) -> None:
        attempt.general = attempt.step <= self.general_until
        self._prepare(attempt.batch, attempt.general)
        self.state, attempt.metrics = self._compiled.train(
            self.state, attempt.batch, np.int32(attempt.step), optimistic=not attempt.general
        )
        attempt.overflowed = attempt.metrics.pop(OVERFLOWED, False)
