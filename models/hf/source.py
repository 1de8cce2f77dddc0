"""Finding a checkpoint, in a folder or on the hub."""

import glob
import json
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from jaxprec.errors import InputError
from jaxprec.files import PathLike, confine
from jaxprec.models.hf import ARCHITECTURES
from jaxprec.models.hf.description import Description, describe
from jaxprec.models.hf.json_files import read_json
from jaxprec.models.hf.provenance import COMPANION_FILES
from jaxprec.models.hf.tensors import INDEX, SINGLE, shard_names

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(\S+))?")
CONFIG = "config.json"
# A run folder is often given by mistake. It is told by these, only to advise on what to do.
_RUN_MANIFEST, _RUN_RECIPE = "run.json", "recipe.yaml"


class Source(NamedTuple):
    """A folder, none of whose files is a link to somewhere else.

    Attributes:
      repository, commit: Where on the hub it came from, if it did.
    """

    folder: Path
    repository: str | None = None
    commit: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}@{self.commit}" if self.repository else str(self.folder)

    def describe(self) -> Description:
        path = self.folder / CONFIG
        if self.repository is None:
            return describe(path)
        try:
            return describe(path, f"The {CONFIG} of {self}")
        except InputError as error:
            raise InputError(
                f"{error} For a copy that you can edit: hf download {self.repository} "
                f"--revision {self.commit} --local-dir OUT"
            ) from None

    def fetch_weights(self, class_name: str) -> None:
        """`class_name` is transformers' class for them."""
        self._fetch([SINGLE, INDEX])
        if (self.folder / SINGLE).exists():
            return
        if not (self.folder / INDEX).exists():
            raise InputError(
                f"{self} has neither {SINGLE} nor {INDEX}. Pickled weights (.bin, .pt) are never "
                "loaded. If it has those, install transformers and torch, and use the folder OUT "
                f"that this writes: {self._conversion(class_name)}"
            )
        self._fetch(shard_names(self.folder))

    def _fetch(self, names: list[str]) -> None:
        if self.repository is not None:
            _download(self.repository, self.commit, names)
        _confine(self.folder, names)

    def _conversion(self, class_name: str) -> str:
        where = json.dumps(self.repository or str(self.folder), ensure_ascii=False)
        where += f', revision="{self.commit}"' if self.commit else ""
        has_tokenizer = any(self.folder.glob("tokenizer*")) or any(self.folder.glob("vocab.*"))
        calls = [
            f't.{name}.from_pretrained({where}).save_pretrained("OUT")'
            for name in [class_name, "AutoTokenizer"][: 1 + has_tokenizer]
        ]
        return f"python -c {shlex.quote('; '.join(['import transformers as t', *calls]))}"


def find_source(folder_or_hub_name: PathLike) -> Source:
    """With all but the weights, so that a config is refused before they are downloaded."""
    name, folder = os.fspath(folder_or_hub_name), Path(folder_or_hub_name).expanduser()
    on_hub = _HUB_NAME.fullmatch(name) if isinstance(folder_or_hub_name, str) else None
    if folder.is_dir():
        if (folder / _RUN_MANIFEST).exists() and not (folder / CONFIG).exists():
            raise _is_a_run(name, folder)
        source = Source(folder)
    elif on_hub and not folder.exists():
        snapshot = _download(on_hub[1], on_hub[2], [CONFIG, *COMPANION_FILES])
        source = Source(snapshot, on_hub[1], snapshot.name)
    else:
        raise InputError(
            f"{name} is not a folder. Give the one that holds {CONFIG}, or a hub name such as "
            "facebook/esm2_t6_8M_UR50D, which may end in @REVISION."
        )
    _confine(source.folder, [CONFIG, *COMPANION_FILES])
    return source


def _is_a_run(name: str, folder: Path) -> InputError:
    confine(folder, [_RUN_MANIFEST])
    settings = read_json(folder / _RUN_MANIFEST, 64_000_000).get("settings")
    model = settings.get("model.name") if isinstance(settings, dict) else None
    quoted = shlex.quote(str(folder))
    if model in [architecture.name for architecture in ARCHITECTURES]:
        return InputError(
            f"{name} is a run folder. Make a checkpoint of it first: jaxprec export {quoted} OUT"
        )
    further = (
        f"give it more steps: jaxprec train {shlex.quote(str(folder / _RUN_RECIPE))} "
        f"run_dir={quoted} train.steps=N"
        if model
        else "call `fit` again with that run_dir and more steps."
    )
    return InputError(
        f"{name} is a run of a model that has no Hugging Face form, so no other run can start "
        f"from it. Set init_from=null to start afresh. To train it further, {further}"
    )


def _confine(folder: Path, names: list[str]) -> None:
    """In the hub's cache, REPO/snapshots/REVISION holds links to REPO's blobs, or to all repos'."""
    above = [x.parent for x in folder.resolve().parents if x.name == "snapshots"]
    repos = [x for x in above if x.name.startswith("models--")][:1]
    confine(folder, names, [x / "blobs" for repo in repos for x in (repo, repo.parent)])


def _download(repository: str, revision: str | None, files: list[str]) -> Path:
    """The snapshot's folder, which is named for its commit."""
    from huggingface_hub import snapshot_download

    patterns = list(map(glob.escape, files))
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's errors, its HTTP client's and the disk's.
        name = f"{repository}@{revision}" if revision else repository
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and cannot be downloaded from the hub ({reason}). "
            "Check the name and the connection. If the model is gated, run `hf auth login`."
        ) from error
