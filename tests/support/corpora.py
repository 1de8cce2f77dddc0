"""Corpora as other tools write them, and a model that trains on any of them at once."""

import itertools
import json
import struct
from pathlib import Path

import chex
import numpy as np
from flax import nnx

from jaxprec.data import SequenceData, SequenceOptions
from jaxprec.train import CausalLM, make_mesh
from support.bigram import SGD
from support.sequences import letters
from support.shared_steps import fit_sharing_steps
from support.training import read_metrics

EOS, PAD, BOS = 0, 1, 2
_CODES = {"B": 1, "h": 3, "i": 4, "q": 5, "H": 8}


def documents(count=60, seed=0, alphabet="abcdefgh ", longest=70):
    """Some are shorter than a row of 32, some longer, and every tenth is there twice."""
    found = [letters([seed, n], 9 + 7 * n % longest, alphabet) for n in range(count)]
    return found + found[::10]


def write_jsonl(name, rows, field="text"):
    Path(name).write_text("".join(json.dumps({field: row}) + "\n" for row in rows))
    return name


def write_megatron(prefix, rows, kind="H", sentence=10**9):
    """From the layout in Megatron Core's `datasets/readme.md`, with `struct` alone.

    Each document is split into sequences of `sentence` tokens, as `--split-sentences` does.
    """
    split = [[row[at : at + sentence] for at in range(0, len(row), sentence)] for row in rows]
    sequences = [sequence for row in split for sequence in row]
    lengths, edges = list(map(len, sequences)), [0, *itertools.accumulate(map(len, split))]
    offsets = [struct.calcsize(kind) * at for at in itertools.accumulate([0, *lengths[:-1]])]
    index = b"MMIDIDX\x00\x00" + struct.pack("<QB", 1, _CODES[kind])
    index += struct.pack("<QQ", len(lengths), len(edges))
    for code, values in [("i", lengths), ("q", offsets), ("q", edges)]:
        index += struct.pack(f"<{len(values)}{code}", *values)
    Path(f"{prefix}.idx").write_bytes(index)
    ids = [id for sequence in sequences for id in sequence]
    Path(f"{prefix}.bin").write_bytes(struct.pack(f"<{len(ids)}{kind}", *ids))
    return f"{prefix}.bin"


def load(path, *, batch_size=4, masked=False, **options):
    options = SequenceOptions(path=path, **{"seq_len": 32, "cache_dir": "cache"} | options)
    return SequenceData(options, batch_size=batch_size, masked=masked)


def assert_same_batches(ours, theirs):
    """A whole epoch, and all that is held out."""

    def batches(data):
        steps = range(-(-data.epoch_rows // data.batch_size))
        return [*map(data.train_batch, steps), *data.eval_batches()]

    chex.assert_trees_all_equal(batches(ours), batches(theirs))


class ByteBigram(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32))

    def __call__(self, input_ids, segment_ids):
        return self.table[...][input_ids]


def train(data, run_dir, steps=8, **options):
    """Gives the losses in its log, and the weights."""
    options = {"mesh": make_mesh(data=1), "log_every": 1, "checkpoint_every": 0} | options
    options |= {"steps": steps, "run_dir": run_dir, "eval_batches": data.eval_batches()}
    model = ByteBigram()
    fit_sharing_steps((ByteBigram, SGD), model, CausalLM(), SGD, data.train_batch, **options)
    losses = [
        {name: x for name, x in record.items() if name.startswith(("step", "loss", "eval_loss"))}
        for record in read_metrics(Path(run_dir))
    ]
    return losses, np.asarray(model.table[...])
