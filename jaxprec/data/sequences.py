"""Batches for next-token or masked training, from files."""

import functools
from collections.abc import Callable, Sequence

import grain
import numpy as np

from jaxprec.data.masking import Masker
from jaxprec.data.packing import Row, Share, own_rows
from jaxprec.data.prepared import Prepared
from jaxprec.data.sequence_options import SequenceOptions
from jaxprec.data.tokenizer import ByteTokenizer, ProteinTokenizer, Tokenizer
from jaxprec.errors import InputError


def default_tokenizer(alphabet: str) -> Tokenizer:
    return ProteinTokenizer() if alphabet == "protein" else ByteTokenizer()


class SequenceData:
    """Training and held-out batches of `input_ids`, `segment_ids` and `labels`.

    Each is an int32 array of shape [batch_size, seq_len]. Labels are already shifted, and are
    negative where there is nothing to predict.

    Args:
      tokenizer: From `jaxprec.models.load_tokenizer`. None goes by `options.alphabet`.
      masked: Hide some tokens and label those, for `MaskedLM`. No window is cut between rows.
      share: `(jax.process_index(), jax.process_count())` reads only this process's rows.
    """

    def __init__(
        self,
        options: SequenceOptions,
        *,
        batch_size: int,
        seed: int = 0,
        tokenizer: Tokenizer | None = None,
        masked: bool = False,
        share: Share = (0, 1),
    ):
        if batch_size < 1:
            raise InputError(f"batch_size must be 1 or more, not {batch_size}.")
        self._batch_size, self._seed = batch_size, seed
        self._share, self._own = share, own_rows(batch_size, share)
        self._tokenizer = tokenizer or default_tokenizer(options.alphabet)
        self._mask = Masker(self._tokenizer, options.mask_fraction) if masked else None
        self._prepared = Prepared(options, self._tokenizer, masked=masked)
        # Of indices: grain would measure the size of every row that passed through it.
        self._order = grain.MapDataset.range(len(self._prepared.train)).shuffle(seed).repeat()

    @property
    def tokenizer(self) -> Tokenizer:
        """For `jaxprec.models.save_pretrained`."""
        return self._tokenizer

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.vocab_size

    @property
    def fingerprint(self) -> str:
        """A hash of the documents of `options.path`."""
        return self._prepared.corpus.fingerprint

    def train_batch(self, step: int) -> Row:
        """The batch for `step`, from 0: a pure function of it and the seed."""
        batch = self._batch(lambda index: self._prepared.train[self._order[index]], step)
        return self._mask(batch, [self._seed, step], self._share) if self._mask else batch

    def eval_batches(self, limit: int | None = None) -> Sequence[Row]:
        """Every held-out token once, or else `limit` batches of rows spread evenly over them."""
        rows = self._prepared.held_out
        count = len(rows) if limit is None else min(len(rows), limit * self._batch_size)

        def row(index: int) -> Row:
            if index >= count:
                return rows.blank()
            index = index * len(rows) // count
            return self._mask(rows[index], [index]) if self._mask else rows[index]

        batches = grain.MapDataset.range(-(-count // self._batch_size))
        return batches.map(functools.partial(self._batch, row))

    def _batch(self, row: Callable[[int], Row], number: int) -> Row:
        indices = range(number * self._batch_size, (number + 1) * self._batch_size)[self._own]
        rows = [row(index) for index in indices]
        return {name: np.stack([own[name] for own in rows]) for name in rows[0]}

    def describe(self) -> str:
        return self._prepared.describe()
