"""What comes with a pretrained checkpoint besides its weights, and goes back out with them."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any, Protocol, Self

from flax import nnx

from jaxprec.data.tokenizer import FILES, Tokenizer, tokenizer_from
from jaxprec.errors import InputError
from jaxprec.recipe.schema import Recipe
from jaxprec.recipe.settings_files import read_json_object
from jaxprec.runs.run_folder import replace_file, writing
from jaxprec.sharding.layout import Layout
from jaxprec.sharding.trees import Tree

COMPANION_FILES = (*FILES, "chat_template.jinja", "generation_config.json")
_OPTIONS, _TENSORS, _HUB_NAME = "options.json", "carried.safetensors", "source.txt"
_POINTER = b"version https://git-lfs.github.com/spec/"
_FETCH_IT = (
    "is a Git LFS pointer, not the file that it stands for. Install Git LFS, and run "
    "`git lfs install` and `git lfs pull` in that clone."
)


def is_pointer(content: bytes) -> bool:
    """Whether it is what a clone without Git LFS leaves in place of a large file."""
    return content.startswith(_POINTER)


def refuse_pointer(path: Path) -> None:
    # Whoever reads the file reports any other trouble with it.
    with contextlib.suppress(OSError), path.open("rb") as file:
        if is_pointer(file.read(len(_POINTER))):
            raise InputError(f"{path} {_FETCH_IT}")


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Hashable, as an attribute of an NNX module must be.

    Attributes:
      options: The JSON of the config's keys that do not affect the model, such as token ids.
      files: Those of `COMPANION_FILES` that there were, by name.
      tensors: A safetensors file of the tensors that the logits do not depend on.
      hub_name: With its commit after an `@`, if the checkpoint came from the hub.
    """

    options: str = "{}"
    files: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)
    tensors: bytes = dataclasses.field(default=b"", repr=False)
    hub_name: str = ""

    @classmethod
    def beside(cls, folder: Path, options: dict[str, Any], tensors: bytes) -> Self:
        files = [folder / name for name in COMPANION_FILES if (folder / name).is_file()]
        return cls(json.dumps(options), tuple((f.name, f.read_bytes()) for f in files), tensors)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """What `write` left."""
        if not all((folder / name).is_file() for name in (_OPTIONS, _TENSORS)):
            raise InputError(f"{folder} lacks {_OPTIONS} or {_TENSORS}. Restore the run folder.")
        options = read_json_object(folder / _OPTIONS)
        found = cls.beside(folder, options, (folder / _TENSORS).read_bytes())
        if (path := folder / _HUB_NAME).is_file():
            return dataclasses.replace(found, hub_name=path.read_text("utf-8", "replace").strip())
        return found

    def write(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with writing(folder):
            folder.mkdir()
        for name, data in (
            *self.files,
            *([(_HUB_NAME, f"{self.hub_name}\n".encode())] if self.hub_name else []),
            (_TENSORS, self.tensors),
            (_OPTIONS, self.options.encode()),
        ):
            replace_file(folder / name, data)

    def tokenizer(self, source: object) -> Tokenizer:
        """`source` is what an error calls the checkpoint."""
        for name, content in self.files:
            # SentencePiece's file is never read.
            if is_pointer(content) and name != "tokenizer.model":
                raise InputError(f"The {name} of {source} {_FETCH_IT}")
        return tokenizer_from(dict(self.files), json.loads(self.options), str(source))


class Pretrained(Protocol):
    """A checkpoint that a recipe can start from."""

    def architecture_for(self, recipe: Recipe) -> dict[str, Any]:
        """The `model` section of a run that starts from it, which `read` then goes by.

        It has an embedding for each of the tokenizer's ids, and the recipe's `mtp_depth` if the
        checkpoint's predictors can serve that.
        """

    @property
    def provenance(self) -> Provenance: ...

    def read(self, model: nnx.Module, layout: Layout) -> tuple[Tree, Tree]:
        """Its values for an abstract model of that architecture, as `layout` stores them."""
