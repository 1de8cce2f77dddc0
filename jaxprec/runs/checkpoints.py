"""A run's checkpoints: written beside training, read back, and only then do older ones go."""

import contextlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxprec.errors import InputError, TrainingError
from jaxprec.files import PathLike
from jaxprec.parallel.hosts import failing_together
from jaxprec.runs import orbax_handlers, stored_state
from jaxprec.runs.checkpoint_budget import Budget
from jaxprec.runs.checkpoint_files import Damaged, Summary, amend, read_summary, reason
from jaxprec.runs.history import Parent
from jaxprec.runs.retention import Summaries
from jaxprec.runs.run_folder import CHECKPOINTS, saved_steps, unwritable, writing
from jaxprec.runs.stored_state import Leaves, StoredCheckpoint, Trim
from jaxprec.stderr import is_first_process, say

_UNFINISHED = r"\d+\.orbax-checkpoint-tmp.*"
_DISCARDED = r"\d+\.discarded"


class Checkpoints:
    """Checkpoints of any pytree. One whose folder is named by its step alone is complete, since
    it is renamed into and out of that name.

    Orbax's `CheckpointManager` deletes in place, and cannot open a folder with a damaged step.
    Every process of a job makes the same calls.

    Args:
      trim: Takes a mesh's padding off a tree.

    Attributes:
      summaries: Of those that the run can use.
      newest: The latest step that `restore` may give.
    """

    def __init__(self, run_folder: Path, trim: Trim = lambda tree: tree):
        self._folder, self._trim = run_folder / CHECKPOINTS, trim
        with failing_together():
            self._found = {s: read_summary(self._where(s)) for s in saved_steps(run_folder)}
        self.summaries = {step: x for step, x in self._found.items() if x and not x.stuck}
        self.newest = max((s for s, x in self._found.items() if not (x and x.stuck)), default=0)
        self._passed_over: dict[int, tuple[str, str]] = {}
        self._verified: set[int] = set()
        self._budget: Budget | None = None
        self._background = ThreadPoolExecutor(1, "checkpoints")
        self._saving: tuple[int, Summary, Future[tuple[StoredCheckpoint, Leaves]]] | None = None
        # Orbax logs screens of traceback for a failure that we raise in a sentence.
        self._quiet = lambda record: not record.exc_info
        logging.getLogger("absl").addFilter(self._quiet)

    def restore(self, like: Any, parent: Parent | None = None) -> tuple[int, Any]:
        """The newest step that is intact and its state, or else the parent's, or else 0 and None.

        It changes no file. The parent's gets a summary at once, and is for the caller to save.
        """
        faults = []
        for step, summary in sorted(self._found.items(), reverse=True):
            where = self._where(step)
            if summary and summary.stuck:
                self._passed_over[step] = "stuck", f"The run could not go on from {where}."
                continue
            try:
                state = stored_state.restore(where, like, self._trim, Budget.here(like).batch)
            except Damaged as error:
                faults.append(error)
                self._passed_over[step] = "damaged", str(error)
                self.summaries.pop(step, None)
                continue
            self._verified.add(step)
            return step, state
        if faults:
            raise InputError(
                f"{faults[0]} No other can be read in its place. Restore it from a copy, or set "
                "run_dir to a new folder."
            )
        return (parent.step, self._inherit(parent, like)) if parent else (0, None)

    def _inherit(self, parent: Parent, like: Any) -> Any:
        where = Path(parent.folder, CHECKPOINTS, str(parent.step))
        # Read first, since a parent that is still running may remove it at any time.
        with failing_together():
            summary = read_summary(where) or Summary()
        try:
            state = stored_state.restore(where, like, self._trim, Budget.here(like).batch)
        except Damaged as error:
            raise InputError(f"{error} Branch from another step.") from error
        self.summaries[parent.step] = summary.model_copy(update={"awaits_evaluation": False})
        return state

    def begin(self) -> None:
        """Make way for new checkpoints: set aside those that `restore` passed over."""
        with failing_together(), writing(self._folder):
            if is_first_process():
                self._folder.mkdir(exist_ok=True)
                for step, (ending, why) in self._passed_over.items():
                    names = (f"{step}.{ending}{'-again' * times}" for times in itertools.count())
                    free = next(name for name in names if not (self._folder / name).exists())
                    self._where(step).rename(self._folder / free)
                    say(f"warning: {why} It is kept as {free}.")
                self._remove(f"{_UNFINISHED}|{_DISCARDED}")
        self._passed_over.clear()

    def prepare(self, state: Any, offloaded: int = 0) -> None:
        """Compile what saving needs now, and not in the seconds that a pre-emption leaves.

        Args:
          offloaded: The bytes of host memory that a step takes for each device.
        """
        stored_state.to_stored(state, self._trim)
        self._budget = budget = Budget.here(state, offloaded)
        if not budget.in_background:
            say(
                f"a checkpoint is {budget.own / 1e9:.1f} GB for each process, so training waits "
                f"while it is written in batches of {budget.batch / 1e9:.1f} GB"
            )

    @property
    def with_unfinished(self) -> Summaries:
        """`summaries`, and that of the checkpoint which is being written."""
        return self.summaries | ({self._saving[0]: self._saving[1]} if self._saving else {})

    def save(self, step: int, state: Any, summary: Summary = Summary()) -> None:  # noqa: B008
        """Returns once the arrays are copied, so that the next step may overwrite them."""
        self.wait()
        budget = self._budget or Budget.here(state)
        arrays, metadata = stored_state.to_stored(state, self._trim)
        where, writer = self._where(step), orbax_handlers.writer(budget)
        with self._explaining(where):
            metadata |= summary.model_dump()
            writer.save(where, args=ocp.args.StandardSave(arrays), custom_metadata=metadata)
        written = self._background.submit(self._finish, writer, where)
        self._saving = step, summary, self._background.submit(_read_back, written, where)
        if not budget.in_background:
            written.result()

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._saving and self._saving[-1].done() and self._saving[-1].exception():
            self.wait()

    def wait(self) -> None:
        """Until the last save is on the disk, and has been read back."""
        if self._saving is None:
            return
        (step, summary, read), self._saving = self._saving, None
        try:
            with failing_together():
                stored, terms = read.result()
            own = np.array([list(terms.values())], np.uint32)
            if jax.process_count() > 1:
                own = multihost_utils.process_allgather(own, tiled=True)
            sums = own.sum(axis=0, dtype=np.uint32).tolist()
            stored.verify(dict(zip(terms, sums, strict=True)))
        except Damaged as error:
            raise TrainingError(
                f"{error} It has just been written, so the storage is at fault. The older ones "
                "are intact, and the same command resumes from them."
            ) from error
        self.summaries[step] = summary
        self._verified.add(step)

    def tidy(self, up_to: int, superseded: Callable[[Summaries], Iterable[int]]) -> None:
        """Remove those that `superseded` picks.

        It is shown only those up to one that this job has verified, no later than step `up_to`.
        """
        newest = max((step for step in self._verified if step <= up_to), default=0)
        dropped = superseded({s: x for s, x in self.summaries.items() if s <= newest})
        for step in dropped:
            del self.summaries[step]
            # The user may have removed it already.
            with writing(self._folder), contextlib.suppress(FileNotFoundError):
                if is_first_process():
                    self._where(step).rename(self._folder / f"{step}.discarded")
        self._background.submit(self._remove, _DISCARDED)

    def amend(self, steps: Iterable[int], **entries: object) -> None:
        """Change these fields of their summaries."""
        with failing_together():
            for step in steps:
                self.summaries[step] = self.summaries[step].model_copy(update=entries)
                if is_first_process():
                    amend(self._where(step), **entries)

    def close(self) -> None:
        self._background.shutdown()
        logging.getLogger("absl").removeFilter(self._quiet)

    def _where(self, step: int) -> Path:
        return self._folder / str(step)

    def _finish(self, writer: ocp.AsyncCheckpointer, where: Path) -> None:
        with self._explaining(where), contextlib.closing(writer):
            writer.wait_until_finished()

    def _remove(self, pattern: str) -> None:
        for path in self._folder.glob("*") if is_first_process() else ():
            if re.fullmatch(pattern, path.name):
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _explaining(self, where: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise plain Exceptions.
            self._remove(_UNFINISHED)
            raise unwritable(where, reason(error)) from error


def usable_checkpoints(run_folder: Path) -> dict[int, Summary]:
    """Safe while a job writes there. One whose metadata is damaged fails when it is read."""
    found = {s: read_summary(run_folder / CHECKPOINTS / str(s)) for s in saved_steps(run_folder)}
    return {step: x or Summary() for step, x in found.items() if not (x and x.stuck)}


def where_it_resumes(run_dir: PathLike) -> str:
    """A last sentence for a job that has died."""
    with contextlib.suppress(InputError):
        if steps := usable_checkpoints(Path(run_dir).expanduser()):
            return f"The same command resumes from step {max(steps)}."
        return "There is no checkpoint yet, so the same command starts from step 0."
    return "The same command resumes from the newest checkpoint."


def _read_back(written: Future[None], where: Path) -> tuple[StoredCheckpoint, Leaves]:
    written.result()
    with writing(where):
        # On NFS, this makes a host see the name that another has just given the folder.
        os.listdir(where.parent)
    stored = StoredCheckpoint(where)
    return stored, stored.read_back(jax.process_index(), jax.process_count())
