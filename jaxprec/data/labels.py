"""Which tokens of a file to score, and as what."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxprec.data import dna, protein
from jaxprec.data.fasta import read_fasta
from jaxprec.data.packing import IGNORED
from jaxprec.data.tokenizer import ProteinTokenizer, Tokenizer

_SAMPLE = 1_000_000


def scoring_labels(
    fasta: Path, tokenizer: Tokenizer, dna_labels: Mapping[str, bool] | None
) -> np.ndarray:
    """Each token id's label, as in training. Refuses a file of the wrong kind of sequence.

    `dna_labels` are the options of `dna.label_table`, for a model that was trained on DNA.
    """
    histogram = np.zeros(tokenizer.vocab_size, np.int64)
    for record in read_fasta(fasta):
        ids = tokenizer.encode(record.sequence[:_SAMPLE])
        np.add.at(histogram, ids, 1)
        if histogram.sum() >= _SAMPLE:
            break
    if dna_labels is not None:
        if histogram.any():
            dna.check_is_dna(histogram, fasta, "Score it with a model of that kind of sequence.")
        options = {name: bool(dna_labels.get(name)) for name in ("mask_ambiguous", "uppercase")}
        return dna.label_table(**options)
    if isinstance(tokenizer, ProteinTokenizer) and histogram.any():
        protein.check_is_protein(histogram, tokenizer, fasta)
    ids = np.arange(tokenizer.vocab_size)
    return np.where(np.isin(ids, list(tokenizer.special_ids)), IGNORED, ids)
