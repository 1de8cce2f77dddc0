"""Scoring the held-out batches."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxprec.train.report import say
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.task import Batch, Task


def evaluator(
    compiled: Steps, task: Task, batches: Sequence[Batch]
) -> Callable[[TrainState], dict[str, float]]:
    """The scalars of all held-out batches, as if they were one."""

    def placed() -> Iterator[Batch]:
        return (compiled.place(batches[index]) for index in range(len(batches)))

    each = list(map(jax.jit(task.counts), placed()))
    if not each:
        return lambda state: {}
    # As floats, since a held-out set can pass 2^31 tokens.
    counts = jax.tree.map(lambda *parts: np.float32(sum(map(float, parts))), *each)
    if empty := [name for name, count in counts.items() if not count]:
        say(f"warning: the held-out data has no {' or '.join(empty)}")

    def evaluate(state: TrainState) -> dict[str, float]:
        shares: list[dict] = []
        for batch in placed():
            shares.append(compiled.evaluate(state, batch, counts))
            # The next batch is read while this one runs.
            if len(shares) > 1:
                shares[-2] = jax.device_get(shares[-2])
        return {f"eval_{name}": sum(float(share[name]) for share in shares) for name in shares[0]}

    return evaluate
