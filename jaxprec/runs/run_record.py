"""What a command adds to a run's history: its settings, and its place in the data."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxprec.data.dataset import Dataset
from jaxprec.errors import InputError
from jaxprec.runs import migrations
from jaxprec.runs.history import Phase, phase_of, phases_before, read_history, write_history
from jaxprec.stderr import say

Batches = Callable[[int], Any]


class RunRecord:
    """Only `commit` writes, and the loop calls it once a step has been taken.

    Attributes:
      history: The phases so far. After `resume`, the last is this command's.
    """

    def __init__(self, settings: Mapping[str, Any], batches: Batches):
        self.history: list[Phase] = []
        self._settings, self._batches = dict(settings), batches
        data = getattr(batches, "__self__", None)
        self._data = data if isinstance(data, Dataset) and batches == data.train_batch else None

    def open(self, folder: Path, newest: int) -> None:
        """`newest` is the step of the newest checkpoint, or 0."""
        self._folder, self.history = folder, phases_before(read_history(folder), newest)

    def changes(self, step: int) -> dict[str, str]:
        """How this command differs from the one that saved `step`: a sentence for each key."""
        earlier = phases_before(self.history, step)
        found = dict(self._changes(earlier[-1].settings)) if earlier else {}
        return {key: text for key, text in found.items() if key != "run_dir"}

    def resume(self, step: int, held_out: str | None) -> Batches:
        """The batches that follow `step`. `held_out` is a digest of the evaluation's."""
        earlier = phases_before(self.history, step)
        self._news = list(self.changes(step).values())
        phase = self._phase(earlier[-1] if earlier else Phase(), held_out)
        if earlier and self._data and migrations.is_old_run(self._folder):
            to_come = (phase.settings["train.steps"] - step) * phase.settings["train.batch_size"]
            old, changed = earlier[-1], self.changes(step)
            if corrections := self._data.corrections(self._rows_read(old, step) + to_come):
                self._news.append(migrations.explain(corrections))
            earlier = [migrations.completed_phase(old, phase, self._data, changed, corrections)]
        if earlier:
            row = self._row(earlier[-1], phase, step)
            phase = phase.model_copy(update={"step": step, "row": row})
        if self._data and held_out:
            splits = [old.split for old in earlier if old.split and old.data in (None, phase.data)]
            if leak := self._data.check_held_out(splits):
                raise cannot_resume(self._folder, [leak])
        if earlier and _essentials(phase) == _essentials(earlier[-1]):
            phase = earlier.pop().model_copy(update={"settings": phase.settings})
        self.history = [*earlier, phase]
        say("\n".join(self._news))
        return self._data.batches_from(phase.step, phase.row) if self._data else self._batches

    def commit(self) -> None:
        write_history(self._folder, self.history)

    def holds_out_the_same(self, step: int) -> bool:
        return phase_of(self.history, step).held_out == self.history[-1].held_out is not None

    def has_the_same_loss(self, step: int) -> bool:
        """Whether the task and the training data are those of `step`, so that losses compare."""
        old, new = phase_of(self.history, step), self.history[-1]
        tasks = [(phase.section("task"), phase.settings.get("fit.task")) for phase in (old, new)]
        return tasks[0] == tasks[1] and old.data == new.data

    def _changes(self, old: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, now in self._settings.items():
            if (was := old.get(key, now)) != now:
                yield key, f"{key} was {was} and is now {now}"

    def _phase(self, before: Phase, held_out: str | None) -> Phase:
        # A script may go on with a recipe's run, whose model and tokenizer are then still the same.
        known = {"settings": before.settings | self._settings, "held_out": held_out}
        if self._data:
            known |= facts_of(self._data)
        else:
            known |= {"order": None, "split": None}
        return before.model_copy(update=known | {"step": 0, "row": 0})

    def _row(self, before: Phase, now: Phase, step: int) -> int:
        row = self._rows_read(before, step)
        is_reordered = before.order and now.order and before.order != now.order
        if is_reordered and before.epoch_rows and now.epoch_rows:
            epochs = row / before.epoch_rows
            self._news.append(
                f"the rows are no longer the same, so the run goes on from epoch {epochs:.3f} of "
                "the new ones, and may soon see some data again"
            )
            return row * now.epoch_rows // before.epoch_rows
        return row

    def _rows_read(self, phase: Phase, step: int) -> int:
        batch_size = phase.settings.get("train.batch_size", self._settings["train.batch_size"])
        return phase.row + (step - phase.step) * batch_size


def facts_of(data: Dataset) -> dict[str, Any]:
    facts = {name: getattr(data, name) for name in ("order", "epoch_rows", "split")}
    return facts | {"data": data.fingerprint}


def facts_to_agree_on(data: object) -> dict[str, Any]:
    """Those that must be the same in every process of a job."""
    names = {
        "fingerprint": "the hash of data.path's contents",
        "held_out_fingerprint": "the hash of the held-out data",
        "order": "the hash of the order of the rows",
    }
    return {words: getattr(data, name, None) for name, words in names.items()}


def cannot_resume(folder: Path, reasons: list[str]) -> InputError:
    return InputError(
        f"The run in {folder} cannot resume: {'; '.join(reasons)}. "
        "Undo that, or set run_dir to a new folder."
    )


def _essentials(phase: Phase) -> dict[str, Any]:
    """A folder that has only moved begins no new phase."""
    return phase.model_dump(exclude={"step": True, "row": True, "settings": {"run_dir"}})
