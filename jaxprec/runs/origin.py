"""A run's `origin/` folder: what came with the pretrained weights that it started from."""

import dataclasses
import shutil
from pathlib import Path

from jaxprec.errors import InputError
from jaxprec.models.hf.json_files import read_json
from jaxprec.models.hf.provenance import Provenance
from jaxprec.runs.run_folder import ORIGIN, replace_file, writing

_OPTIONS, _TENSORS, _HUB_NAME = "options.json", "carried.safetensors", "source.txt"


def read_origin(run_folder: Path) -> Provenance:
    folder = run_folder / ORIGIN
    if not all((folder / name).is_file() for name in (_OPTIONS, _TENSORS)):
        raise InputError(f"{folder} lacks {_OPTIONS} or {_TENSORS}. Restore the run folder.")
    options = read_json(folder / _OPTIONS)
    found = Provenance.beside(folder, options, (folder / _TENSORS).read_bytes())
    if (path := folder / _HUB_NAME).is_file():
        return dataclasses.replace(found, hub_name=path.read_text("utf-8", "replace").strip())
    return found


def write_origin(run_folder: Path, origin: Provenance) -> None:
    shutil.rmtree(folder := run_folder / ORIGIN, ignore_errors=True)
    with writing(folder):
        folder.mkdir()
    hub_name = {_HUB_NAME: f"{origin.hub_name}\n".encode()} if origin.hub_name else {}
    own = {_TENSORS: origin.tensors, _OPTIONS: origin.options.encode()}
    for name, data in (dict(origin.files) | hub_name | own).items():
        replace_file(folder / name, data)
