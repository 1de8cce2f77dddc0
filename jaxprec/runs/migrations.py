"""All that exists only to open a folder of run format 1.

Its `run.json` had the latest settings in place of a list of phases. Its checkpoints had checksums
that ignore the order of the elements, and optimizer statistics that included a mesh's padding.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxprec.data.dataset import Dataset
from jaxprec.data.readers.paths import find_files
from jaxprec.runs import checksums, run_folder
from jaxprec.runs.history import Phase

CORRECTED = "this run began under an earlier release, and goes on under corrected rules: "

_TRAINED_ON = "which the steps so far may have trained on, and the rows come in a new order"
_HELD_OUT_CORRECTIONS = {
    "capped": "the held-out data is cut down to data.eval_max_tokens and the rest of it is trained "
    "on, so the rows come in a new order",
    "capped_file": "only data.eval_max_tokens of data.eval_path are scored",
    "few_labels": f"the held-out data had too few labels, so others are held out, {_TRAINED_ON}",
    "isolated_atoms": f"isolated atoms are not held out, so other frames may be, {_TRAINED_ON}",
    "isolated_in_file": "isolated atoms are trained on, and no longer held out",
    "redrawn_masks": "the held-out masks are drawn anew, since they had no label",
}
_CORRECTIONS = {
    "missed_row": "each epoch now has the one row that it used to miss",
    "later_epochs": "the epochs after the first come in new orders",
    "shared_kmers": "tokens that share a k-mer with the held-out data are left out of the loss, "
    "though earlier steps may have trained on them",
    "near_copies": f"training leaves out near copies of held-out frames, {_TRAINED_ON}",
    **_HELD_OUT_CORRECTIONS,
}
_SPLIT_KEYS = {"eval_path", "eval_fraction", "alphabet", "group_by"}
_SCORING_KEYS = ("data.", "eval.batches", "task.name")
_LOCATION_KEYS = {"data.path", "data.cache_dir"}


def is_old_run(folder: Path) -> bool:
    return run_folder.read_manifest(folder).get("format") == 1


def explain(corrections: Collection[str]) -> str:
    """Those that `Dataset.corrections` names."""
    return CORRECTED + "; ".join(_CORRECTIONS[name] for name in corrections)


def was_misread(folder: Path, old: Phase, path: Any) -> bool:
    """Given that the fingerprint of the data at `path` differs: whether only its reading does.

    That is so if no file of the data, and no folder of them, has changed since the last start.
    """
    if not (path and path == old.settings.get("data.path") and is_old_run(folder)):
        return False
    files = find_files(path)
    is_one_file = len(files) == 1 and not os.path.isdir(path)
    places = files if is_one_file else {*files, *(file.parent for file in files)}
    started = (folder / run_folder.MANIFEST).stat().st_mtime_ns
    # Unlike the modification time, this one is not kept by a copy.
    return all(place.stat().st_ctime_ns < started for place in places)


def completed_phase(
    old: Phase, new: Phase, data: Dataset, changed: Collection[str], corrections: Collection[str]
) -> Phase:
    """`old` with the split and the digests that its settings imply. `changed` keys differ now."""
    section = old.section("data")
    split = {key: section[key] for key in section.keys() & _SPLIT_KEYS} or data.split
    scoring = _SCORING_KEYS + ("train.batch_size",) * bool(old.settings.get("eval.batches"))
    rescored = {key for key in changed if key.startswith(scoring)} - _LOCATION_KEYS
    rescored |= _HELD_OUT_CORRECTIONS.keys() & corrections
    held_out = new.held_out if old.settings and not rescored else None
    # The old digest differs if the same files were misread. Left so, it would pass for that of
    # other data, whose split is not checked against today's.
    return old.model_copy(update={"data": new.data, "split": split, "held_out": held_out})


def is_old_checkpoint(metadata: Mapping[str, Any]) -> bool:
    return "ordered_checksums" not in metadata


def implied_summary(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A counter's checksum was its value."""
    return {"skipped": metadata.get("checksums", {}).get("skipped", 0)}


def checksum_on_host(x: Any) -> Any:
    return checksums.words(x).sum(dtype="u4")


@jax.jit(static_argnums=1)
def checksum_on_device(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return checksum_on_host(x[tuple(map(slice, shape))])


def outdated_arrays(stored: Mapping[tuple, Any], wanted: Mapping[tuple, Any]) -> dict[tuple, Any]:
    """Those of an optimizer's state that are stored otherwise today: statistics of the rows that a
    mesh had padded, such as Adafactor's, and a `seed` among AdamW's injected hyperparameters."""

    def is_outdated(at: tuple, shape: tuple[int, ...]) -> bool:
        if at not in wanted:
            return at[-2:] == ("hyperparams", "seed")
        more = np.subtract(shape, wanted[at].shape) if len(shape) == wanted[at].ndim else [0]
        return bool(np.any(more) and np.min(more) >= 0)

    return {at: x for at, x in stored.items() if at[0] == "optimizer" and is_outdated(at, x.shape)}


def replicated(outdated: Mapping[tuple, Any], wanted: Mapping[tuple, Any]) -> dict[tuple, Any]:
    """Outdated arrays may have no even shards, so they are read as the step counter is."""
    return {at: x.update(sharding=wanted["step",].sharding) for at, x in outdated.items()}


def repadded(x: jax.Array, unpadded: tuple[int, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
    """An outdated array, with the padding of `like` in place of its own."""
    corner = np.asarray(x)[tuple(map(slice, unpadded))]
    padding = [(0, more) for more in np.subtract(like.shape, unpadded)]
    return jax.device_put(np.pad(corner, padding), like.sharding)
