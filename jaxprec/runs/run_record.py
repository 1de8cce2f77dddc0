"""What a command adds to a run's history: its settings, and its place in the data."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxprec.data.dataset import Dataset
from jaxprec.errors import InputError
from jaxprec.models.hf.provenance import Provenance
from jaxprec.runs import migrations, run_folder
from jaxprec.runs.history import Parent, Phase, phase_of, phases_before, read_history, write_history
from jaxprec.runs.origin import read_origin, write_origin
from jaxprec.stderr import say

Batches = Callable[[int], Any]


class RunRecord:
    """Only `commit` writes, and the loop calls it once a step has been taken, or a branch begun.

    Attributes:
      history: The phases so far. After `resume`, the last is this command's. A branch's begin with
        those of its parent.
      unsaved_parent: The checkpoint that a branch starts from, while it has none of its own. Set it
        before `open`.
    """

    def __init__(self, settings: Mapping[str, Any], batches: Batches):
        self.history: list[Phase] = []
        self.unsaved_parent: Parent | None = None
        # What a subclass has to keep in `origin/`. A branch that has none keeps its parent's.
        self._origin: Provenance | None = None
        self._inherited_origin: Provenance | None = None
        self._settings, self._batches = dict(settings), batches
        data = getattr(batches, "__self__", None)
        self._data = data if isinstance(data, Dataset) and batches == data.train_batch else None

    def open(self, folder: Path, newest: int) -> None:
        """`newest` is the step of the newest checkpoint, or 0."""
        self._folder = self._recorded_in = folder
        self._parent = self.unsaved_parent = None if newest else self.unsaved_parent
        if self._parent:
            self._recorded_in, newest = Path(self._parent.folder), self._parent.step
            if (self._recorded_in / run_folder.ORIGIN).exists():
                self._inherited_origin = read_origin(self._recorded_in)
        history = read_history(self._recorded_in)
        if newest and history and not self._parent:
            self._parent = history[-1].parent
        self.history, self._newest = phases_before(history, newest), newest

    @property
    def first_step(self) -> int:
        """The steps that the run began with: 0, or its parent's."""
        return self._parent.step if self._parent else 0

    def changes(self, step: int) -> dict[str, str]:
        """How this command differs from the one that saved `step`: a sentence for each key."""
        earlier = phases_before(self.history, step)
        found = dict(self._changes(earlier[-1].settings)) if earlier else {}
        return {key: text for key, text in found.items() if key != "run_dir"}

    def resume(self, step: int, held_out: str | None) -> Batches:
        """The batches that follow `step`. `held_out` is a digest of the evaluation's."""
        earlier = phases_before(self.history, step)
        self._news = list(self.changes(step).values())
        before = earlier[-1] if earlier else Phase()
        phase = self._phase(before, held_out).model_copy(update={"parent": self._parent})
        has_new_data = step == self.first_step and self._is_other_data(before, phase.data)
        if earlier and self._data and migrations.is_old_run(self._recorded_in) and not has_new_data:
            to_come = (phase.settings["train.steps"] - step) * phase.settings["train.batch_size"]
            old, changed = earlier[-1], self.changes(step)
            if corrections := self._data.corrections(self._rows_read(old, step) + to_come):
                self._news.append(migrations.explain(corrections))
            earlier = [migrations.completed_phase(old, phase, self._data, changed, corrections)]
        if earlier:
            row = 0 if has_new_data else self._row(earlier[-1], phase, step)
            place = {"step": step, "row": row, "skipped_batches": before.skipped_up_to(step)}
            phase = phase.model_copy(update=place)
        if self._data:
            reached = earlier[-1].model_dump() if earlier else {}
            reached |= {"row": self._rows_read(before, step)} if earlier else {}
            kept = self._data.follow(reached, step + phase.skipped_batches, phase.row)
            phase = phase.model_copy(update=kept)
        if has_new_data:
            self._news.append(
                "the data is not the parent's: each source that stays keeps its place"
                if phase.mixture or before.mixture
                else "the data is not the parent's, so the branch starts at its first row"
            )
            if held_out and phase.held_out != before.held_out:
                self._news.append(
                    "warning: the held-out data is new too, and is not checked against what the "
                    "parent trained on"
                )
        self._news += _skips(before, phase)
        if self._data and held_out:
            splits = [old.split | {"data": old.data} for old in earlier if old.split]
            if leak := self._data.check_held_out(splits):
                raise cannot_resume(self._folder, [leak], self.unsaved_parent)
        if earlier and _essentials(phase) == _essentials(earlier[-1]):
            phase = earlier.pop().model_copy(update={"settings": phase.settings})
        self.history = [*earlier, phase]
        say("\n".join(self._news))
        unread = phase.step + phase.skipped_batches
        batches = self._data.batches_from(unread, phase.row) if self._data else self._batches
        return lambda step: batches(phase.batch_after(step))

    def commit(self) -> None:
        if self.unsaved_parent:
            # A run that never saved may have logged steps here, which are not the parent's.
            run_folder.replace_file(self._folder / run_folder.METRICS, b"")
        if origin := self._origin or self._inherited_origin:
            write_origin(self._folder, origin)
        write_history(self._folder, self.history)
        # A second commit must not remove `origin/` from under a checkpoint.
        self.unsaved_parent = self._origin = self._inherited_origin = None

    def holds_out_the_same(self, step: int) -> bool:
        return phase_of(self.history, step).held_out == self.history[-1].held_out is not None

    def has_the_same_loss(self, step: int) -> bool:
        """Whether the task and the training data are those of `step`, so that losses compare."""
        old, new = phase_of(self.history, step), self.history[-1]
        tasks = [(phase.section("task"), phase.settings.get("fit.task")) for phase in (old, new)]
        return tasks[0] == tasks[1] and old.data == new.data

    def _is_other_data(self, before: Phase, fingerprint: str | None) -> bool:
        if before.data in (None, fingerprint):
            return False
        return not migrations.was_misread(
            self._recorded_in, before, self._settings.get("data.path")
        )

    def _changes(self, old: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, now in self._settings.items():
            if (was := old.get(key, now)) != now:
                yield key, f"{key} was {was} and is now {now}"

    def _phase(self, before: Phase, held_out: str | None) -> Phase:
        # A script may go on with a recipe's run, whose model and tokenizer are then still the same.
        known = {"settings": before.settings | self._settings, "held_out": held_out}
        if self._data:
            known |= facts_of(self._data) | {"mixture": None}
        else:
            known |= {"order": None, "split": None}
        return before.model_copy(update=known | {"step": 0, "row": 0, "skipped_batches": 0})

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
        skipped = phase.skipped_up_to(step) - phase.skipped_batches
        return phase.row + (step - phase.step + skipped) * batch_size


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


def cannot_resume(folder: Path, reasons: list[str], parent: Parent | None = None) -> InputError:
    if parent:
        return InputError(
            f"This run cannot branch from {parent.given}: {'; '.join(reasons)}. Undo that, or "
            "leave out branch_from."
        )
    return InputError(
        f"The run in {folder} cannot resume: {'; '.join(reasons)}. "
        "Undo that, or set run_dir to a new folder."
    )


def _skips(before: Phase, now: Phase) -> Iterator[str]:
    """What becomes of each range of batches that is to be skipped."""
    read = now.step + now.skipped_batches
    for first, last in now.settings.get("train.skip_batches", ()):
        if first <= read and [first, last] not in before.settings.get("train.skip_batches", ()):
            yield (
                f"warning: it is too late to skip batches {first} to {min(last, read)}, since the "
                f"run has read {read}. To undo them, branch from an earlier step"
            )
        if last > read:
            yield f"batches {max(first, read + 1)} to {last} will be skipped"


def _essentials(phase: Phase) -> dict[str, Any]:
    """A folder that has only moved begins no new phase."""
    place = dict.fromkeys(("step", "row", "skipped_batches"), True)
    return phase.model_dump(exclude={**place, "settings": {"run_dir"}})
