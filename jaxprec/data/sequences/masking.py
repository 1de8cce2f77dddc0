"""Masked-language-model inputs and labels."""

from collections.abc import Sequence

import numpy as np

from jaxprec.data.dataset import Batch, Shard
from jaxprec.data.sequences.packing import IGNORED
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError


class Masker:
    """Selects `fraction` of the ordinary tokens: 80% are masked, 10% replaced and 10% kept.

    It passes over those that are no next-token label, as what is shared with held-out data is not.
    """

    def __init__(self, tokenizer: Tokenizer, fraction: float, alphabet: str = "text"):
        if tokenizer.mask_id is None:
            raise InputError(
                "Masked training needs a tokenizer with a mask token, and this one has none. "
                "Set data.mask_id, or use another tokenizer."
            )
        self._mask_id, self._fraction = tokenizer.mask_id, fraction
        self._is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), list(tokenizer.special_ids))
        self._is_dna = alphabet == "dna"
        self._letters = np.array([*b"ACGT"]) if self._is_dna else self._is_ordinary.nonzero()[0]

    def __call__(self, rows: Batch, seed: Sequence[int], shard: Shard = (0, 1)) -> Batch:
        """A process's shard of a batch gets the masks that it would get within the whole."""
        # RandomState's streams are the ones that NumPy promises never to change.
        ids, random = rows["input_ids"], np.random.RandomState(seed)
        own, whole = shard[0], (shard[1], *ids.shape)
        selected = self._is_ordinary.take(ids) & (random.random_sample(whole)[own] < self._fraction)
        selected &= (labels := np.roll(rows["labels"], 1, axis=-1)) != IGNORED
        fate = random.random_sample(whole)[own][selected]
        others = random.choice(self._letters, whole)[own][selected]
        if self._is_dna:
            # In the case of the base that it replaces, or it would stand out among repeats.
            others |= ids[selected] & 0x20
        inputs, labels = ids.copy(), np.where(selected, labels, np.int32(IGNORED))
        replaced = np.where(fate < 0.8, self._mask_id, others)
        inputs[selected] = np.where(fate < 0.9, replaced, ids[selected])
        return rows | {"input_ids": inputs, "labels": labels}
