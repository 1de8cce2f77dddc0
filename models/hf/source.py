"""Finding a checkpoint, and reading its `config.json`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxprec.data.files import PathLike
from jaxprec.errors import InputError
from jaxprec.models.hf import ARCHITECTURES
from jaxprec.models.hf.architecture import Architecture
from jaxprec.models.hf.options import Options
from jaxprec.models.hf.tensors import INDEX, SINGLE
from jaxprec.train.confine import confine
from jaxprec.train.provenance import COMPANION_FILES
from jaxprec.train.settings_files import read_json_object

DNA_LABELS = "jaxprec_dna_labels"
"""The key under which an export records which bases its model was trained to predict."""

# About the file that was saved, so an export has its own.
_STALE_OPTIONS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
_CARRIED_OPTIONS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "transformers.js_config",
    DNA_LABELS,
)


class Description(NamedTuple):
    """Attributes:

    carried: The options that do not affect the model.
    fp8_block: The rows and columns that share a scale, if the kernels are stored in FP8.
    """

    architecture: Architecture
    config: Any
    carried: dict[str, Any]
    fp8_block: tuple[int, int] | None


def find_folder(source: PathLike, *, weights: bool = True) -> Path:
    """A checkpoint's folder, none of whose files is a link to somewhere else."""
    folder = _find_or_download(source, weights)
    blobs = _hub_blobs(folder.resolve())
    confine(folder, ["config.json", *COMPANION_FILES] + [SINGLE, INDEX] * weights, blobs)
    if weights and (folder / INDEX).is_file() and not (folder / SINGLE).exists():
        # An index that is wrong in any other way is refused when the tensors are listed.
        shards = read_json_object(folder / INDEX).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
        confine(folder, names & set(os.listdir(folder)), blobs)
    return folder


def _hub_blobs(folder: Path) -> list[Path]:
    """In the hub's cache, REPO/snapshots/REVISION holds links to REPO's blobs, or to all repos'."""
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []


def _find_or_download(source: PathLike, weights: bool) -> Path:
    name, folder = os.fspath(source), Path(source).expanduser()
    if folder.is_dir():
        if (folder / "run.json").exists() and not (folder / "config.json").exists():
            raise InputError(
                f"{name} is a run folder. Make a checkpoint of it first: jaxprec export {name} OUT"
            )
        return folder
    is_hub_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    if folder.exists() or not is_hub_name:
        raise InputError(
            f"{name} is not a folder. Give the one that holds config.json, or a hub name such as "
            "facebook/esm2_t6_8M_UR50D."
        )
    import huggingface_hub

    patterns = ["config.json", *COMPANION_FILES] + ["model*.safetensors", INDEX] * weights
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub's errors, its HTTP client's and the disk's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and cannot be downloaded from the hub ({reason}). "
            "Check the name and the connection, and log in if the model is gated."
        ) from error


def describe(path: Path) -> Description:
    values = read_json_object(path)
    options = Options(values, str(path))
    known = {architecture.model_type: architecture for architecture in ARCHITECTURES}
    if (model_type := options.take("model_type", str)) not in known:
        raise options.error("model_type", model_type, f"jaxprec has {', '.join(known)}.")
    architecture = known[model_type]
    options.only("architectures", [architecture.class_name])
    carried = (*_CARRIED_OPTIONS, *architecture.carried_options)
    options.set_aside(*_STALE_OPTIONS, *carried)
    fp8_block = _read_quantization(options.section("quantization_config"))
    config = architecture.read_config(options)
    options.finish()
    kept = {key: values[key] for key in (*carried, "max_position_embeddings") if key in values}
    return Description(architecture, config, kept, fp8_block)


def _read_quantization(options: Options) -> tuple[int, int] | None:
    if not options:
        return None
    options.only("quant_method", "fp8", default="unnamed")
    options.only("fmt", "e4m3")
    options.only("activation_scheme", "dynamic")
    # The scales and the dtypes on disk say these again.
    options.set_aside("scale_fmt", "modules_to_not_convert")
    block = options.take("weight_block_size", list, [128, 128])
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise options.error("weight_block_size", block, "It must be two positive whole numbers.")
    options.finish()
    return block[0], block[1]
