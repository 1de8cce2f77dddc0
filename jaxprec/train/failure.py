"""A run that cannot get past steps that are not finite, and where it resumes from."""

import dataclasses
import math
from collections.abc import Mapping

import jax

from jaxprec.errors import TrainingError
from jaxprec.runs.checkpoint_files import Summary
from jaxprec.runs.checkpoints import Checkpoints
from jaxprec.runs.divergence import Divergence
from jaxprec.runs.run_record import Batches
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.tasks.task import Task


class Stuck(TrainingError):
    """Too many steps in a row were skipped, or the last ones were."""

    def __init__(self, in_a_row: int, metrics: Mapping[str, float], cause: str):
        step, loss, norm = (metrics[name] for name in ("step", "loss", "grad_norm"))
        fix = "Lower the learning rate, or check the data and the model."
        if math.isfinite(loss) and math.isfinite(norm):
            fix = "Check the optimizer's settings, such as an eps that is 0 in FP32."
        super().__init__(
            f"The loss, its gradient or the update was not finite for {in_a_row} steps in a row, "
            f"up to step {step} (loss {loss:.4g}, gradient norm {norm:.4g}). They changed nothing. "
            + f"{cause} {fix}".lstrip()
        )


def weights_are_sound(compiled: Steps, task: Task, state: TrainState, batches: Batches) -> bool:
    """Whether they still have a finite gradient on the last batch that they were trained on."""
    if not (step := state.last_update):
        return True
    probe = jax.jit(
        lambda state, batch: compiled.gradients(state, batch, dict(task.counts(batch)))[2::2],
        compiler_options=compiled.options,
    )
    return all(map(math.isfinite, probe(state, compiled.place(batches(step - 1)))))


def go_back(
    checkpoints: Checkpoints, state: TrainState, start: int, trouble: int, divergence: Divergence
) -> str:
    """Leave the run so that it resumes from before the trouble, and say how.

    Args:
      start: The step that this command resumed from.
      trouble: The first step whose weights cannot be trained further.
    """
    checkpoints.wait()
    sound = (last := state.last_update) < trouble
    good = [step for step in checkpoints.summaries if step < trouble]
    if last and not (good or sound) and start in checkpoints.summaries:
        # Starting again would throw away what an earlier command did.
        return "No checkpoint is left from before them. Do that in a new run_dir."
    checkpoints.amend(checkpoints.summaries.keys() - good, stuck=True)
    if sound and last > max(good, default=0):
        in_a_row = state.skipped_in_a_row
        step, skipped = state.step - in_a_row, state.skipped - in_a_row
        rewound = dataclasses.replace(state, step=step, skipped=skipped, skipped_in_a_row=0 * step)
        checkpoints.save(
            last, rewound, Summary(skipped=rewound.failed_steps, divergence=divergence)
        )
        checkpoints.wait()
        good.append(last)
    return f"The run then goes on from step {max(good)}." if good else "The run then starts again."
