"""What is particular to protein: telling it from other data, and the baseline to beat."""

import string

import numpy as np

from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError


def check_is_protein(histogram: np.ndarray, tokenizer: Tokenizer, source: object) -> None:
    def share(letters: str) -> float:
        return float(histogram[np.unique(tokenizer.encode(letters))].sum() / histogram.sum())

    # A few peptides can be all alanine and glycine.
    if histogram.sum() >= 100 and share("ACGTUN") > 0.95:
        raise InputError(
            f"{source} looks like DNA or RNA, but the model reads protein. Translate it."
        )
    # Real proteins have almost no O or U. English is a tenth those two.
    if (usual := share("ACDEFGHIKLMNPQRSTVWYX-.")) < 0.9:
        raise InputError(
            f"{source} does not look like protein: only {usual:.0%} of it is the usual amino "
            "acids. Give a file of proteins."
        )


def residues(tokenizer: Tokenizer) -> np.ndarray:
    """Whether each token id names a residue, as X and a gap do not."""
    letters = string.ascii_letters.replace("X", "").replace("x", "")
    named = {int(tokenizer.encode(letter)[-1]) for letter in letters} - tokenizer.special_ids
    return np.isin(np.arange(tokenizer.vocab_size), list(named))


def frequency_loss(histogram: np.ndarray) -> float:
    """Nats a residue of a model that knows only how common each residue is."""
    shares = histogram[histogram > 0] / histogram.sum()
    return float(-(shares * np.log(shares)).sum())
