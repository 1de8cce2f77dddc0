"""A model that compiles at once, for tests of the run folder."""

import numpy as np
import optax
from flax import nnx

from jaxprec.train import CausalLM, make_mesh
from support.shared_steps import fit_sharing_steps
from support.training import read_metrics

STEPS = 20
SGD = optax.sgd(1.0)


class Bigram(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32))

    def __call__(self, input_ids, segment_ids):
        return self.table[...][input_ids]


def batch(step):
    ids = np.random.default_rng(step).integers(64, size=(2, 8), dtype=np.int32)
    return {"input_ids": ids, "segment_ids": np.ones_like(ids), "labels": ids[:, ::-1]}


def train(run_dir, steps=STEPS, batches=batch, optimizer=SGD, **options):
    options = {"mesh": make_mesh(data=1), "log_every": 1, "checkpoint_every": 0} | options
    model = Bigram()
    options |= {"steps": steps, "run_dir": run_dir}
    fit_sharing_steps((Bigram, optimizer), model, CausalLM(), optimizer, batches, **options)
    losses = [
        (record["step"], record["loss"]) for record in read_metrics(run_dir) if "loss" in record
    ]
    return losses, np.asarray(model.table[...]).tobytes()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
