"""Which checkpoint is the best, and which ones a run no longer needs."""

from collections.abc import Mapping, Sequence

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


def is_best(eval_loss: float | None, summaries: Summaries, history: Sequence[Phase]) -> bool:
    """Whether a loss of the latest phase is a new best."""
    if eval_loss is None:
        return False
    best = best_steps(summaries, history).get(history[-1].held_out)
    return best is None or eval_loss < (summaries[best].eval_loss or 0)


def superseded(
    summaries: Summaries, history: Sequence[Phase], diverged_after: int | None
) -> set[int]:
    """Among those written under today's `checkpoint.keep`: all but the newest, the best, and the
    last before any step was skipped or the loss diverged."""
    keep = history[-1].settings["checkpoint.keep"]
    steps, best = sorted(summaries), best_steps(summaries, history).values()
    own = [s for s in steps if phase_of(history, s).settings.get("checkpoint.keep") == keep]
    before_skips = [s for s in steps if not summaries[s].skipped]
    before_divergence = [s for s in steps if s < (diverged_after or 0)]
    return set(own[:-keep]) - {*best, *before_skips[-1:], *before_divergence[-1:]}
