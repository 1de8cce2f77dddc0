"""The best layouts for a recipe: arithmetic ranks them all, and the compiler judges a few."""

import dataclasses
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxprec.errors import InputError
from jaxprec.plan.arithmetic import Arithmetic, Choice, Guess
from jaxprec.plan.choices import choices, keys_of, nearest_count, overrides_of, own_choice
from jaxprec.plan.estimate import USABLE_MEMORY, count_devices_for
from jaxprec.plan.targets import TARGETS
from jaxprec.plan.workload import Workload
from jaxprec.recipe.load import load_recipe
from jaxprec.recipe.schema import Recipe
from jaxprec.stderr import say

Planner = Callable[[Sequence[str], float], dict[str, Any]]
"""From `plan`'s arguments, and the seconds that it may take, to its JSON."""

_WANTED, _MOST_COMPILED, _MOST_DEVICES = 3, 8, 2**17
_LENIENCE = 1.15
"""If the arithmetic finds too few that fit, it may be wrong by so much."""


@dataclasses.dataclass(frozen=True)
class Finalist:
    """Attributes:

    overrides: The command's own, and then the layout's.
    guessed_bytes, guessed_tokens_per_second_per_device: From the arithmetic.
    plan: What `plan --json` prints with those overrides, if it was compiled.
    problem: Why it is not among the best.
    """

    overrides: list[str]
    guessed_bytes: int
    guessed_tokens_per_second_per_device: float
    plan: dict[str, Any] | None = None
    problem: str | None = None


@dataclasses.dataclass(frozen=True)
class Search:
    """Attributes:

    layouts: How many can work. `plausible` of them fit, by the arithmetic.
    best: Those that were compiled and fit, the highest bound first.
    rejected: Those that do not fit, or that `plan` refused.
    not_compiled: Those that would have been next.
    """

    hardware: str
    devices: int
    layouts: int
    plausible: int
    best: list[Finalist]
    rejected: list[Finalist]
    not_compiled: list[Finalist]
    seconds: float


def plan_in_a_process(arguments: Sequence[str], seconds: float) -> dict[str, Any]:
    """A compiler cannot be interrupted, but its process can be ended, and frees its memory."""
    command = [sys.executable, "-P", "-m", "jaxprec.cli", "plan", "--json", "--", *arguments]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=os.environ | paths
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if done.returncode < 0:
        raise InputError(
            f"signal {-done.returncode} ended the compiler, perhaps for want of memory"
        )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise InputError(last.removeprefix("Error: "))
    # A user's own model may print too.
    return dict(
        json.JSONDecoder().raw_decode(done.stdout, done.stdout.rindex('{\n  "hardware"'))[0]
    )


def search(
    name: str,
    overrides: Sequence[str],
    *,
    devices: int | None,
    seconds: float,
    for_gpu: bool,
    planner: Planner | None,
    clock: Callable[[], float] = time.monotonic,
) -> Search:
    """A key that `overrides` set is not varied. `devices` are by default those of `plan`.

    `for_gpu` is as for `make_plan`. With no `planner`, nothing is compiled.
    """
    start, recipe = clock(), load_recipe(name, overrides)
    target = TARGETS[recipe.hardware]
    usual = count_devices_for(recipe, target)
    if (devices := devices or usual) > _MOST_DEVICES:
        raise InputError(f"A search takes at most {_MOST_DEVICES:,} devices, not {devices:,}.")
    work = Workload.of(recipe, target, for_gpu=for_gpu)
    guess, own = Arithmetic(work, target), own_choice(recipe, work, usual)
    fixed = {override.partition("=")[0] for override in overrides}
    ranked = [(x, guess(x)) for x in choices(recipe, work, devices, fixed)]
    if not ranked:
        raise InputError(_why_none(recipe, work, devices, fixed))
    # Of equals, the first is the plainest.
    ranked.sort(key=lambda pair: float(f"{pair[1].seconds:.4g}"))
    limit = USABLE_MEMORY * target.memory
    queue = _Queue(ranked, limit)

    def finalist(choice: Choice) -> Finalist:
        found = guess(choice)
        rate = (recipe.tokens_per_step or recipe.train.batch_size) / devices / found.seconds
        keys = dict.fromkeys([*overrides, *overrides_of(choice, recipe, own)])
        return Finalist(list(keys), round(found.bytes), rate)

    best, rejected, left = list[Finalist](), list[Finalist](), list[Finalist]()
    plausible = sum(found.bytes <= limit for _, found in ranked)
    say(f"{len(ranked):,} layouts can work, and by arithmetic {plausible:,} of them fit")
    # So that nothing worse than the recipe's own layout is advised, that is the second finalist.
    balanced = own._replace(split=None)
    is_usable = any(choice in (own, balanced) for choice, _ in ranked)
    for choice in queue.finalists(
        own if is_usable and guess(own).bytes < _LENIENCE * limit else None
    ):
        entry, allowed = finalist(choice), start + seconds - clock()
        try:
            if planner is None or allowed <= 0:
                raise TimeoutError
            say(f"compiling {shlex.join(entry.overrides)}")
            plan = planner([name, *entry.overrides], allowed)
        except TimeoutError:
            why = "the time was out" if planner else "that needs the `cuda` or `te` extra"
            left.append(dataclasses.replace(entry, problem=why))
        except InputError as error:
            rejected.append(dataclasses.replace(entry, problem=f"`plan` failed: {error}"))
        else:
            problem = _problem(plan)
            (rejected if problem else best).append(
                dataclasses.replace(entry, plan=plan, problem=problem)
            )
            if not plan["fits"]:
                queue.underrated(choice, plan["peak_bytes_per_device"] / entry.guessed_bytes)
        if len(best) + len(left) >= _WANTED or len(best) + len(rejected) >= _MOST_COMPILED:
            break
    best.sort(key=lambda x: x.plan["step_seconds_at_least"] if x.plan else 0)
    return Search(
        target.name, devices, len(ranked), plausible, best, rejected, left, clock() - start
    )


class _Queue:
    """The fastest layout of each mesh that seems to fit, given what the compiler has said."""

    def __init__(self, ranked: list[tuple[Choice, Guess]], limit: float):
        self._ranked, self._limit = ranked, limit
        self._taken: list[Choice] = []
        self._done: set[tuple[int, ...]] = set()
        self._error = 1.0

    def underrated(self, choice: Choice, ratio: float) -> None:
        """It did not fit, so a leaner layout on its mesh is still of interest."""
        self._error = max(self._error, ratio)
        self._done.discard(tuple(choice.mesh.values()))

    def finalists(self, second: Choice | None) -> Iterator[Choice]:
        while choice := self._next(1.0) or self._next(_LENIENCE):
            yield self._take(choice)
            if second and second not in self._taken:
                yield self._take(second)

    def _next(self, lenience: float) -> Choice | None:
        most = self._limit * lenience / self._error
        fitting = (choice for choice, guess in self._ranked if guess.bytes <= most)
        new = (x for x in fitting if tuple(x.mesh.values()) not in self._done)
        return next((x for x in new if x not in self._taken), None)

    def _take(self, choice: Choice) -> Choice:
        self._taken.append(choice)
        self._done.add(tuple(choice.mesh.values()))
        return choice


def _problem(plan: dict[str, Any]) -> str | None:
    if not plan["fits"]:
        return f"it needs {plan['peak_bytes_per_device'] / 1e9:.1f} GB on each device"
    return "it needs too much of the host's memory" if plan["fits_host"] is False else None


def _why_none(recipe: Recipe, work: Workload, devices: int, fixed: set[str]) -> str:
    rows = recipe.train.batch_size
    if any(choices(recipe, work, devices, ())):
        keys = sorted(fixed & {*keys_of(own_choice(recipe, work, devices)), "mesh", "pipeline"})
        return f"No layout uses {devices} devices with the given {', '.join(keys)}. Leave one out."
    nearest = nearest_count(recipe, work, devices)
    return (
        f"No layout divides this model and its {rows} rows among {devices} devices. The nearest "
        f"count that works is {nearest}; or make train.batch_size a multiple of {devices}."
    )
