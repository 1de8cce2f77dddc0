"""Which checkpoint is the best, and which ones a run no longer needs."""

from collections.abc import Mapping, Sequence

from jaxprec.errors import InputError
from jaxprec.files import PathLike
from jaxprec.runs.checkpoint_files import Summary
from jaxprec.runs.history import Phase, phase_of

Summaries = Mapping[int, Summary]
"""By step."""


def best_steps(summaries: Summaries, history: Sequence[Phase]) -> dict[str | None, int]:
    """The best for each held-out set that the run has had. The one last used comes last."""
    losses: dict[str | None, dict[int, float]] = {}
    for step, summary in sorted(summaries.items()):
        if summary.eval_loss is not None:
            held_out = phase_of(history, step).held_out
            losses[held_out] = losses.pop(held_out, {}) | {step: summary.eval_loss}
    return {held_out: min(own, key=own.__getitem__) for held_out, own in losses.items()}


def choose_step(
    step: str, summaries: Summaries, history: Sequence[Phase], run_dir: PathLike
) -> int:
    """The checkpoint that a user means by a number, "last" or "best"."""
    if step == "last":
        return max(summaries)
    if step == "best":
        if not (best := best_steps(summaries, history)):
            raise InputError(f"No checkpoint of {run_dir} has a held-out loss. Choose a step.")
        return list(best.values())[-1]
    by_name = {str(saved): saved for saved in summaries}
    if step.lstrip("0") not in by_name:
        raise InputError(
            f"{run_dir} has no checkpoint {step!r}. Choose from: last, best, {', '.join(by_name)}."
        )
    return by_name[step.lstrip("0")]


def is_permanent(step: int, history: Sequence[Phase]) -> bool:
    """Whether `checkpoint.keep_every` has picked it, when it was written or at any time since."""
    since = [phase_of(history, step), *(phase for phase in history if phase.step >= step)]
    intervals = (phase.settings.get("checkpoint.keep_every") for phase in since)
    return any(every and step % every == 0 for every in intervals)


def is_best(eval_loss: float | None, summaries: Summaries, history: Sequence[Phase]) -> bool:
    """Whether a loss of the latest phase is a new best."""
    if eval_loss is None:
        return False
    best = best_steps(summaries, history).get(history[-1].held_out)
    return best is None or eval_loss < (summaries[best].eval_loss or 0)


def superseded(
    summaries: Summaries, history: Sequence[Phase], diverged_after: int | None
) -> set[int]:
    """Among those written under today's `checkpoint.keep`: all but the newest, the best, the
    permanent, and the last before any step was skipped or the loss diverged."""
    keep = history[-1].settings["checkpoint.keep"]
    steps, best = sorted(summaries), best_steps(summaries, history).values()
    own = [s for s in steps if phase_of(history, s).settings.get("checkpoint.keep") == keep]
    before_skips = [s for s in steps if not summaries[s].skipped]
    before_divergence = [s for s in steps if s < (diverged_after or 0)]
    permanent = [s for s in steps if is_permanent(s, history)]
    return set(own[:-keep]) - {*best, *permanent, *before_skips[-1:], *before_divergence[-1:]}
