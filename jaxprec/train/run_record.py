"""What a run was started with, and what may change when it resumes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util

from jaxprec.errors import InputError
from jaxprec.train import run_folder
from jaxprec.train.report import say
from jaxprec.train.settings_files import to_yaml

FREE_MODEL_OPTIONS = ("remat", "scan_layers", "expert_capacity", "offload_above", "shard_latent")
"""These change how a model is computed, not what it computes."""

_UNSET = "unset"


def record(
    folder: Path, resolved: dict[str, Any], *, data: str, tokenizer: str | None, own_model: bool
) -> None:
    """Write the recipe down, unless the checkpoints are of another model, tokenizer or data.

    Args:
      data: The training data's fingerprint.
      tokenizer: Its name, if there is one.
      own_model: Whether it is a user's class, of whose options only those given are recorded.
    """
    before = run_folder.read_manifest(folder)
    settings = traverse_util.flatten_dict(resolved, sep=".")
    if run_folder.saved_steps(folder):
        old = before.get("settings", {})
        changes = dict(_changes(_nested(old), _nested(settings), own_model))
        changes.pop("run_dir", None)
        free = {f"model.{name}" for name in FREE_MODEL_OPTIONS}
        refused = [
            text
            for key, text in changes.items()
            if key.startswith(("model.", "init_from")) and key not in free
        ]
        if "model.name" in changes:
            refused = [changes["model.name"]]
        if before.get("tokenizer", tokenizer) != tokenizer:
            refused.append(f"the tokenizer was {before['tokenizer']} and is now {tokenizer}")
        elif before.get("data", data) != data:
            was, now = old.get("data.path"), settings["data.path"]
            how = "its contents have changed" if was == now else f"that was {was}"
            refused.append(f"{now} is not the data that it was trained on ({how})")
        if refused:
            raise cannot_resume(folder, refused)
        say("\n".join(changes.values()))
    run_folder.write_manifest(folder, data=data, tokenizer=tokenizer, settings=settings)
    run_folder.replace_file(folder / run_folder.RECIPE, to_yaml(resolved).encode())


def cannot_resume(folder: Path, reasons: list[str]) -> InputError:
    return InputError(
        f"The run in {folder} cannot resume: {'; '.join(reasons)}. "
        "Undo that, or set run_dir to a new folder."
    )


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(settings, sep=".")


def _changes(old: dict, new: dict, own_model: bool, prefix: str = "") -> Iterator[tuple[str, str]]:
    # Elsewhere, a key on one side only is one that a release has added or dropped.
    only_given = own_model and prefix.startswith("model.")
    for name in new | old if only_given else [name for name in new if name in old]:
        key, was, now = prefix + name, old.get(name, _UNSET), new.get(name, _UNSET)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _changes(was, now, own_model, f"{key}.")
        elif was != now:
            yield key, f"{key} was {was} and is now {now}"
