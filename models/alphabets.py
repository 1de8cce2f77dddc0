"""Reading a sequence as a model's training did, from what its export records."""

import string
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxprec.data import SequenceOptions
from jaxprec.data.sequences import dna
from jaxprec.data.sequences.packing import IGNORED
from jaxprec.data.tokenizer import ByteTokenizer, ProteinTokenizer, Tokenizer

ALPHABET = "jaxprec_alphabet"
"""The key in `config.json` for the run's `data.alphabet`."""
DNA_LABELS = "jaxprec_dna_labels"
"""For which bases the model was trained to predict."""
LETTER_CASE = "jaxprec_letter_case"
"""For whether the letters that it was trained on were "upper", "lower" or "both"."""
TRAINED_LENGTH = "jaxprec_trained_length"
"""For the longest length that it was trained at, where RoPE's scaling promises a longer one."""

_WITHOUT_GAPS = str.maketrans("", "", "-.")
# X is a masked base, and OpenGenome2 joins contigs with @ and #.
_UNKNOWN_BASES = b"NX@#"
_AMBIGUITY_CODES = b"RYSWKMBDHV"


def trained_length(config: Mapping[str, Any]) -> int:
    """0 if `config.json` does not say."""
    lengths = (config.get(key) for key in (TRAINED_LENGTH, "max_position_embeddings"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), 0)


def record_training(
    config: Mapping[str, Any], data: SequenceOptions, case: str | None, scaled_length: int
) -> dict[str, Any]:
    """A model's `config.json` after it has been trained, or trained further, on such data.

    `scaled_length` is what its RoPE scaling promises. transformers checks the one by the other.
    """
    config, trained = dict(config), max(trained_length(config), data.seq_len)
    longest = max(config.get("max_position_embeddings") or scaled_length, trained)
    config |= {"max_position_embeddings": longest, ALPHABET: data.alphabet}
    config.pop(TRAINED_LENGTH, None)
    if trained < longest:
        config[TRAINED_LENGTH] = trained
    earlier_case = config.pop(LETTER_CASE, None)
    if case is not None:
        config[LETTER_CASE] = case if earlier_case in (None, case) else "both"
    config.pop(DNA_LABELS, None)
    if data.alphabet == "dna":
        labels = {"mask_ambiguous": data.mask_ambiguous, "uppercase": data.uppercase_labels}
        config[DNA_LABELS] = labels
    return config


class Unscorable(Exception):
    """A sequence is not of the kind that the model reads. The message says how."""


class Alphabet:
    """Attributes:

    name: "dna", "protein" or "text".
    case: The only one that the model knows, "upper" or "lower"; "both"; or None if unrecorded.
    label_of: The label that each token id is scored as. A negative one is left out.

    Args:
      options: The keys of the model's `config.json`.
      vocab_size: The model's, which a tokenizer can exceed.
    """

    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any], vocab_size: int):
        self.tokenizer = tokenizer
        labels, has_bytes = options.get(DNA_LABELS), isinstance(tokenizer, ByteTokenizer)
        self.case = options.get(LETTER_CASE) if has_bytes else "both"
        ids = np.arange(tokenizer.vocab_size)
        self._is_known = (ids < vocab_size) & ~np.isin(ids, list(tokenizer.special_ids))
        self.label_of = ids
        if has_bytes and isinstance(labels, dict):
            self.name = "dna"
            kinds = {name: bool(labels.get(name)) for name in ("mask_ambiguous", "uppercase")}
            self.label_of = dna.label_table(**kinds)
        elif isinstance(tokenizer, ProteinTokenizer) or options.get(ALPHABET) == "protein":
            self.name = "protein"
        else:
            self.name = "text"
        self.label_of = np.where(self._is_known, self.label_of, IGNORED)

    def encode(self, sequence: str) -> np.ndarray:
        """Raises `Unscorable` rather than give ids that stand for other letters."""
        if self.name != "text":
            # A gap belongs to an alignment, not to the molecule.
            sequence = sequence.translate(_WITHOUT_GAPS)
            (_check_dna if self.name == "dna" else _check_protein)(sequence.encode().upper())
        if self.case in ("upper", "lower"):
            sequence = sequence.upper() if self.case == "upper" else sequence.lower()
        ids = self.tokenizer.encode(sequence)
        if not (known := self._is_known[ids]).all():
            raise Unscorable(f"has a letter that the model lacks, at token {known.argmin() + 1:,}")
        return ids


def _check_dna(letters: bytes) -> None:
    others = letters.translate(None, b"ACGT" + _UNKNOWN_BASES)
    if not others:
        return
    if strays := others.translate(None, _AMBIGUITY_CODES):
        if not strays.strip(b"U"):
            raise Unscorable("looks like RNA, but the model reads DNA. Replace U with T")
        raise Unscorable(f"does not look like DNA: it has {chr(strays.strip(b'U')[0])!r}")
    # Fifteen of the twenty amino acids share a letter with a base or an ambiguity code.
    if len(others) >= 0.4 * len(letters.translate(None, _UNKNOWN_BASES)):
        raise Unscorable("does not look like DNA: too little of it is A, C, G or T")


def _check_protein(letters: bytes) -> None:
    bases = len(letters) - len(letters.translate(None, b"ACGTUN"))
    # A peptide can be all alanine and glycine, but hardly those two, cysteine and threonine.
    has_all = all(any(base in letters for base in kind) for kind in (b"A", b"C", b"G", b"TU"))
    if len(letters) >= (10 if has_all else 100) and bases > 0.95 * len(letters):
        raise Unscorable("looks like DNA or RNA, but the model reads protein. Translate it")
    if strays := letters.removesuffix(b"*").translate(None, string.ascii_uppercase.encode()):
        stray = "a stop codon before its end" if b"*" in strays else repr(chr(strays[0]))
        raise Unscorable(f"is not one protein: it has {stray}")
    # Real proteins have almost no O or U. English is a tenth those two.
    if len(letters) >= 100 and len(letters.translate(None, b"BJOUZ")) < 0.9 * len(letters):
        raise Unscorable("does not look like protein: too little of it is the usual amino acids")
