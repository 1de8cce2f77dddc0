"""Which source of a mixture gives each row of the stream, and how far each has been read."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import pydantic

from jaxprec.errors import InputError

Weights = tuple[int, ...]
_WHOLE = 1 << 48


class Cursor(pydantic.BaseModel, frozen=True):
    """The rows read of some data, through all epochs. `data` is its fingerprint."""

    name: str = ""
    data: str | None
    epoch_rows: pydantic.PositiveInt | None
    row: pydantic.NonNegativeInt = 0

    def following(self, earlier: Sequence["Cursor"]) -> Self:
        """Where the same data had got to: the same epoch, if it now has other rows."""
        same = [old for old in earlier if old.data == self.data]
        old = max(same, key=lambda old: (old.name == self.name, old.row), default=self)
        row = old.row * (self.epoch_rows or 1) // (old.epoch_rows or self.epoch_rows or 1)
        return self.model_copy(update={"row": row})


class Blend(pydantic.BaseModel, frozen=True):
    """Rows are dealt, not drawn, so a source is never more than a few rows from its share.

    Attributes:
      sources: As they stand at the first of `changes`.
      changes: Rows of the stream, each with the weights from there on. They are integers, which
        every machine deals alike.
    """

    sources: tuple[Cursor, ...]
    changes: tuple[tuple[int, Weights], ...]

    def cursors(self, row: int) -> list[Cursor]:
        pairs = zip(self.sources, self._read_before(row), strict=True)
        return [source.model_copy(update={"row": read}) for source, read in pairs]

    def deal(self, rows: range) -> Iterator[tuple[int, int]]:
        """For each row, the number of its source and its place in that source's own stream."""
        read = self._read_before(rows.start)
        for row in rows:
            start, weights = self.changes[self._change_at(row)]
            source = _source_of(max(row - start, 0), weights)
            yield source, read[source]
            read[source] += 1

    def since(self, row: int) -> Self:
        """What is left of it at `row`, for comparing."""
        (_, weights), *later = self.changes[self._change_at(row) :]
        return type(self)(sources=tuple(self.cursors(row)), changes=((row, weights), *later))

    def _change_at(self, row: int) -> int:
        return bisect.bisect_right(self.changes, row, 1, key=lambda change: change[0]) - 1

    def _read_before(self, row: int) -> list[int]:
        stops = [min(start, row) for start, _ in self.changes[1:]] + [row]
        spans = zip(self.changes, stops, strict=True)
        dealt = [_counts(max(stop - start, 0), weights) for (start, weights), stop in spans]
        return list(map(sum, zip((source.row for source in self.sources), *dealt, strict=True)))


def as_integers(weights: Sequence[float]) -> Weights:
    largest = max(weights)
    return tuple(round(weight / largest * _WHOLE) for weight in weights)


def blend_of(phase: Mapping[str, Any]) -> Blend | None:
    """`phase` is what `Dataset.follow` gets."""
    try:
        return Blend.model_validate(phase["mixture"]) if phase.get("mixture") else None
    except pydantic.ValidationError:
        raise InputError("The run's record of its mixture is damaged. Restore run.json.") from None


def cursors_of(phase: Mapping[str, Any]) -> list[Cursor]:
    if blend := blend_of(phase):
        return blend.cursors(phase["row"])
    return [Cursor.model_validate(phase)] if phase else []


def _first_half(rows: int, weights: Weights) -> int:
    """How many of so many rows go to the first half of the sources: their share, rounded."""
    whole = sum(weights)
    return (2 * rows * sum(weights[: len(weights) // 2]) + whole) // (2 * whole)


def _counts(rows: int, weights: Weights) -> list[int]:
    if len(weights) == 1 or not rows:
        return [rows] * len(weights)
    half, first = len(weights) // 2, _first_half(rows, weights)
    return _counts(first, weights[:half]) + _counts(rows - first, weights[half:])


def _source_of(row: int, weights: Weights) -> int:
    """The one whose count that row raises."""
    if len(weights) == 1:
        return 0
    half, first = len(weights) // 2, _first_half(row, weights)
    if _first_half(row + 1, weights) > first:
        return _source_of(first, weights[:half])
    return half + _source_of(row - first, weights[half:])
