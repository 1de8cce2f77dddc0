"""Which tokens of a file to score, and as what."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxprec.data import dna, protein
from jaxprec.data.documents import read_records
from jaxprec.data.packing import IGNORED
from jaxprec.data.tokenizer import ProteinTokenizer, Tokenizer

_SAMPLE = 1_000_000


def scoring_labels(
    files: list[Path], tokenizer: Tokenizer, dna_labels: Mapping[str, bool] | None
) -> np.ndarray:
    """Each token id's label, as in training. Refuses a file of the wrong kind of sequence.

    `dna_labels` are the options of `dna.label_table`, for a model that was trained on DNA.
    """
    for path in files:
        if not (histogram := _sample(path, tokenizer)).any():
            continue
        if dna_labels is not None:
            dna.check_is_dna(histogram, path, "Score it with a model of that kind of sequence.")
        elif isinstance(tokenizer, ProteinTokenizer):
            protein.check_is_protein(histogram, tokenizer, path)
    if dna_labels is not None:
        options = {name: bool(dna_labels.get(name)) for name in ("mask_ambiguous", "uppercase")}
        return dna.label_table(**options)
    ids = np.arange(tokenizer.vocab_size)
    return np.where(np.isin(ids, list(tokenizer.special_ids)), IGNORED, ids)


def _sample(path: Path, tokenizer: Tokenizer) -> np.ndarray:
    histogram, left = np.zeros(tokenizer.vocab_size, np.int64), _SAMPLE
    for record in read_records([path]):
        # A human chromosome can open with ten million Ns.
        letters = (record.sequence.lstrip("Nn") or record.sequence)[:left]
        np.add.at(histogram, tokenizer.encode(letters), 1)
        if not (left := left - len(letters)):
            break
    return histogram
