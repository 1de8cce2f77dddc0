"""What made a run's weights: `run.json`, as a list of phases."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from flax import traverse_util

from jaxprec.runs import run_folder


class Phase(pydantic.BaseModel, frozen=True):
    """The steps that a run took under one set of settings. What is not known is None.

    Attributes:
      step: The steps taken before it.
      row: The rows read before it, counted through all epochs.
      settings: A recipe's, under flat keys. A script's are those that `fit` is told.
      data, order, held_out: Digests of the training data, of what each row holds, and of what the
        held-out loss is measured on.
      split: What was kept from training.
    """

    step: pydantic.NonNegativeInt = 0
    row: pydantic.NonNegativeInt = 0
    data: str | None = None
    tokenizer: str | None = None
    letter_case: str | None = None
    order: str | None = None
    epoch_rows: pydantic.PositiveInt | None = None
    held_out: str | None = None
    split: dict[str, Any] | None = None
    settings: dict[str, Any] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("settings")
    @classmethod
    def _nests(cls, settings: dict[str, Any]) -> dict[str, Any]:
        traverse_util.unflatten_dict(settings, sep=".")
        return settings

    def section(self, name: str) -> dict[str, Any]:
        section = traverse_util.unflatten_dict(self.settings, sep=".").get(name)
        return section if isinstance(section, dict) else {}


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
