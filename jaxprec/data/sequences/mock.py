"""Random tokens in place of sequences, for benchmarks, audits and plans."""

import numpy as np

from jaxprec.data.dataset import Batch, Dataset


class RandomTokens(Dataset):
    """Full rows of one document each, with nothing held out."""

    fingerprint = "random"

    def __init__(self, rows: int, seq_len: int, vocab_size: int, seed: int):
        self._shape, self._vocab_size, self._seed = (rows, seq_len), vocab_size, seed

    def train_batch(self, step: int) -> Batch:
        random = np.random.default_rng([self._seed, step])
        ids, labels = random.integers(self._vocab_size, size=(2, *self._shape), dtype=np.int32)
        return {"input_ids": ids, "segment_ids": np.ones_like(ids), "labels": labels}

    def batch_shapes(self) -> Batch:
        # A view of one number, since a full-size batch is most of a gigabyte.
        rows = np.broadcast_to(np.int32(0), self._shape)
        return dict.fromkeys(["input_ids", "segment_ids", "labels"], rows)

    def describe(self) -> str:
        return "benchmark: random tokens, evenly loaded experts, no checkpoints"
