"""From text to token ids."""

from collections.abc import Mapping
from typing import Any

from jaxprec.data.tokenizers.base import FILES, Tokenizer
from jaxprec.data.tokenizers.characters import ByteTokenizer, ProteinTokenizer
from jaxprec.data.tokenizers.subwords import SubwordTokenizer, TokenizerFiles
from jaxprec.errors import InputError

__all__ = ["FILES", "ByteTokenizer", "ProteinTokenizer", "Tokenizer", "tokenizer_from"]


def tokenizer_from(files: Mapping[str, bytes], config: Mapping[str, Any], source: str) -> Tokenizer:
    """The tokenizer in a checkpoint's `files`. `config` is the model's, for its token ids."""
    try:
        folder = TokenizerFiles(files, config)
        vocabulary = folder.text("vocab.txt").split()
        if {"<cls>", "<pad>", "<eos>", "<unk>", "<mask>", "L"} <= set(vocabulary):
            return ProteinTokenizer(vocabulary, [token.content for token in folder.added_tokens()])
        theirs, by_byte = folder.subwords(), ByteTokenizer()
        is_ours = theirs.get_vocab() == by_byte.vocabulary
        return by_byte if is_ours else SubwordTokenizer(theirs, folder)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise InputError(
            f"The tokenizer of {source} cannot be read: {error}. Copy the model's own tokenizer "
            "files into its folder."
        ) from None
