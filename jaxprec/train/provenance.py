"""What comes with a pretrained checkpoint besides its weights, and goes back out with them."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any, Protocol, Self

from flax import nnx

from jaxprec.data.tokenizer import FILES, Tokenizer, tokenizer_from
from jaxprec.errors import InputError
from jaxprec.train.layout import Layout
from jaxprec.train.run_folder import replace_file, writing
from jaxprec.train.settings_files import read_json_object
from jaxprec.train.state import Tree

COMPANION_FILES = (*FILES, "chat_template.jinja", "generation_config.json")
_OPTIONS, _TENSORS = "options.json", "carried.safetensors"


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Hashable, as an attribute of an NNX module must be.

    Attributes:
      options: The JSON of the config's keys that do not affect the model, such as token ids.
      files: Those of `COMPANION_FILES` that there were, by name.
      tensors: A safetensors file of the tensors that the logits do not depend on.
    """

    options: str = "{}"
    files: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)
    tensors: bytes = dataclasses.field(default=b"", repr=False)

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
        return cls.beside(folder, options, (folder / _TENSORS).read_bytes())

    def write(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with writing(folder):
            folder.mkdir()
        for name, data in (
            *self.files,
            (_TENSORS, self.tensors),
            (_OPTIONS, self.options.encode()),
        ):
            replace_file(folder / name, data)

    def tokenizer(self, source: object) -> Tokenizer:
        """`source` is what an error calls the checkpoint."""
        return tokenizer_from(dict(self.files), json.loads(self.options), str(source))


class Pretrained(Protocol):
    """A checkpoint that a recipe can start from."""

    @property
    def model_section(self) -> dict[str, Any]:
        """Its architecture, as a recipe would give it."""

    @property
    def provenance(self) -> Provenance: ...

    def read(self, model: nnx.Module, layout: Layout) -> tuple[Tree, Tree]:
        """Its values for an abstract model of that architecture, as `layout` stores them."""
