"""One step of a run, read back as a model."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from jaxprec.data.files import PathLike
from jaxprec.errors import InputError
from jaxprec.policy import Policy
from jaxprec.train import run_folder
from jaxprec.train.checkpoints import held_out_losses
from jaxprec.train.components import resolve
from jaxprec.train.schema import Component
from jaxprec.train.state import split_model
from jaxprec.train.stored_state import Damaged, read_model


class SavedStep:
    """Args:

    step: A number, "last" or "best".
    models: The only classes that the folder can name.
    """

    def __init__(self, run_dir: PathLike, step: str, models: Mapping[str, type]):
        self.folder = folder = Path(run_dir).expanduser().resolve()
        manifest = run_folder.read_manifest(folder) if folder.is_dir() else {}
        if not manifest:
            raise InputError(f"{run_dir} is not a run folder: it has no {run_folder.MANIFEST}.")
        self.settings = manifest.get("settings", {})
        section = run_folder.recorded_section(manifest, "model")
        if str(section.get("name")) not in models:
            found = f"the model {section['name']!r}" if "name" in section else "no recipe"
            raise InputError(
                f"{run_dir} records {found}. This needs a run of a recipe with one of the models "
                f"{', '.join(models)}."
            )
        self._model = resolve("model", Component(**section), models)
        if not (losses := held_out_losses(folder)):
            raise InputError(f"{run_dir} has no checkpoint yet. Train it further.")
        self.step = _choose(step, losses, run_dir)
        self.eval_loss = losses[self.step]

    def load(self, policy: Policy | None = None) -> Any:
        """The model, with its arrays in host memory."""
        model = nnx.eval_shape(lambda: self._model.build(policy=policy, rngs=nnx.Rngs(0)))
        where = self.folder / run_folder.CHECKPOINTS / str(self.step)
        try:
            nnx.update(model, *read_model(where, *split_model(model)))
        except Damaged as error:
            raise InputError(f"{error} Choose another step.") from error
        return model


def _choose(step: str, losses: dict[int, float], run_dir: PathLike) -> int:
    if step == "last":
        return max(losses)
    if step == "best":
        if not math.isfinite(min(losses.values())):
            raise InputError(f"No checkpoint of {run_dir} has a held-out loss. Choose a step.")
        return min(losses, key=losses.__getitem__)
    if not step.isdecimal() or int(step) not in losses:
        raise InputError(
            f"{run_dir} has no checkpoint {step!r}. "
            f"Choose from: last, best, {', '.join(map(str, losses))}."
        )
    return int(step)
