"""Scoring the held-out batches."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import xxhash

from jaxprec.runs import checksums
from jaxprec.stderr import say
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.tasks.task import Batch, Task, lacks_labels

_SILENT_SECONDS = 30


class Evaluator:
    """The scalars of all held-out batches, as if they were one.

    Attributes:
      fingerprint: A digest of the batches, or None if there is none.
    """

    def __init__(self, compiled: Steps, task: Task, batches: Sequence[Batch]):
        self._compiled, self._task, self._batches = compiled, task, batches
        survey = jax.jit(lambda rows: (task.counts(rows), jax.tree.map(checksums.on_device, rows)))
        surveys = jax.device_get(list(map(survey, self._placed())))
        sums = np.array(jax.tree.leaves([own for _, own in surveys]))
        self.fingerprint = xxhash.xxh3_64_hexdigest(sums.tobytes()) if surveys else None
        # As floats, since a held-out set can pass 2^31 tokens.
        self._counts = jax.tree.map(
            lambda *terms: np.float32(sum(map(float, terms))), *[x for x, _ in surveys] or [{}]
        )
        if empty := [name for name, count in self._counts.items() if not count]:
            say(f"warning: the held-out data has no {' or '.join(empty)}")

    def __call__(
        self, state: TrainState, should_stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """Nothing, if it is told to stop before the last batch."""
        terms: list[dict] = []
        last_said = time.monotonic()
        for batch in self._placed():
            if should_stop():
                return {}
            if time.monotonic() - last_said > _SILENT_SECONDS:
                say(f"{len(terms):,} of {len(self._batches):,} held-out batches")
                last_said = time.monotonic()
            terms.append(self._compiled.evaluate(state, batch, self._counts))
            # The next batch is read while this one runs.
            if len(terms) > 1:
                terms[-2] = jax.device_get(terms[-2])
        scalars = {name: sum(float(term[name]) for term in terms) for name in terms[0]}
        if lacks_labels(self._counts, scalars["loss"]):
            scalars = dict.fromkeys(scalars, math.nan)
        logged = itertools.starmap(self._task.logged_as, scalars.items())
        return {f"eval_{name}": value for name, value in logged}

    def _placed(self) -> Iterator[Batch]:
        return (self._compiled.place(self._batches[n]) for n in range(len(self._batches)))
