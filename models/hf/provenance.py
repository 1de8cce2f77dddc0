"""What comes with a pretrained checkpoint besides its weights, and goes back out with them."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

from jaxprec.data.tokenizers import FILES, Tokenizer, tokenizer_from
from jaxprec.files import refuse_lfs_pointer

COMPANION_FILES = (*FILES, "chat_template.jinja", "generation_config.json")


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

    def tokenizer(self, source: object) -> Tokenizer:
        """`source` is what an error calls the checkpoint."""
        for name, content in self.files:
            # SentencePiece's file is never read.
            if name != "tokenizer.model":
                refuse_lfs_pointer(content, f"The {name} of {source}")
        return tokenizer_from(dict(self.files), json.loads(self.options), str(source))
