"""For data that is already tokenized, when the tokenizer that did it is not at hand."""

from typing import Any

from jaxprec.data.tokenizers.base import Tokenizer
from jaxprec.errors import InputError

CONFIG_KEY = "jaxprec_token_ids"
"""In an export's `config.json`: the arguments of its `BareIds`."""


class BareIds(Tokenizer):
    """A vocabulary's size and its special ids. With no BOS, a document opens with the EOS."""

    def __init__(
        self, vocab_size: int, eos_id: int, bos_id: int | None = None, mask_id: int | None = None
    ):
        self.vocab_size, self.eos_id, self.pad_id = vocab_size, eos_id, eos_id
        self.bos_id, self.mask_id = eos_id if bos_id is None else bos_id, mask_id
        self.special_ids = frozenset({self.bos_id, eos_id, eos_id if mask_id is None else mask_id})
        self.name, self.files = "-".join(["ids", *map(str, self._arguments.values())]), {}
        self.spaces = self._blank_ids = set()

    @property
    def _arguments(self) -> dict[str, int]:
        names = ("vocab_size", "eos_id", "bos_id", "mask_id")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def config_options(self) -> dict[str, Any]:
        return super().config_options | {CONFIG_KEY: self._arguments}

    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        raise InputError(
            "Text needs a tokenizer, and data.vocab_size and data.eos_id describe only ids. Set "
            "data.tokenizer in their place, or give token ids: data.field names their column."
        )
