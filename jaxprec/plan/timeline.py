"""A compiled program played through in its scheduled order, with nothing slower than its peak.

Kernels run one after another. A transfer runs beside them from its start, once its links are free,
and what is left of it when its result is needed is exposed.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable

from jaxprec.plan.links import Fabric, transfer_of
from jaxprec.plan.targets import Target
from jaxprec.plan.work import Work, work_of
from jaxprec.programs.hlo import Instruction, Program

_NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element"),
    *("after-all", "add-dependency", "opt-barrier", "AllocateBuffer"),
}
_READS_SIZES = {"ragged-all-to-all", "te_grouped_gemm_ffi", "te_grouped_quantize_ffi"}
"""These copy the sizes of their groups to the host."""


@dataclasses.dataclass(frozen=True)
class Event:
    """An instruction that takes time.

    Attributes:
      seconds: Of one run.
      work: None for a wait on a transfer.
      times: Under a pipeline, the mean over its devices.
    """

    instruction: Instruction
    seconds: float
    work: Work | None
    times: float = 1


@dataclasses.dataclass
class Timeline:
    """Attributes:

    host_reads: The branches, loops and kernels for which the host waits for a value on the device.
    open_loops: Those whose length depends on the data. They count as not entered.
    """

    events: list[Event] = dataclasses.field(default_factory=list)
    seconds: float = 0
    host_reads: float = 0
    open_loops: list[Instruction] = dataclasses.field(default_factory=list)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append(event)
            self.seconds += event.seconds * event.times

    def extend(self, other: "Timeline", times: float) -> None:
        self.add(dataclasses.replace(event, times=event.times * times) for event in other.events)
        self.host_reads += other.host_reads * times
        self.open_loops += other.open_loops


def play(program: Program, target: Target, fabric: Fabric) -> Timeline:
    """One run of a program that has no pipeline."""
    return Player(program, target, fabric).computation(program.entry)


@dataclasses.dataclass(frozen=True)
class Player:
    """Attributes:

    whole_loop: All the trips of a loop that it knows more of than the compiler does, else None.
    """

    program: Program
    target: Target
    fabric: Fabric
    whole_loop: Callable[[Instruction], Timeline | None] = lambda _: None

    def computation(self, name: str) -> Timeline:
        return self.play(self.program.computations[name])

    def transfer(self, step: Instruction) -> dict[str, float] | None:
        """The seconds for which it takes each link. None if it only computes."""
        target, sent = self.target, transfer_of(self.program, step, self.fabric)
        rates = {"nvlink": target.nvlink, "network": target.network}
        return sent and {link: n / rates.get(link, target.host_link) for link, n in sent.items()}

    def play(self, steps: Iterable[Instruction]) -> Timeline:
        program, target = self.program, self.target
        line, free_at = Timeline(), collections.defaultdict[str, float](float)
        under_way: dict[str, tuple[Instruction, float]] = {}

        def wait(transfer: Instruction, until: float) -> None:
            line.add([Event(transfer, max(until - line.seconds, 0), None)])

        for step in steps:
            if step.opcode in _NO_KERNEL or (
                step.opcode == "custom-call" and step.target in _NO_KERNEL
            ):
                continue
            if step.opcode.endswith(("-done", "-update")):
                if step.operands[0] in under_way:
                    wait(*under_way.pop(step.operands[0]))
            elif step.opcode == "while" and (known := self.whole_loop(step)):
                line.extend(known, 1)
            elif step.opcode == "while" and step.trips is None:
                line.host_reads += 1
                line.open_loops.append(step)
            elif step.opcode in ("while", "call", "conditional"):
                branches = map(self.computation, step.called)
                times = 1 if step.trips is None else step.trips
                # A branch with a loop of unknown length would only seem the cheapest.
                line.extend(min(branches, key=lambda x: (bool(x.open_loops), x.seconds)), times)
                line.host_reads += step.opcode == "conditional"
            elif (taken := self.transfer(step)) is not None:
                for link, seconds in taken.items():
                    free_at[link] = max(free_at[link], line.seconds) + seconds
                end = max((free_at[link] for link, seconds in taken.items() if seconds), default=0)
                if step.opcode.endswith("-start"):
                    under_way[step.name] = step, end
                else:
                    wait(step, end)
                line.host_reads += _count_reads(program, step)
            elif step.opcode in ("async-start", "call-start"):
                line.extend(self.computation(step.called[0]), 1)
            else:
                work = work_of(program, step)
                arithmetic = (count / target.peaks[unit] for unit, count in work.flops.items())
                line.add([Event(step, max([work.bytes / target.bandwidth, *arithmetic]), work)])
                line.host_reads += _count_reads(program, step)
        return line


def _count_reads(program: Program, step: Instruction) -> int:
    names = (x.target or x.opcode.removesuffix("-start") for x in program.inside(step))
    return sum(name in _READS_SIZES for name in names)
