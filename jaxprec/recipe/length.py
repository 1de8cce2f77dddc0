"""A run's length, when it is given in epochs or in tokens."""

import math
from collections.abc import Sequence
from fractions import Fraction

from jaxprec.data.dataset import Dataset
from jaxprec.errors import InputError
from jaxprec.recipe.schema import Recipe
from jaxprec.runs.history import Phase


def with_steps(recipe: Recipe, data: Dataset, history: Sequence[Phase], step: int) -> Recipe:
    """With `train.steps` set to the first step that reaches one of its lengths.

    `history` made the checkpoint of `step`, perhaps with other batches, or from other data.
    """
    train, ends = recipe.train, [recipe.train.steps]
    if train.tokens is not None:
        if recipe.tokens_per_step is None:
            raise InputError("train.tokens needs data that has a seq_len. Set train.steps instead.")
        left = _exactly(train.tokens) - _tokens_read(history, step, recipe.tokens_per_step)
        ends.append(step + math.ceil(left / recipe.tokens_per_step))
    if train.epochs is not None:
        if not data.epoch_size:
            raise InputError(
                f"train.epochs needs data that has epochs, and {type(data).__name__} has none. "
                "Set train.steps instead."
            )
        read = _rows_read(history[-1], step, data, train.batch_size) if history else 0
        left = _exactly(train.epochs) * data.epoch_size - read
        ends.append(step + math.ceil(left / train.batch_size))
    steps = max(min(end for end in ends if end is not None), 1)
    # A run's own recipe goes by its epochs or tokens, so it keeps them only if they come first.
    lengths = {"steps": steps} | dict.fromkeys(("epochs", "tokens") if steps == train.steps else ())
    return recipe.model_copy(update={"train": train.model_copy(update=lengths)})


def _exactly(length: float) -> Fraction:
    """As it was typed: a tenth of 80 rows is not a little over 8."""
    return Fraction(str(length))


def _tokens_read(history: Sequence[Phase], step: int, otherwise: int) -> int:
    tokens = 0
    for phase in reversed(history):
        rows, length = (phase.settings.get(key, 0) for key in ("train.batch_size", "data.seq_len"))
        tokens += (step - phase.step) * (rows * length or otherwise)
        step = phase.step
    return tokens + step * otherwise


def _rows_read(phase: Phase, step: int, data: Dataset, batch_size: int) -> int:
    """Of `data`, whose epochs count from its first row."""
    # Batches that are skipped do not shorten a run.
    batches = step - phase.step - phase.skipped_batches
    row = phase.row + batches * phase.settings.get("train.batch_size", batch_size)
    if phase.data not in (None, data.fingerprint):
        return data.follow(phase.model_dump() | {"row": max(row, 0)}, step, 0).get("row", 0)
    return (
        row * data.epoch_rows // phase.epoch_rows if data.epoch_rows and phase.epoch_rows else row
    )
