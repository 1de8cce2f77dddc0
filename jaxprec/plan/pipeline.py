"""A compiled pipeline, played tick by tick on each of its devices.

The compiler does not know how often the loops inside a tick run, but the schedule does. A device
waits at each send, whether or not it has a use for what arrives: a send starts once both of its
ends have reached it.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxprec.parallel.schedule import BACKWARD, FORWARD, IDLE, Stages, ticks
from jaxprec.plan.links import Fabric
from jaxprec.plan.targets import Target
from jaxprec.plan.timeline import Event, Player, Timeline
from jaxprec.programs.hlo import Instruction, Program
from jaxprec.sharding.pipeline.timetable import timetable

_TICKS, _PATTERN = "pipeline", "stage_pattern"
_LOOP = re.compile(rf"(?:^|/)({_TICKS}|stage_\w+)/while$")


@dataclasses.dataclass(frozen=True)
class Schedule:
    stages: Stages
    microbatches: int

    @property
    def even_idle_share(self) -> float:
        """(P - 1) / (M x V + P - 1)."""
        late = self.stages.devices - 1
        return late / (self.microbatches * self.stages.per_device + late)

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The stage that has each turn: `[half, tick, device]`."""
        return ticks(self.stages.devices, self.stages.per_device, self.microbatches).stage

    @functools.cached_property
    def trips(self) -> dict[str, np.ndarray]:
        """By its name scope, a loop's in each stage's turn. The last entry is for `IDLE`."""
        table, count = timetable(self.stages, self.stages.devices), len(self.stages.split)
        first, last = np.eye(count + 1)[[0, count - 1]]
        found = {_PATTERN: table.repeats, "stage_last": last}
        for way in ("forward", "backward"):
            found[f"stage_first_{way}"] = first
            found |= {f"stage_{way}_{kind}": x for kind, x in enumerate(table.counts.sum(1).T)}
        return found

    def trips_a_tick(self) -> dict[str, float]:
        """On the mean device. A pattern's are among those of the loops inside it."""
        share = self.microbatches / self.order[FORWARD].size
        return {name: share * trips.sum() for name, trips in self.trips.items()} | {_PATTERN: 1}


@dataclasses.dataclass(frozen=True)
class Bubble:
    """Attributes:

    idle_seconds: The mean device's waits for other stages, even if sends took no time.
    idle_share: That, of the time from the first tick to the last.
    even_idle_share: What it would be with stages that all take as long.
    stage_seconds: Both passes of one micro-batch through each stage, with their exposed waits.
    """

    idle_seconds: float
    idle_share: float
    even_idle_share: float
    stage_seconds: list[float]


class _Work(NamedTuple):
    """What takes `seconds[stage]` when a stage has its turn in this half of a tick."""

    half: int
    seconds: np.ndarray


class _Start(NamedTuple):
    """A transfer. `peers` are the steps around the ring to the devices that take part."""

    step: Instruction
    links: Mapping[str, float]
    peers: tuple[int, ...]


class _Done(NamedTuple):
    name: str


def innermost_scope(equation: Any) -> str:
    return str(equation.source_info.name_stack).rpartition("/")[2]


def is_send(program: Program, step: Instruction) -> bool:
    return any(x.opcode.startswith("collective-permute") for x in program.inside(step))


def play_pipeline(
    program: Program, target: Target, fabric: Fabric, schedule: Schedule
) -> tuple[Timeline, Bubble]:
    """The mean device's step, but for its idling; and that."""
    plain, bubbles = Player(program, target, fabric), list[Bubble]()

    def all_ticks(loop: Instruction) -> Timeline | None:
        if _name(loop) != _TICKS:
            return None
        line, bubble = _play_ticks(plain, loop, schedule)
        bubbles.append(bubble)
        return line

    line = dataclasses.replace(plain, whole_loop=all_ticks).computation(program.entry)
    (bubble,) = bubbles
    return line, bubble


def _name(step: Instruction) -> str:
    found = _LOOP.search(step.scope) if step.opcode == "while" else None
    return found[1] if found else ""


def _play_ticks(player: Player, loop: Instruction, schedule: Schedule) -> tuple[Timeline, Bubble]:
    program, order, count = player.program, schedule.order, len(schedule.stages.split)
    line, tick = Timeline(), list[_Work | _Start | _Done]()
    stage_seconds = np.zeros(count + 1)
    # XLA may peel a trip off a loop, and that trip's loops would then count as not entered.
    assert loop.trips == order.shape[1], f"{loop.trips} trips for {order.shape[1]} ticks"
    for step in program.computations[loop.called[0]]:
        if _name(step):
            half, seconds = _stage_loop(player, step, schedule, line, np.ones(count + 1))
            tick.append(_Work(half, seconds))
            stage_seconds += seconds
        elif step.opcode.endswith("-done"):
            tick.append(_Done(step.operands[0]))
        elif step.opcode not in ("while", "conditional") and (links := player.transfer(step)):
            tick.append(_Start(step, links, (-1, 0, 1) if is_send(program, step) else (0,)))
            tick += [] if step.opcode.endswith("-start") else [_Done(step.name)]
        elif (own := player.play([step])).events or own.open_loops:
            line.extend(own, order.shape[1])
            tick.append(_Work(FORWARD, np.full(count + 1, own.seconds)))
    busy, instant = line.seconds, _duration(tick, order, lambda _: 0)
    whole = _duration(tick, order, lambda seconds: seconds)
    starts = [x for x in tick if isinstance(x, _Start)]
    line.add([Event(max(starts, key=lambda x: sum(x.links.values())).step, whole - instant, None)])
    idle = max(instant - busy, 0)
    return line, Bubble(idle, idle / whole, schedule.even_idle_share, stage_seconds[:IDLE].tolist())


def _stage_loop(
    player: Player, loop: Instruction, schedule: Schedule, line: Timeline, entries: np.ndarray
) -> _Work:
    """Adds the mean device's runs of it to `line`. A stage's turn comes to it `entries` times."""
    name, body = _name(loop), player.program.computations[loop.called[0]]
    trips, share = schedule.trips[name], schedule.microbatches / schedule.stages.devices
    own = player.play(step for step in body if not _name(step))
    line.extend(own, share * float(trips.sum()))
    # The host reads whether to go on before each trip, and after the last.
    idle_turns = schedule.order.shape[1] - share * len(schedule.stages.split)
    line.host_reads += share * (trips + entries)[:IDLE].sum() + idle_turns * entries[IDLE]
    inner = [_stage_loop(player, step, schedule, line, trips) for step in body if _name(step)]
    half = inner[0].half if inner else BACKWARD if "backward" in name else FORWARD
    return _Work(half, own.seconds * trips + sum(x.seconds for x in inner))


def _duration(
    tick: list[_Work | _Start | _Done], order: np.ndarray, taken: Callable[[float], float]
) -> float:
    """Of all the ticks, if a transfer has a link for `taken(seconds)`."""
    now = np.zeros(order.shape[2])
    free_at = collections.defaultdict[str, np.ndarray](now.copy)
    ends: dict[str, np.ndarray] = {}
    for turns in order.swapaxes(0, 1):
        for part in tick:
            match part:
                case _Work(half, seconds):
                    now = now + seconds[turns[half]]
                case _Start(step, links, peers):
                    ends[step.name] = start = np.max([np.roll(now, x) for x in peers], 0)
                    for link, alone in links.items():
                        free_at[link] = np.maximum(free_at[link], start) + taken(alone)
                        ends[step.name] = np.maximum(ends[step.name], free_at[link])
                case _Done(name):
                    now = np.maximum(now, ends.get(name, now))
    return float(now.max())
