"""A schedule as tables, from which each device reads the lengths of its loops."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxprec.parallel.schedule import BACKWARD, FORWARD, IDLE, Stages, ticks


class Timetable(NamedTuple):
    """A stage's layers go in repeats of one pattern: some of kind 0, some of kind 1, and so on.

    The tables of stages have a last row of zeros, for `IDLE`.

    Attributes:
      stage, microbatch: `[half, tick, device]`.
      repeats: `[stage]`.
      counts: `[stage, repeat, kind]`, the layers in a row.
      starts: `[stage, repeat, kind]`, the first one's place among the stage's layers of its kind.
      slots: `[stage, kind]`, where the device holds the weights of the first of those.
      stash: `[half, tick, device, kind, place]`, where it keeps that layer's activations.
    """

    stage: Any
    microbatch: Any
    repeats: Any
    counts: Any
    starts: Any
    slots: Any
    stash: Any


def timetable(stages: Stages, microbatches: int) -> Timetable:
    order, kinds = ticks(stages.devices, stages.per_device, microbatches), max(stages.kinds) + 1
    patterns = [
        _in_repeats([stages.kinds[layer] for layer in stages.layers(stage)], kinds)
        for stage in range(len(stages.split))
    ]
    repeats = np.array([*map(len, patterns), 0])
    counts = np.zeros((len(repeats), repeats.max(), kinds), int)
    for stage, pattern in enumerate(patterns):
        counts[stage, : len(pattern)] = np.reshape(pattern, (-1, kinds))
    totals = counts.sum(1)
    by_device = totals[:-1].reshape(stages.per_device, stages.devices, kinds)
    slots = np.pad((by_device.cumsum(0) - by_device).reshape(-1, kinds), [(0, 1), (0, 0)])

    stash = np.zeros((*order.stage.shape, kinds, totals.max()), int)
    for device, kind in itertools.product(range(stages.devices), range(kinds)):
        free, taken = list(range(stages.stash_size(kind))), dict[tuple[int, int], list[int]]()
        for tick, half in itertools.product(range(order.stage.shape[1]), (FORWARD, BACKWARD)):
            work = order.stage[half, tick, device], order.microbatch[half, tick, device]
            if work[0] == IDLE:
                continue
            if half == FORWARD:
                places = taken[work] = [free.pop() for _ in range(totals[work[0], kind])]
            else:
                free += (places := taken.pop(work))
            stash[half, tick, device, kind, : len(places)] = places
    tables = *order, repeats, counts, counts.cumsum(1) - counts, slots, stash
    return Timetable(*(table.astype(np.int32) for table in tables))


def _in_repeats(layers: list[int], kinds: int) -> list[list[int]]:
    """For each repeat, how many layers it has of each kind."""
    repeats: list[list[int]] = []
    for previous, kind in itertools.pairwise([kinds, *layers]):
        if kind < previous:
            repeats.append([0] * kinds)
        repeats[-1][kind] += 1
    return repeats
