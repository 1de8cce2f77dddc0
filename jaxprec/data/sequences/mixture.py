"""Batches from several sources, by weights that may change at given steps."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxprec.data.blend import Blend, Cursor, as_integers, blend_of, cursors_of
from jaxprec.data.cache import store
from jaxprec.data.dataset import Batch, BySource, Dataset, Shard, own_rows
from jaxprec.data.epochs import splits_of
from jaxprec.data.sequences.dataset import SequenceData
from jaxprec.data.sequences.mock import RandomTokens
from jaxprec.data.sequences.options import MixtureOptions, choose_tokenizer
from jaxprec.data.sequences.prepared import Prepared, unfinished
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.stderr import say


class MixtureData(Dataset):
    """As `SequenceData`, with each row from one source. Each goes through its own epochs.

    What one source holds out is no training label in any other.
    """

    tasks = SequenceData.tasks

    def __init__(
        self,
        options: MixtureOptions,
        *,
        batch_size: int,
        seed: int = 0,
        tokenizer: Tokenizer | None = None,
        masked: bool = False,
        share: Shard = (0, 1),
    ):
        self.batch_size, self._options, self._own = batch_size, options, own_rows(batch_size, share)
        tokenizer = choose_tokenizer(options, tokenizer, masked)
        common: dict[str, Any] = {"batch_size": batch_size, "seed": seed, "share": share}
        # The tokenizer is loaded once for all.
        each = dataclasses.replace(options, tokenizer=None).of_source
        self._sources = sources = {
            name: SequenceData(each(name), tokenizer=tokenizer, masked=masked, **common)
            for name in options.by_name
        }
        self._first = next(iter(sources.values()))
        self._for_others = {
            name: x._withhold_for(_but(name, sources)) for name, x in sources.items()
        }
        self.vocab_size = tokenizer.vocab_size
        self._from_the_start = self._blend = self._blend_from([], 0, 0)
        self.fingerprint = store.digest(sorted(source.fingerprint for source in sources.values()))
        self.order = store.digest([source.order for source in sources.values()])
        held_out = {name: source.held_out_fingerprint for name, source in sources.items()}
        self.held_out_fingerprint = store.digest(held_out)
        self.split = {
            "sources": {
                name: x.split | {"data": x.fingerprint, "for_others": self._for_others[name]}
                for name, x in sources.items()
            }
        }

    @classmethod
    def mock(
        cls, options: MixtureOptions, *, batch_size: int, share: Shard, model: Mapping[str, Any]
    ) -> RandomTokens:
        return SequenceData.mock(options, batch_size=batch_size, share=share, model=model)

    @classmethod
    def prepare(
        cls,
        options: MixtureOptions,
        *,
        tokenizer: Tokenizer | None,
        workers: int,
        share: Shard = (0, 1),
    ) -> str:
        tokenizer = choose_tokenizer(options, tokenizer, masked=False)
        sources = {name: options.of_source(name) for name in options.by_name}
        if message := unfinished(list(sources.values()), tokenizer, workers, share):
            return message
        prepared = {name: Prepared(own, tokenizer, workers) for name, own in sources.items()}
        for name, source in prepared.items():
            source.withhold_for(_but(name, prepared))
        return "\n".join(_named(name, source.finish()) for name, source in prepared.items())

    @property
    def epoch_size(self) -> int:
        is_read = map(any, zip(*self._options.schedule.values(), strict=True))
        return sum(
            x.epoch_rows * own for x, own in zip(self._sources.values(), is_read, strict=True)
        )

    @property
    def model_options(self) -> dict[str, Any]:
        return self._first.model_options

    def check_model(self, options: Mapping[str, Any]) -> None:
        self._first.check_model(options)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """As `SequenceData`'s."""
        tokenizer, options = copy.copy(self._first.tokenizer), self._options
        used = map(options.of_source, self._sources)
        usual = max(used, key=lambda own: own.alphabet == options.alphabet)
        tokenizer.used_with = usual, self.letter_case
        return tokenizer

    @functools.cached_property
    def letter_case(self) -> str | None:  # type: ignore[override]
        cases = {source.letter_case for source in self._sources.values()}
        return cases.pop() if len(cases) == 1 else "both"

    def train_batch(self, step: int) -> Batch:
        return self._batch(self._from_the_start, step * self.batch_size)

    def batches_from(self, step: int, row: int) -> Callable[[int], Batch]:
        blend = self._blend
        return lambda later: self._batch(blend, row + (later - step) * self.batch_size)

    def follow(self, before: Mapping[str, Any], step: int, row: int) -> dict[str, Any]:
        self._blend, old = self._blend_from(cursors_of(before), step, row), blend_of(before)
        # Dealing afresh would round in another way, and give other batches.
        if old and before["row"] == row and old.since(row) == self._blend:
            self._blend = old
        return {"mixture": self._blend.model_dump(mode="json")}

    def eval_batches(self, limit: int | None = None) -> Sequence[Batch]:
        """Those of each source in turn. `limit` is for each."""
        return BySource({name: x.eval_batches(limit) for name, x in self._sources.items()})

    def check_held_out(self, earlier: Sequence[Mapping[str, Any]]) -> str | None:
        for name, source in self._sources.items():
            if leak := source.check_held_out(earlier):
                return f"in the source {name}, {leak}"
            known = [old.get("for_others", 0) for old in splits_of(source.fingerprint, earlier)]
            if known and (more := self._for_others[name] - min(known)) > 0:
                say(
                    f"warning: {more:,} tokens of {name} that the run was free to train on are now "
                    "held out by another source, whose held-out loss may be too low"
                )
        return None

    def describe(self) -> str:
        lines = [_named(name, source.describe()) for name, source in self._sources.items()]
        for step, weights in self._options.schedule.items():
            pairs = zip(self._sources, weights, strict=True)
            shares = ", ".join(f"{weight / sum(weights):.1%} {name}" for name, weight in pairs)
            lines.append(f"{f'after step {step:,}, ' * bool(step)}the rows are {shares}")
        return "\n".join(lines)

    def _blend_from(self, earlier: Sequence[Cursor], step: int, row: int) -> Blend:
        sources = (
            Cursor(name=name, data=x.fingerprint, epoch_rows=x.epoch_rows).following(earlier)
            for name, x in self._sources.items()
        )
        # Of the steps that are past, the last gives the weights at `row`.
        changes = {
            row + max(at - step, 0) * self.batch_size: as_integers(weights)
            for at, weights in self._options.schedule.items()
        }
        return Blend(sources=tuple(sources), changes=tuple(changes.items()))

    def _batch(self, blend: Blend, first: int) -> Batch:
        numbers, places = np.array(
            [*blend.deal(range(first, first + self.batch_size)[self._own])]
        ).T
        sources = list(self._sources.values())
        parts = [sources[n]._rows_at(places[numbers == n].tolist()) for n in np.unique(numbers)]
        order = numbers.argsort(kind="stable").argsort()
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _but(name: str, sources: Mapping[str, Any]) -> list[Any]:
    return [source for other, source in sources.items() if other != name]


def _named(name: str, text: str) -> str:
    return "\n".join(f"{name}: {line}" for line in text.splitlines())
