"""The `data` section of a recipe for sequences, or for a mixture of them."""

import dataclasses
import math
import re
from typing import Any, Literal, get_args

from jaxprec.data.readers.paths import Format
from jaxprec.data.tokenizers import BareIds, ByteTokenizer, ProteinTokenizer, Tokenizer
from jaxprec.data.tokenizers.named import named_tokenizer
from jaxprec.errors import InputError, check_choice

Alphabet = Literal["dna", "protein", "text"]
TokenDtype = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]
Paths = str | tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The keys that do not say where the data is. `SequenceOptions` explains them."""

    eval_fraction: float = 0.1
    eval_max_tokens: int = 10_000_000
    seq_len: int
    alphabet: Alphabet = "text"
    overlap: int = 0
    pack: bool = True
    mask_ambiguous: bool = True
    uppercase_labels: bool = False
    reverse_complement: bool = False
    mask_fraction: float = 0.15
    format: Format | None = None
    field: str | None = None
    token_dtype: TokenDtype | None = None
    tokenizer: str | None = None
    vocab_size: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    mask_id: int | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        check_choice("alphabet", self.alphabet, get_args(Alphabet))
        for name, choices in [("format", Format), ("token_dtype", TokenDtype)]:
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, get_args(choices))
        if not 0 <= self.overlap < self.seq_len - 2:
            raise InputError(
                "overlap must be 0 or more, and seq_len must exceed it by more than 2, for BOS and "
                f"EOS. But seq_len is {self.seq_len} and overlap is {self.overlap}."
            )
        for name in ("eval_fraction", "mask_fraction"):
            if not 0 < (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must lie between 0 and 1, not {value}.")
        if self.eval_max_tokens < 1:
            raise InputError(f"eval_max_tokens must be 1 or more, not {self.eval_max_tokens}.")
        if self.vocab_size is not None and (self.tokenizer is not None or self.eos_id is None):
            raise InputError(
                "vocab_size describes ids that come with no tokenizer. Give it with eos_id, the id "
                "that ends a document, or else give only tokenizer."
            )
        limit = 2**31 if self.vocab_size is None else min(self.vocab_size, 2**31)
        for role, id in self.special_ids.items():
            if not 0 <= id < limit:
                raise InputError(f"{role}_id must be 0 or more and under {limit:,}, not {id}.")

    @property
    def special_ids(self) -> dict[str, int]:
        ids = {"eos": self.eos_id, "bos": self.bos_id, "mask": self.mask_id}
        return {role: id for role, id in ids.items() if id is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceOptions(CommonOptions):
    """What to read, and how to split it into rows: a recipe's `data` section.

    Attributes:
      path: A FASTA, FASTQ, JSONL, Parquet or text file, plain or compressed; Megatron's `.bin`
        file or a `.npy` file of token ids; a folder or a pattern of them; a URL of any of those in
        object storage; "bundled:NAME"; or a list.
      eval_path: The held-out files. None holds out `eval_fraction` of `path`.
      eval_max_tokens: The most tokens to hold out, or to score of `eval_path`.
      seq_len: Tokens in a row, BOS and EOS included.
      alphabet: "dna" checks that the data is DNA and turns on the two label options. "protein"
        checks likewise, and uses ESM's tokenizer instead of bytes.
      overlap: Tokens that neighbouring training windows share. Held-out windows share none.
      pack: Whether short windows share rows, or are padded.
      mask_ambiguous: Leave every label but A, C, G and T, in either case, out of the loss.
      uppercase_labels: Score a soft-masked `a` as `A`. Inputs always keep their case.
      reverse_complement: Read half the training windows of DNA from the other strand, and the
        other half in the next epoch.
      mask_fraction: The fraction of tokens that masked training selects.
      format: None detects it.
      field: The JSONL or Parquet field to read, of text or of token ids. None takes "text" or
        "sequence", or else "input_ids", "token_ids" or "tokens".
      token_dtype: That of the ids in a `.bin` or `.npy` file that has no index and no header.
      tokenizer: A Hugging Face folder, a `tokenizer.json` or a hub name. None takes that of
        `init_from`, or else goes by `alphabet`.
      vocab_size: With `eos_id`, it stands in for the tokenizer of data that is already tokenized.
      eos_id, bos_id, mask_id: The special ids that go with `vocab_size` or `tokenizer`.
      cache_dir: Where token caches go. None means jaxprec/tokens in the user's cache folder.
    """

    path: Paths
    eval_path: Paths | None = None

    def __post_init__(self) -> None:
        for name in ("path", "eval_path"):
            if isinstance(names := getattr(self, name), list):
                object.__setattr__(self, name, tuple(names))
        super().__post_init__()
        if self.reverse_complement and self.alphabet != "dna":
            raise InputError(
                f"reverse_complement is for DNA, but alphabet is {self.alphabet}. Set that to dna."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """One source of a mixture. Its keys are `SequenceOptions`' own; None takes the mixture's.

    Attributes:
      weight: Over the sum of all, its share of the rows. `{0: 1, 5000: 3}` is 1 for 5,000 steps
        and 3 after them. Before its first entry it is 0.
    """

    path: Paths
    weight: float | dict[int, float] = 1.0
    eval_path: Paths | None = None
    eval_fraction: float | None = None
    eval_max_tokens: int | None = None
    alphabet: Alphabet | None = None
    overlap: int | None = None
    pack: bool | None = None
    reverse_complement: bool | None = None
    format: Format | None = None
    field: str | None = None
    token_dtype: TokenDtype | None = None

    def __post_init__(self) -> None:
        if not all(step >= 0 and 0 <= weight < math.inf for step, weight in self.weights.items()):
            raise InputError(f"A weight and its step must be 0 or more, not {self.weight}.")

    @property
    def weights(self) -> dict[int, float]:
        return self.weight if isinstance(self.weight, dict) else {0: self.weight}

    def weight_after(self, step: int) -> float:
        return self.weights.get(max((at for at in self.weights if at <= step), default=-1), 0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureOptions(CommonOptions):
    """The keys of `SequenceOptions`, with `sources` in place of `path` and `eval_path`.

    Attributes:
      sources: By name. None takes out one that a recipe inherits.
    """

    sources: dict[str, Source | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.by_name:
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"A source's name is letters, digits, - and _, not {name!r}.")
            self.of_source(name)
        for step, weights in self.schedule.items():
            if not any(weights):
                raise InputError(
                    f"No source has a weight above 0 from step {step}. Give one a weight."
                )

    @property
    def by_name(self) -> dict[str, Source]:
        """In order of name, so that the order in which a recipe lists them changes nothing."""
        sources: list[tuple[str, Any]] = sorted(self.sources.items())
        return {name: Source(**x) if isinstance(x, dict) else x for name, x in sources if x}

    @property
    def schedule(self) -> dict[int, list[float]]:
        """The weights after each step at which one changes."""
        sources = self.by_name.values()
        steps = sorted({0}.union(*(source.weights for source in sources)))
        return {step: [source.weight_after(step) for source in sources] for step in steps}

    def of_source(self, name: str) -> SequenceOptions:
        keys = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(CommonOptions)
        }
        own = vars(self.by_name[name]).items()
        return SequenceOptions(**keys | {k: x for k, x in own if x is not None and k != "weight"})


def default_tokenizer(alphabet: str) -> Tokenizer:
    return ProteinTokenizer() if alphabet == "protein" else ByteTokenizer()


def choose_tokenizer(options: CommonOptions, given: Tokenizer | None, masked: bool) -> Tokenizer:
    """`given` is a checkpoint's, which the options may repeat but not contradict."""
    ids, size = options.special_ids, options.vocab_size
    if options.tokenizer is not None:
        named = named_tokenizer(options.tokenizer, ids)
    elif size is not None and given is None:
        named = BareIds(size, ids["eos"], options.bos_id, options.mask_id)
    else:
        named = given or default_tokenizer(options.alphabet)
    chosen = given or named
    if masked and isinstance(chosen, ByteTokenizer):
        chosen = ByteTokenizer(masked=True)
    if named.name != chosen.name or (size or chosen.vocab_size) < chosen.vocab_size:
        raise InputError(
            "The model has a tokenizer of its own, which data.tokenizer or data.vocab_size "
            "contradicts. Set those to null, and give data in the model's tokens."
        )
    for role, id in ids.items():
        if id != (own := getattr(chosen, f"{role}_id")):
            raise InputError(
                f"data.{role}_id is {id}, but the tokenizer's is {own}. Set it to null. For ids "
                "that come with no tokenizer, set data.vocab_size too."
            )
    return chosen
