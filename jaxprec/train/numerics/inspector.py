"""What a run finds out about a step: its numerics when they are due, and why it was skipped."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxprec.stderr import say
from jaxprec.train.numerics.faults import FaultFinder
from jaxprec.train.numerics.layers import Layers
from jaxprec.train.numerics.report import NON_FINITE, SPIKE
from jaxprec.train.numerics.survey import Survey
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.tasks.task import Batch


class Inspector:
    """Each explanation is printed, and returned as an entry for the next record.

    Attributes:
      last_fault: A sentence on the last step that was not finite, or nothing.
    """

    def __init__(self, compiled: Steps, fraction: float):
        self._compiled, self._fraction, self._find = compiled, fraction, FaultFinder(compiled)
        self.last_fault = ""

    @functools.cached_property
    def survey(self) -> Survey:
        return Survey(self._compiled, self._fraction)

    def explain_fault(
        self, step: int, state: TrainState, batch: Batch, loss: Any, gradient_squares: Any
    ) -> dict[str, int]:
        try:
            fault = self._find(state, batch, float(loss), np.asarray(gradient_squares))
        except Exception as error:  # A run that can go on must not end for want of an explanation.
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            say(
                f"step {step} was skipped as not finite, and the search for where failed ({reason})"
            )
            self.last_fault = ""
            return {}
        say(f"step {step} was skipped: the first value that is not finite is {fault.what}")
        self.last_fault = f"The first such value was {fault.what}."
        return {f"{NON_FINITE}/{fault.where}": step}

    def explain_spike(self, step: int, gradient_squares: Any) -> Mapping[str, int]:
        layers, totals = Layers(self._compiled.abstract_model), collections.Counter[str]()
        for path, square in zip(layers.parameters, gradient_squares.tolist(), strict=True):
            totals[layers.of(path)] += square
        [(layer, square)] = totals.most_common(1)
        say(
            f"step {step} was skipped as a spike: its gradient norm is "
            f"{totals.total() ** 0.5:.3g}, and that of {layer} alone {square**0.5:.3g}"
        )
        return {f"{SPIKE}/{layer}": step}
