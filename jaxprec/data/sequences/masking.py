"""Masked-language-model inputs and labels."""

from collections.abc import Sequence

import numpy as np

from jaxprec.data.sequences.packing import IGNORED, Row, Share
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError


class Masker:
    """Selects `fraction` of the ordinary tokens: 80% are masked, 10% replaced and 10% kept.

    It passes over those that are no next-token label, as what is shared with held-out data is not.
    """

    def __init__(self, tokenizer: Tokenizer, fraction: float):
        if tokenizer.mask_id is None:
            raise InputError(
                "Masked training needs a tokenizer with a mask token, and this one has none. "
                "Set data.alphabet=protein."
            )
        self._mask_id, self._fraction = tokenizer.mask_id, fraction
        self._is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), list(tokenizer.special_ids))

    def __call__(self, rows: Row, seed: Sequence[int], share: Share = (0, 1)) -> Row:
        """A share of a batch gets the masks that it would get within the whole."""
        # RandomState's streams are the ones that NumPy promises never to change.
        ids, random = rows["input_ids"], np.random.RandomState(seed)
        own, whole = share[0], (share[1], *ids.shape)
        selected = self._is_ordinary[ids] & (random.random_sample(whole)[own] < self._fraction)
        selected &= np.roll(rows["labels"] != IGNORED, 1, axis=-1)
        fate = random.random_sample(whole)[own]
        others = random.choice(self._is_ordinary.nonzero()[0], whole)[own]
        corrupted = np.select([fate < 0.8, fate < 0.9], [self._mask_id, others], ids)
        return rows | {
            "input_ids": np.where(selected, corrupted, ids).astype(np.int32),
            "labels": np.where(selected, ids, IGNORED).astype(np.int32),
        }
