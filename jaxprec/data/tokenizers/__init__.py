"""From text to token ids."""

from collections.abc import Mapping
from typing import Any

from jaxprec.data.tokenizers.bare_ids import CONFIG_KEY, BareIds
from jaxprec.data.tokenizers.base import FILES, Tokenizer
from jaxprec.data.tokenizers.characters import ByteTokenizer, ProteinTokenizer
from jaxprec.data.tokenizers.subwords import SubwordTokenizer, TokenizerFiles
from jaxprec.errors import InputError

__all__ = ["FILES", "BareIds", "ByteTokenizer", "ProteinTokenizer", "Tokenizer", "tokenizer_from"]


def tokenizer_from(files: Mapping[str, bytes], config: Mapping[str, Any], source: str) -> Tokenizer:
    """The tokenizer in a checkpoint's `files`. `config` is the model's, for its token ids."""
    try:
        if CONFIG_KEY in config and not files.keys() & FILES:
            return BareIds(**config[CONFIG_KEY])
        folder = TokenizerFiles(files, config)
        vocabulary = folder.text("vocab.txt").split()
        if {"<cls>", "<pad>", "<eos>", "<unk>", "<mask>", "L"} <= set(vocabulary):
            return ProteinTokenizer(vocabulary, [token.content for token in folder.added_tokens()])
        theirs = folder.subwords()
        ours = map(ByteTokenizer, (False, True))
        same = (by_byte for by_byte in ours if by_byte.vocabulary == theirs.get_vocab())
        return next(same, None) or SubwordTokenizer(theirs, folder)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise InputError(
            f"The tokenizer of {source} cannot be read: {error}. Copy the model's own tokenizer "
            "files into its folder."
        ) from None
