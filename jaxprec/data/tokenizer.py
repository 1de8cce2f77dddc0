"""Tokenizers: OpenGenome2's bytes, ESM's residues, and any `tokenizer.json`."""

import abc
import hashlib
import json
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxprec.data.texts import Texts, cut_evenly
from jaxprec.errors import InputError

FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
"""What a tokenizer may be made of in a Hugging Face folder."""

_SPACES = string.whitespace.encode()
_ESM_VOCABULARY = (
    *("<cls>", "<pad>", "<eos>", "<unk>"),
    *"LAGVSERTIDPKQNFYMHWCXBUZO.-",
    *("<null_1>", "<mask>"),
)


class Tokenizer(abc.ABC):
    """Attributes:

    name: Differs between tokenizers that give different ids.
    special_ids: Those that stand for no text.
    files: This tokenizer as transformers reads it.
    """

    name: str
    vocab_size: int
    bos_id: int
    eos_id: int
    pad_id: int
    mask_id: int | None = None
    special_ids: frozenset[int]
    files: Mapping[str, bytes]

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1)

    @property
    def config_options(self) -> dict[str, Any]:
        """What a model's `config.json` says of its tokenizer."""
        return {f"{role}_token_id": getattr(self, f"{role}_id") for role in ("bos", "eos", "pad")}

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, in `dtype`, with no special token added."""
        return np.frombuffer(self.encode_each([text.encode(errors="replace")])[0], self.dtype)

    def encode_blocks(self, blocks: Iterable[Texts]) -> Iterator[Texts]:
        for block in cut_evenly(blocks):
            yield Texts(self.encode_each(block.texts), block.continues)

    @abc.abstractmethod
    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        """As `encode`, from UTF-8 to the ids' bytes: an array for each short read would be slow."""


class ByteTokenizer(Tokenizer):
    """Each UTF-8 byte is its own id. The first four ids are special, so those bytes are unknown."""

    name = "bytes"
    vocab_size = 256
    eos_id, pad_id, bos_id = range(3)
    special_ids = frozenset(range(4))

    _IDS = bytes([3] * 4 + list(range(4, 256)))

    def __init__(self) -> None:
        special = {"eos": "<EOS>", "pad": "<PAD>", "bos": "<BOS>", "unk": "<UNK>"}
        tokens = [*special.values(), *(f"<0x{byte:02X}>" for byte in range(4, 256))]
        self.vocabulary = {token: index for index, token in enumerate(tokens)}
        model = tokenizers.models.BPE(self.vocabulary, [], unk_token="<UNK>", byte_fallback=True)
        theirs, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
        theirs.add_special_tokens(list(special.values()))
        theirs.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        theirs.post_processor = tokenizers.processors.TemplateProcessing(
            "<BOS> $A", special_tokens=[("<BOS>", self.bos_id)]
        )
        config = {f"{role}_token": token for role, token in special.items()}
        self.files = {
            "tokenizer.json": theirs.to_str(pretty=True).encode(),
            "tokenizer_config.json": _json(config, tokenizer_class="PreTrainedTokenizerFast"),
        }

    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        return [text.translate(self._IDS) for text in texts]

    def encode_blocks(self, blocks: Iterable[Texts]) -> Iterator[Texts]:
        """Where a document is cut changes no id, and most text is its own ids."""
        for block in blocks:
            lowest = np.frombuffer(block.joined, np.uint8).min(initial=255)
            is_clean = lowest not in self.special_ids
            yield block if is_clean else Texts(self.encode_each(block.texts), block.continues)


class ProteinTokenizer(Tokenizer):
    """ESM's: an id for each letter, in either case. Spaces and a final `*` (stop) are dropped."""

    def __init__(self, vocabulary: Sequence[str] = _ESM_VOCABULARY):
        ids = {token: index for index, token in enumerate(vocabulary)}
        listing = "\n".join(vocabulary).encode()
        self.name, self.vocab_size = f"protein-{_digest(listing)}", len(vocabulary)
        self.bos_id, self.eos_id, self.pad_id = ids["<cls>"], ids["<eos>"], ids["<pad>"]
        self.mask_id, self.unk_id = ids["<mask>"], ids["<unk>"]
        self.special_ids = frozenset(index for token, index in ids.items() if len(token) > 1)
        letters = map(chr, bytes(range(256)).upper())
        self._ids = np.array([ids.get(letter, self.unk_id) for letter in letters], self.dtype)
        config = _json({}, tokenizer_class="EsmTokenizer")
        self.files = {"vocab.txt": listing, "tokenizer_config.json": config}

    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        if not all(map(bytes.isascii, texts)):
            texts = [text.decode().encode("ascii", "replace") for text in texts]
        if any(map(b"".join(texts).__contains__, _SPACES + b"*")):
            texts = [text.translate(None, _SPACES).removesuffix(b"*") for text in texts]
        if self._ids.itemsize > 1:
            return [self._ids[np.frombuffer(text, np.uint8)].tobytes() for text in texts]
        table = self._ids.tobytes()
        return [text.translate(table) for text in texts]


class SubwordTokenizer(Tokenizer):
    """A `tokenizer.json`. One with no BOS opens a document with its EOS, as GPT-2 does."""

    def __init__(
        self, theirs: tokenizers.Tokenizer, ids: Mapping[str, int], files: Mapping[str, bytes]
    ):
        theirs.no_padding()
        theirs.no_truncation()
        self._theirs, self.files = theirs, files
        self.name = f"subword-{_digest(files['tokenizer.json'])}"
        self.vocab_size = max(theirs.get_vocab().values()) + 1
        self.eos_id, self.mask_id = ids["eos"], ids.get("mask")
        self.bos_id = ids.get("bos", ids.get("cls", self.eos_id))
        self.pad_id = ids.get("pad", self.eos_id)
        added = theirs.get_added_tokens_decoder()
        self.special_ids = frozenset([*ids.values(), *(i for i in added if added[i].special)])

    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        strings = [text.decode() for text in texts]
        encoded = self._theirs.encode_batch_fast(strings, add_special_tokens=False)
        return [np.array(one.ids, self.dtype).tobytes() for one in encoded]


def tokenizer_from(files: Mapping[str, bytes], config: Mapping[str, Any], source: str) -> Tokenizer:
    """The tokenizer in a checkpoint's `files`. `config` is the model's, for its token ids."""
    try:
        texts = {n: data.decode("utf-8-sig") for n, data in files.items() if n != "tokenizer.model"}
        if {"<cls>", "<pad>", "<eos>", "<unk>", "<mask>", "L"} <= set(
            vocabulary := texts.get("vocab.txt", "").split()
        ):
            return ProteinTokenizer(vocabulary)
        if "tokenizer.json" not in files:
            raise ValueError("it has neither a tokenizer.json nor ESM's vocab.txt")
        theirs = tokenizers.Tokenizer.from_str(texts["tokenizer.json"])
        if theirs.get_vocab() == (by_byte := ByteTokenizer()).vocabulary:
            return by_byte
        return SubwordTokenizer(theirs, _special_ids(theirs, texts, config), files)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise InputError(
            f"The tokenizer of {source} cannot be read: {error}. Copy the model's own tokenizer "
            "files into its folder."
        ) from None


def _special_ids(
    theirs: tokenizers.Tokenizer, texts: Mapping[str, str], config: Mapping[str, Any]
) -> dict[str, int]:
    named: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        named |= {key: value for key, value in json.loads(texts.get(name, "{}")).items() if value}
    ids = {}
    for role in ("bos", "cls", "eos", "pad", "mask"):
        token, number = named.get(f"{role}_token"), config.get(f"{role}_token_id")
        if token is not None:
            number = theirs.token_to_id(token["content"] if isinstance(token, dict) else token)
        number = number[0] if isinstance(number, list) else number
        if number is not None and number >= 0:
            ids[role] = number
    if "eos" not in ids:
        raise ValueError("neither its tokenizer_config.json nor config.json names an EOS token")
    return ids


def _json(values: dict[str, str], **more: str) -> bytes:
    return (json.dumps(values | more, indent=2) + "\n").encode()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
