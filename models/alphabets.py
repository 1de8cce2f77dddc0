"""To be deleted once `cli/score.py` calls `inference.score_file`."""

from jaxprec.inference.alphabet import Alphabet
from jaxprec.models.hf.training_keys import trained_length

__all__ = ["Alphabet", "trained_length"]
