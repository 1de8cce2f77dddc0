"""A recipe's work on its data, ahead of a run."""

import loky

from jaxprec.data.dataset import Shard
from jaxprec.errors import InputError
from jaxprec.models.hf.load import load_tokenizer
from jaxprec.recipe.build import resolve_data
from jaxprec.recipe.schema import Recipe


def prepare_data(recipe: Recipe, workers: int | None = None, task: Shard = (0, 1)) -> str:
    """Fills the data's cache, by default on every core, and says what it did.

    `task` is this command's index among those that divide the work, and their number.
    """
    if recipe.benchmark:
        raise InputError("A benchmark reads no data. There is nothing to prepare: just train.")
    data = resolve_data(recipe)
    if task[1] > 1 and not data.takes("share", "prepare"):
        raise InputError(f"{data.cls.__name__} cannot be prepared in tasks. Leave out --tasks.")
    tokenizer = None if recipe.init_from is None else load_tokenizer(recipe.init_from)
    workers = workers or loky.cpu_count()
    return data.build("prepare", tokenizer=tokenizer, workers=workers, share=task)
