"""Every token of some files once, for `jaxprec eval`. Nothing is held out or shuffled by a seed."""

from collections.abc import Sequence

import grain
import numpy as np

from jaxprec.data.cache import store
from jaxprec.data.dataset import Batch, Shard, own_rows
from jaxprec.data.sequences import alphabets
from jaxprec.data.sequences.masking import Masker
from jaxprec.data.sequences.options import SequenceOptions
from jaxprec.data.sequences.packing import PackedRows, Packing, write_tables
from jaxprec.data.sequences.prepared import load_tokens
from jaxprec.data.tokenizers import Tokenizer
from jaxprec.errors import InputError


class WholeSequences:
    """Training's windows, in rows that cut none, so that a loss does not depend on the packing.

    Args:
      unit: If every document is short, rows shrink to a multiple of this.

    Attributes:
      documents: How many there are.
      seq_len: Of a row.
    """

    def __init__(self, options: SequenceOptions, tokenizer: Tokenizer, *, masked: bool, unit: int):
        if options.overlap:
            raise InputError(
                f"data.overlap is {options.overlap}, which would count some tokens twice. "
                "Leave it out."
            )
        alphabets.check_tokenizer(options.alphabet, tokenizer)
        self._mask = Masker(tokenizer, options.mask_fraction, options.alphabet) if masked else None
        self._corpus = corpus = load_tokens(options.path, options, tokenizer)
        longest = max(int(block.lengths.max()) for block in corpus.documents())
        self.documents = corpus.count
        self.seq_len = min(options.seq_len, -(-(longest + 2) // unit) * unit)
        packing = Packing(self.seq_len, 0, "whole" if options.pack else "pad")
        stem = corpus.stem("rows-whole", packing)
        ranges = ((block.starts, block.lengths) for block in corpus.documents())
        store.cached(stem, lambda: write_tables(stem, ranges, packing))
        labels = np.arange(tokenizer.vocab_size)
        if options.alphabet == "dna":
            labels = alphabets.dna_labels(options.mask_ambiguous, options.uppercase_labels)
        self._rows = PackedRows(stem, corpus.tokens, packing, tokenizer, labels, None, corpus.map)

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self, batch_size: int, share: Shard = (0, 1)) -> Sequence[Batch]:
        """A row's masks are the same at any batch size."""
        own = own_rows(batch_size, share)

        def row(index: int) -> Batch:
            plain = self._rows.batch([index])
            # A model may have no embedding for a padding token that was added to its tokenizer.
            plain["input_ids"][plain["segment_ids"] == 0] = 0
            return self._mask(plain, [index]) if self._mask else plain

        def batch(number: int) -> Batch:
            rows = [
                row(index) for index in range(number * batch_size, (number + 1) * batch_size)[own]
            ]
            return {name: np.concatenate([one[name] for one in rows]) for name in rows[0]}

        return grain.MapDataset.range(-(-len(self) // batch_size)).map(batch)
