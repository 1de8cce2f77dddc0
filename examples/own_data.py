"""A kind of data, a model and a task of your own: regression on the columns of a CSV file.

jaxprec train examples/own_data.yaml data.path=FILE.csv
"""

import hashlib

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxprec as jp
from jaxprec import data, train


class Table(data.Dataset):
    """Numbers under a header. The last column is the target, and the last rows are held out."""

    def __init__(self, path: str, held_out: int = 64, *, batch_size, seed, share):
        rows = np.loadtxt(path, np.float32, delimiter=",", skiprows=1)
        self.fingerprint = hashlib.sha256(rows[:-held_out].tobytes()).hexdigest()
        self.train_rows, self.held_out_rows = rows[:-held_out], rows[-held_out:]
        self.batch_size, self.seed, self.share = batch_size, seed, share

    @property
    def model_options(self):
        return {"features": self.train_rows.shape[1] - 1}

    def train_batch(self, step):
        random = np.random.default_rng([self.seed, step])
        return self.batch(random.choice(self.train_rows, self.batch_size))

    def eval_batches(self, limit=None):
        starts = range(0, len(self.held_out_rows), self.batch_size)[:limit]
        return [self.batch(self.held_out_rows[at : at + self.batch_size]) for at in starts]

    def batch(self, rows):
        """Padded to the batch size, and then only this process's shard."""
        real = np.arange(self.batch_size) < len(rows)
        rows = np.resize(rows, (self.batch_size, rows.shape[1]))
        whole = {"x": rows[:, :-1], "y": rows[:, -1], "real": real}
        index, processes = self.share
        return {name: np.split(values, processes)[index] for name, values in whole.items()}


class Mlp(nnx.Module):
    def __init__(self, features: int, width: int = 32, *, rngs):
        self.hidden = jp.nn.Linear(features, width, rngs=rngs)
        self.head = jp.nn.Linear(width, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.hidden(x)))[:, 0]


class Regression(train.Task):
    def counts(self, batch):
        return {"rows": batch["real"].sum()}

    def loss(self, model, batch, counts):
        errors = model(batch["x"]).astype(jnp.float32) - batch["y"]
        total = jnp.where(batch["real"], errors**2, 0).sum()
        return total / counts["rows"].astype(jnp.float32), {}
