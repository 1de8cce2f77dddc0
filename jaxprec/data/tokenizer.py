"""Tokenizers: OpenGenome2's bytes, ESM's residues, and a checkpoint's subwords."""

import abc
import functools
import hashlib
import itertools
import json
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxprec.data.readers.texts import CONTEXT, Texts
from jaxprec.data.tokenizer_files import TokenizerFiles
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

# The tokenizers library takes a hundred bytes of memory for each that it is given.
_LONGEST_PIECE = 1 << 17
# Where a cut is tried: before a space, and failing that before any character.
_CUTS = re.compile(rb"(?<=\S)\s"), re.compile(rb"[^\x80-\xbf]")
_SPACES = string.whitespace.encode()
_ESM_VOCABULARY = (
    *("<cls>", "<pad>", "<eos>", "<unk>"),
    *"LAGVSERTIDPKQNFYMHWCXBUZO.-",
    *("<null_1>", "<mask>"),
)


class Tokenizer(abc.ABC):
    """Attributes:

    name: That of its vocabulary, which a run records.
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
    used_with: tuple[Any, str | None] | None = None
    """On `SequenceData.tokenizer`: its options and `letter_case`, for `save_pretrained`."""

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1)

    @property
    def digest(self) -> str:
        """Differs between tokenizers that give different ids."""
        files = [self.files.get(name, b"") for name in FILES]
        return _digest(repr([self.name, *map(_digest, files)]).encode())

    @property
    def config_options(self) -> dict[str, Any]:
        """What a model's `config.json` says of its tokenizer."""
        return {f"{role}_token_id": getattr(self, f"{role}_id") for role in ("bos", "eos", "pad")}

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, in `dtype`, with no special token added."""
        return np.frombuffer(self.encode_each([text.encode(errors="replace")])[0], self.dtype)

    def wrap(self, ids: np.ndarray) -> np.ndarray:
        """Between a BOS and an EOS, but for one that it has already, as a rendered chat does."""
        last = next((id for id in ids[:-4:-1].tolist() if id not in self._blank_ids), None)
        bos, eos = int(ids[:1].tolist() != [self.bos_id]), int(last != self.eos_id)
        wrapped = np.empty(bos + len(ids) + eos, np.int64)
        wrapped[0], wrapped[-1] = self.bos_id, self.eos_id
        wrapped[bos : bos + len(ids)] = ids
        return wrapped

    @functools.cached_property
    def _blank_ids(self) -> set[int]:
        return {id for blank in (" ", "\n", "\n\n") for id in self.encode(blank).tolist()}

    def is_seam(self, before: bytes, after: bytes) -> bool:
        """Whether the tokens of a text stay as they are when `after` follows it."""
        alone, both = self.encode_each([_whole(before), _whole(before) + _whole(after)])
        # Text further off may strip a run of spaces.
        return both.startswith(alone) and not (before.isspace() or after.isspace())

    def encode_blocks(self, blocks: Iterable[Texts]) -> Iterator[Texts]:
        """The ids that each whole document has, though a long one is encoded piece by piece."""
        before, held, longest = b"", bytearray(), _LONGEST_PIECE
        for block in _long_texts_alone(blocks):
            before = block.before or before
            if block.continues:
                held += block.texts[0]
            if opened := block.texts[block.continues :]:
                ids = [self._encode_after(before, bytes(held)), *self.encode_each(opened[:-1])]
                yield Texts([*ids, b""], continues=True)
                before, held, longest = b"", bytearray(opened[-1]), _LONGEST_PIECE
            while len(held) > longest + 2 * CONTEXT:
                if piece := self._first_piece(before, held, longest):
                    yield Texts([piece[1]], continues=True)
                    before = bytes(held[max(piece[0] - CONTEXT, 0) : piece[0]])
                    del held[: piece[0]]
                longest = _LONGEST_PIECE if piece else 2 * longest
        yield Texts([self._encode_after(before, bytes(held))], continues=True)

    def _encode_after(self, before: bytes, text: bytes) -> bytes:
        """With `before` a seam, what a tokenizer does to the start of a text is done to that."""
        alone, both = self.encode_each([_whole(before), _whole(before) + text])
        return both[len(alone) :]

    def _first_piece(self, before: bytes, text: bytearray, at: int) -> tuple[int, bytes] | None:
        """A seam soon after `at`, and the ids up to it."""
        found = (itertools.islice(cuts.finditer(text, at, at + CONTEXT), 32) for cuts in _CUTS)
        for end in (cut.start() for cut in itertools.chain(*found)):
            last = bytes(text[max(end - CONTEXT, 0) : end])
            if self.is_seam(last, bytes(text[end : end + CONTEXT])):
                ids = self._encode_after(before, bytes(text[:end]))
                (of_last,) = self.encode_each([_whole(last)])
                # Within a long run, as of digits, the tokens depend on where the run began.
                return (end, ids) if ids.endswith(of_last[len(of_last) // 8 * 4 :]) else None
        return None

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
        # Text that spells a special token is text.
        config: dict[str, Any] = {f"{role}_token": token for role, token in special.items()}
        config |= {"split_special_tokens": True, "tokenizer_class": "PreTrainedTokenizerFast"}
        self.files = {
            "tokenizer.json": theirs.to_str(pretty=True).encode(),
            "tokenizer_config.json": _json(config),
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

    def __init__(self, vocabulary: Sequence[str] = _ESM_VOCABULARY, added: Sequence[str] = ()):
        ids = {token: index for index, token in enumerate(vocabulary)}
        added = [token for token in dict.fromkeys(added) if token not in ids]
        ids |= {token: index for index, token in enumerate(added, len(vocabulary))}
        listing = "\n".join(vocabulary).encode()
        self.name, self.vocab_size = f"protein-{_digest(listing)}", max(ids.values()) + 1
        self.bos_id, self.eos_id, self.pad_id = ids["<cls>"], ids["<eos>"], ids["<pad>"]
        self.mask_id, self.unk_id = ids["<mask>"], ids["<unk>"]
        self.special_ids = frozenset(ids[t] for t in ids if re.fullmatch(r"<.+>|\[.+\]", t))
        self._ids = {bytes([byte]): self.unk_id for byte in range(256)}
        self._ids |= {t.lower().encode(): ids[t] for t in string.ascii_uppercase if t in ids}
        self._ids |= {token.encode(): index for token, index in ids.items()}
        self._stop = b"" if "*" in ids else b"*"
        self.files = {
            "vocab.txt": listing,
            "tokenizer_config.json": _json({"tokenizer_class": "EsmTokenizer"}),
            **({"added_tokens.json": _json({t: ids[t] for t in added})} if added else {}),
        }
        # The longest first, and then any one character.
        long = sorted((token for token in self._ids if len(token) > 1), key=len, reverse=True)
        self._token = re.compile(b"|".join([*map(re.escape, long), rb".[\x80-\xbf]*"]))
        self._opens_long = {token[0] for token in long}
        self._table = np.array(list(self._ids.values())[:256], self.dtype).tobytes()

    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        joined = b"".join(texts)
        if any(map(joined.__contains__, _SPACES + self._stop)):
            texts = [text.translate(None, _SPACES).removesuffix(self._stop) for text in texts]
        has_long = any(map(joined.__contains__, self._opens_long))
        if joined.isascii() and self.dtype.itemsize == 1 and not has_long:
            return [text.translate(self._table) for text in texts]
        ids = ([self._ids.get(t, self.unk_id) for t in self._token.findall(one)] for one in texts)
        return [np.array(one, self.dtype).tobytes() for one in ids]


class SubwordTokenizer(Tokenizer):
    """One with no BOS opens a document with its EOS, as GPT-2 does."""

    def __init__(self, theirs: tokenizers.Tokenizer, folder: TokenizerFiles):
        self._theirs, self.files = theirs, folder.files
        self._splits_special = bool(folder.settings.get("split_special_tokens"))
        self.name = "subword-" + _digest(folder.files[folder.vocabulary])
        self.vocab_size = max(self._theirs.get_vocab().values()) + 1
        ids, added = folder.special_ids(self._theirs), self._theirs.get_added_tokens_decoder()
        self.eos_id, self.mask_id = ids["eos"], ids.get("mask")
        self.bos_id = ids.get("bos", ids.get("cls", self.eos_id))
        self.pad_id = ids.get("pad", self.eos_id)
        self.special_ids = frozenset([*ids.values(), *(i for i in added if added[i].special)])

    def encode_each(self, texts: list[bytes]) -> list[bytes]:
        # Set here, since a worker's copy does not keep it.
        self._theirs.encode_special_tokens = self._splits_special
        strings = [text.decode() for text in texts]
        encoded = self._theirs.encode_batch_fast(strings, add_special_tokens=False)
        return [np.array(one.ids, self.dtype).tobytes() for one in encoded]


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


def _long_texts_alone(blocks: Iterable[Texts]) -> Iterator[Texts]:
    for block in filter(lambda block: block.texts, blocks):
        if len(block.texts) == 1 or max(map(len, block.texts)) <= _LONGEST_PIECE:
            yield block
        else:
            yield from (Texts([t], block.continues and not n) for n, t in enumerate(block.texts))


def _whole(text: bytes) -> bytes:
    """Without the parts of characters at its ends."""
    return text.decode(errors="ignore").encode()


def _json(values: Mapping[str, Any]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
