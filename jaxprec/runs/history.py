"""What made a run's weights: `run.json`, as a list of phases."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import pydantic
from flax import traverse_util

from jaxprec.errors import InputError
from jaxprec.runs import run_folder

_RANGES = pydantic.TypeAdapter(list[tuple[pydantic.StrictInt, pydantic.StrictInt]])
_INTERVAL = pydantic.TypeAdapter(pydantic.StrictInt)


class Parent(pydantic.BaseModel, frozen=True):
    """The checkpoint that a branch began with. `given` is `branch_from`, as it was typed."""

    given: str
    folder: str
    step: pydantic.PositiveInt


class Phase(pydantic.BaseModel, frozen=True):
    """The steps that a run took under one set of settings. What is not known is None.

    Attributes:
      step: The steps taken before it.
      row: The rows read before it, counted through all epochs.
      skipped_batches: How many batches were passed over before it. `row` includes theirs.
      parent: Of the run that took these steps, if that was a branch.
      settings: A recipe's, under flat keys. A script's are those that `fit` is told.
      data, order, held_out: Digests of the training data, of what each row holds, and of what the
        held-out loss is measured on.
      split: What was kept from training.
      mixture: Its weights, and how far each source had been read. `Dataset.follow` gives it.
    """

    step: pydantic.NonNegativeInt = 0
    row: pydantic.NonNegativeInt = 0
    skipped_batches: pydantic.NonNegativeInt = 0
    parent: Parent | None = None
    data: str | None = None
    tokenizer: str | None = None
    letter_case: str | None = None
    order: str | None = None
    epoch_rows: pydantic.PositiveInt | None = None
    held_out: str | None = None
    split: dict[str, Any] | None = None
    mixture: dict[str, Any] | None = None
    settings: dict[str, Any] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("settings")
    @classmethod
    def _usable(cls, settings: dict[str, Any]) -> dict[str, Any]:
        traverse_util.unflatten_dict(settings, sep=".")
        _RANGES.validate_python(settings.get("train.skip_batches", []))
        _INTERVAL.validate_python(settings.get("checkpoint.keep_every", 0))
        return settings

    def batch_after(self, step: int) -> int:
        """The index, from 0, of the batch that the run reads once it has taken `step` steps."""
        unread, index = self.step + self.skipped_batches, step + self.skipped_batches
        # A range counts from 1, and includes its end.
        for first, last in sorted(self.settings.get("train.skip_batches", ())):
            if (start := max(first - 1, unread)) < last and start <= index:
                index, unread = index + last - start, last
        return index

    def skipped_up_to(self, step: int) -> int:
        """How many batches the run has passed over in its first `step` steps."""
        return self.batch_after(step - 1) + 1 - step

    def section(self, name: str) -> dict[str, Any]:
        section = traverse_util.unflatten_dict(self.settings, sep=".").get(name)
        return section if isinstance(section, dict) else {}


def batch_ranges(given: Any) -> list[list[int]]:
    """`skip_batches` as it is recorded. One range may stand alone."""

    def is_range(x: Any) -> bool:
        is_pair = isinstance(x, list | tuple) and len(x) == 2
        return is_pair and all(isinstance(n, Integral) for n in x) and 1 <= x[0] <= x[1] < 2**31

    ranges = [] if given is None else [given] if is_range(given) else given
    if not (isinstance(ranges, list | tuple) and all(map(is_range, ranges))):
        raise InputError(
            "skip_batches lists the first and the last batch of each range, counted from 1, such "
            f"as [[101, 120], [350, 350]]. It cannot be {given!r:.100}."
        )
    return [[int(first), int(last)] for first, last in ranges]


def read_history(folder: Path) -> list[Phase]:
    """Oldest first. A manifest of run format 1 is one phase, from step 0."""
    if not (manifest := run_folder.read_manifest(folder)):
        return []
    try:
        return [Phase(**entries) for entries in [*manifest.get("earlier", ()), manifest]]
    except (ValueError, TypeError, AssertionError):
        raise run_folder.not_a_manifest(folder) from None


def write_history(folder: Path, history: Sequence[Phase]) -> None:
    *earlier, latest = (phase.model_dump() for phase in history)
    run_folder.write_manifest(folder, **latest, earlier=earlier)


def phases_before(history: Sequence[Phase], step: int) -> list[Phase]:
    """Those that made the checkpoint of `step`. It was written in the last."""
    return [phase for phase in history if phase.step < step]


def phase_of(history: Sequence[Phase], step: int) -> Phase:
    return [Phase(), *phases_before(history, step)][-1]
