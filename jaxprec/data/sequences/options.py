"""The `data` section of a recipe for sequences."""

import dataclasses
from typing import Literal, get_args

from jaxprec.data.readers.paths import Format
from jaxprec.errors import InputError, check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceOptions:
    """What to read, and how to split it into rows: a recipe's `data` section.

    Attributes:
      path: A FASTA, FASTQ, JSONL, Parquet or text file, plain or compressed; a folder or a pattern
        of them; "bundled:NAME"; or a list of those.
      eval_path: The held-out files. None holds out `eval_fraction` of `path`.
      eval_max_tokens: The most tokens to hold out, or to score of `eval_path`.
      seq_len: Tokens in a row, BOS and EOS included.
      alphabet: "dna" checks that the data is DNA and turns on the two label options. "protein"
        checks likewise, and uses ESM's tokenizer instead of bytes.
      overlap: Tokens that neighbouring training windows share. Held-out windows share none.
      pack: Whether short windows share rows, or are padded.
      mask_ambiguous: Leave every label but A, C, G and T, in either case, out of the loss.
      uppercase_labels: Score a soft-masked `a` as `A`. Inputs always keep their case.
      mask_fraction: The fraction of tokens that masked training selects.
      format: None detects it.
      field: The JSONL or Parquet field to read. None takes "text" or "sequence".
      cache_dir: Where token caches go. None means jaxprec/tokens in the user's cache folder.
    """

    path: str | tuple[str, ...]
    eval_path: str | tuple[str, ...] | None = None
    eval_fraction: float = 0.1
    eval_max_tokens: int = 10_000_000
    seq_len: int
    alphabet: Literal["dna", "protein", "text"] = "text"
    overlap: int = 0
    pack: bool = True
    mask_ambiguous: bool = True
    uppercase_labels: bool = False
    mask_fraction: float = 0.15
    format: Format | None = None
    field: str | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        for name in ("path", "eval_path"):
            if isinstance(names := getattr(self, name), list):
                object.__setattr__(self, name, tuple(names))
        check_choice("alphabet", self.alphabet, ("dna", "protein", "text"))
        if self.format is not None:
            check_choice("format", self.format, get_args(Format))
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
