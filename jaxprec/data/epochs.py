"""What sequences and structures have in common: a stream of rows, and a split that is recorded."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxprec.data.dataset import Batch, Dataset


class EpochDataset(Dataset):
    """An endless stream of shuffled epochs, in which a run keeps its place at any batch size.

    Attributes:
      epoch_rows: The rows, or frames, in an epoch.
      order: A hash of all that decides which row is at each place of the stream.
      split: What is held out, and withheld from training for it, as JSON for `check_held_out`.
    """

    batch_size: int
    _UNIT: str

    def train_batch(self, step: int) -> Batch:
        return self.batches_from(0, 0)(step)

    def batches_from(self, step: int, row: int) -> Callable[[int], Batch]:
        def batch(later: int) -> Batch:
            first = max(row + (later - step) * self.batch_size, 0)
            return self._train_batch(later, range(first, first + self.batch_size))

        return batch

    def check_held_out(self, earlier: Sequence[Mapping[str, Any]]) -> str | None:
        for split in earlier:
            now, before = _name(self.split), _name(split)
            if (amount := self._trained_on(split)) is None:
                return (
                    f"the data that {now} holds out is in data.path and may have been trained on, "
                    f"which cannot be checked, since the earlier {before} has changed or is gone"
                )
            if amount:
                return (
                    f"{amount:,} {self._UNIT} of the data that {now} holds out, or of its copies, "
                    f"were in the training data under {'an earlier ' * (now == before)}{before}"
                )
        return None

    def _spread(self, rows: Sequence[int], batches: int | None) -> list[int]:
        """As many as fill that many batches, evenly spaced; or all."""
        count = len(rows) if batches is None else min(len(rows), batches * self.batch_size)
        return [rows[index * len(rows) // count] for index in range(count)]

    @abc.abstractmethod
    def _train_batch(self, step: int, places: range) -> Batch: ...

    @abc.abstractmethod
    def _trained_on(self, split: Mapping[str, Any]) -> int | None:
        """How many `_UNIT` that are now withheld were not under `split`. None if unknown."""


def _name(split: Mapping[str, Any]) -> str:
    key = "eval_fraction" if split.get("eval_path") is None else "eval_path"
    return f"data.{key}={split.get(key)}"
