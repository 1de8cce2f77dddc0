"""`from_pretrained`."""

import fnmatch
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh

from jaxprec.convert import path_name
from jaxprec.data.files import PathLike
from jaxprec.errors import InputError
from jaxprec.models.hf import ARCHITECTURES
from jaxprec.models.hf.architecture import Architecture, Provenance, Stored
from jaxprec.models.hf.options import Options, read_json
from jaxprec.models.hf.tensors import INDEX, Entry, list_tensors
from jaxprec.policy import Policy
from jaxprec.train.layout import Layout

_COMPANION_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)
# About the file that was saved, so an export has its own.
_STALE_OPTIONS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
_CARRIED_OPTIONS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "transformers.js_config",
)


def from_pretrained(
    folder_or_hub_name: PathLike, *, policy: Policy | None = None, mesh: Mesh | None = None
) -> Any:
    """A `Llama` or an `Esm2` from a Hugging Face checkpoint. No code that it names is run.

    Args:
      policy: The model's precision; FP32 by default, whatever the checkpoint's dtype.
      mesh: From `jaxprec.train.make_mesh`. Each tensor goes straight to its shards.
    """
    folder = _find_folder(folder_or_hub_name)
    architecture, config, carried_options = _read_config(folder / "config.json")
    model = nnx.eval_shape(lambda: architecture.model(config, policy=policy, rngs=nnx.Rngs(0)))
    state = nnx.state(model)
    params = {path_name(path): param for path, param in nnx.to_flat_state(state)}
    shardings = {}
    if mesh is not None:
        tree = Layout(model, mesh).shardings(nnx.to_pure_dict(state))
        shardings = {path_name(path): s for path, s in nnx.traversals.flatten_mapping(tree).items()}

    wanted, entries = list(architecture.tensors(config)), list_tensors(folder)
    _check_tensors(folder, architecture, wanted, params, entries)
    _check_derived(architecture.derived(config), entries)
    for stored in wanted:
        param = params[stored.path]
        value = stored.join([entries[name].read().astype(param.dtype) for name in stored.names])
        param.set_value(jax.device_put(value, shardings.get(stored.path)))
    nnx.update(model, state)

    files = [folder / name for name in _COMPANION_FILES if (folder / name).is_file()]
    carried = {
        name: entries[name].read().astype(np.float32)
        for name in _matching(entries, architecture.carried)
    }
    model.provenance = Provenance(
        json.dumps(carried_options),
        tuple((file.name, file.read_bytes()) for file in files),
        safetensors.numpy.save(carried),
    )
    return model


def _find_folder(source: PathLike) -> Path:
    name, folder = os.fspath(source), Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not (
        isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    ):
        raise InputError(
            f"{name} is not a folder. Give the one that holds config.json, or a hub name such as "
            "facebook/esm2_t6_8M_UR50D."
        )
    import huggingface_hub

    patterns = ["config.json", "model*.safetensors", INDEX, *_COMPANION_FILES]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub's errors, its HTTP client's and the disk's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and cannot be downloaded from the hub ({reason}). "
            "Check the name and the connection, and log in if the model is gated."
        ) from error


def _read_config(path: Path) -> tuple[Architecture, Any, dict[str, Any]]:
    values = read_json(path)
    options = Options(values, str(path))
    model_type = options.take("model_type", str)
    if model_type not in ARCHITECTURES:
        raise options.error("model_type", model_type, f"jaxprec has {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[model_type]
    options.only("architectures", [architecture.class_name])
    options.set_aside(*_STALE_OPTIONS, *_CARRIED_OPTIONS)
    config = architecture.read_config(options)
    options.finish()
    keys = (*_CARRIED_OPTIONS, "max_position_embeddings")
    return architecture, config, {key: values[key] for key in keys if key in values}


def _check_tensors(
    folder: Path,
    architecture: Architecture,
    wanted: list[Stored],
    params: Mapping[str, nnx.Variable],
    entries: Mapping[str, Entry],
) -> None:
    shapes = {
        name: shape
        for stored in wanted
        for name, shape in stored.shapes(params[stored.path].shape).items()
    }
    known = {*shapes, *_matching(entries, architecture.carried + architecture.unused)}
    head, (embedding,) = architecture.tied_head, wanted[0].names
    problems = [f"{name} is missing" for name in shapes if name not in entries]
    problems += [
        f"{name} has shape {entries[name].shape}, not {shape}"
        for name, shape in shapes.items()
        if name in entries and entries[name].shape != shape
    ]
    problems += [
        f"{name} has no place in the model" for name in entries if name not in (*known, head)
    ]
    is_tied_copy = not problems and head in entries and head not in shapes
    if is_tied_copy and not np.array_equal(entries[head].read(), entries[embedding].read()):
        problems.append(f"{head} differs from {embedding}, though tie_word_embeddings is true")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"The tensors in {folder} do not fit its config.json: {'; '.join(problems[:3])}{more}."
        )


def _check_derived(derived: Mapping[str, np.ndarray], entries: Mapping[str, Entry]) -> None:
    for name, entry in entries.items():
        # transformers 5 stores the layers' one copy under the index `*`.
        if (expected := derived.get(name.replace("*", "0"))) is None:
            continue
        # Published ones were rounded to FP16 or BF16. We use the unrounded values.
        stored = entry.read().astype(np.float32)
        if stored.shape != expected.shape or not np.allclose(
            stored, expected, rtol=2**-7, atol=1e-7
        ):
            raise InputError(
                f"{entry.file}: {name} is not what config.json implies, and transformers would use "
                "it instead. Correct rope_theta in config.json."
            )


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]
