"""The keys of an export's `config.json` that say how training read its data."""

from collections.abc import Mapping
from typing import Any

from jaxprec.data.sequences.options import SequenceOptions

ALPHABET = "jaxprec_alphabet"
"""The run's `data.alphabet`."""
DNA_LABELS = "jaxprec_dna_labels"
"""Which bases the model was trained to predict."""
LETTER_CASE = "jaxprec_letter_case"
"""Whether the letters that it was trained on were "upper", "lower" or "both"."""
TRAINED_LENGTH = "jaxprec_trained_length"
"""The longest length that it was trained at, where RoPE's scaling promises a longer one."""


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
