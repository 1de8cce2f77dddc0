"""What sequences and structures have in common: a stream of rows, and a split that is recorded."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import xxhash
from grain.experimental import index_shuffle

from jaxprec.data.blend import Cursor, cursors_of
from jaxprec.data.dataset import Batch, Dataset
from jaxprec.errors import InputError


class Order:
    """Which of `rows` rows is at each place of the stream. It depends on the seed alone."""

    def __init__(self, rows: int, seed: int):
        if not 0 <= seed < 2**32:
            raise InputError(f"seed must lie between 0 and 2**32 - 1, not {seed}.")
        self._rows, self._seed = rows, seed
        # grain's cipher has an even number of bits, 16 or more, and one too few to hold a
        # last index that is a power of four. That row keeps its place.
        last = rows - 1
        self._fixed = last if last >= 1 << 16 and last == 4 ** (last.bit_length() // 2) else None

    def __getitem__(self, place: int) -> int:
        epoch, index = divmod(int(place), self._rows)
        if index == self._fixed:
            return index
        key = self._seed
        if epoch:
            # The top bit keeps it from being the first epoch of a recipe's seed.
            key = xxhash.xxh32_intdigest(f"{self._seed} {epoch}".encode()) | 1 << 31
        return index_shuffle(index, max_index=self._rows - 1, seed=key, rounds=4)

    def corrections(self, rows: int) -> list[str]:
        missed, later = self._fixed is not None and rows >= self._rows, rows > self._rows > 1
        return ["missed_row"] * missed + ["later_epochs"] * later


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

    def follow(self, before: Mapping[str, Any], step: int, row: int) -> dict[str, Any]:
        if not before.get("mixture"):
            return {}
        own = Cursor(data=self.fingerprint, epoch_rows=self.epoch_rows)
        return {"row": own.following(cursors_of(before)).row}

    def check_held_out(self, earlier: Sequence[Mapping[str, Any]]) -> str | None:
        for split in splits_of(self.fingerprint, earlier):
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


def splits_of(data: str, splits: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Those of the data with that fingerprint, alone or as a source of a mixture."""
    for split in splits:
        each = split["sources"].values() if "sources" in split else [split]
        yield from (own for own in each if own.get("data") in (None, data))


def _name(split: Mapping[str, Any]) -> str:
    key = "eval_fraction" if split.get("eval_path") is None else "eval_path"
    return f"data.{key}={split.get(key)}"
