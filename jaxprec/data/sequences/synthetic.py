"""Batches for measuring speed."""

import numpy as np

from jaxprec.data.sequences.packing import Row


class RandomTokens:
    """Full rows of one document each, with nothing held out. It stands in for `SequenceData`."""

    fingerprint = "random"

    def __init__(self, rows: int, seq_len: int, vocab_size: int, seed: int):
        self._shape, self._vocab_size, self._seed = (2, rows, seq_len), vocab_size, seed

    def train_batch(self, step: int) -> Row:
        random = np.random.default_rng([self._seed, step])
        ids, labels = random.integers(self._vocab_size, size=self._shape, dtype=np.int32)
        return {"input_ids": ids, "segment_ids": np.ones_like(ids), "labels": labels}

    def eval_batches(self, limit: int | None = None) -> list[Row]:
        return []

    def describe(self) -> str:
        return "benchmark: random tokens, evenly loaded experts, no checkpoints"
