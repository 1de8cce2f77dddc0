"""`branch_from=RUN_DIR@STEP`: the checkpoint of another run that a new one starts from."""

import os
from pathlib import Path

from jaxprec.errors import InputError
from jaxprec.files import PathLike
from jaxprec.runs import run_folder
from jaxprec.runs.checkpoints import usable_checkpoints
from jaxprec.runs.history import Parent, read_history
from jaxprec.runs.retention import choose_step


def find_parent(
    branch_from: PathLike | None, run_dir: PathLike, steps: int | None
) -> Parent | None:
    """The checkpoint to start from. It only reads, so the parent may still be running.

    A branch that has a checkpoint of its own gets None, and its parent may be gone.

    Args:
      steps: The step that the branch is to stop at, if that is known.
    """
    if branch_from is None:
        return None
    given = os.fspath(branch_from)
    path, _, step = given.rpartition("@")
    if not path or not ((step.isascii() and step.isdecimal()) or step in ("last", "best")):
        raise InputError(
            "branch_from is RUN_DIR@STEP, where STEP is a number, last or best, such as "
            f"runs/first@2000. It cannot be {given!r}."
        )
    folder, own = run_folder.resolve(path, "branch_from"), run_folder.resolve(run_dir)
    if (history := read_history(own)) and usable_checkpoints(own):
        _check_same_parent(history[-1].parent, given, folder, own)
        return None
    if not (history := read_history(folder)):
        raise InputError(
            f"branch_from names {path}, which is not a run folder: it has no {run_folder.MANIFEST}."
        )
    if not (summaries := usable_checkpoints(folder)):
        raise InputError(f"{path} has no checkpoint to branch from yet. Train it further.")
    chosen = choose_step(step, summaries, history, path)
    if steps is not None and steps < chosen:
        raise InputError(
            f"A branch counts its steps on from its parent's, so one from step {chosen} cannot "
            f"stop at step {steps}. For {steps} more steps, set train.steps={chosen + steps}."
        )
    return Parent(given=given, folder=str(folder), step=chosen)


def _check_same_parent(recorded: Parent | None, given: str, folder: Path, own: Path) -> None:
    if recorded:
        steps = str(recorded.step), recorded.given.rpartition("@")[2]
        is_respelt = recorded.folder == str(folder) and given.rpartition("@")[2] in steps
        if recorded.given == given or is_respelt:
            return
    if folder == own:
        raise InputError(
            f"A branch leaves its parent alone, so it cannot be in {own} too. "
            "Set run_dir to a new folder."
        )
    raise InputError(
        f"{own} already holds {f'a branch from {recorded.given}' if recorded else 'a run'}, so it "
        f"cannot start from {given}. Set run_dir to a new folder, or resume that run with "
        "branch_from=null."
    )
