"""A script's own model and optimizer."""

import numpy as np
import optax
from flax import nnx

import jaxprec as jp
from jaxprec.train import Task, fit, make_mesh


class Regression(Task):
    def counts(self, batch):
        return {"rows": np.float32(len(batch["x"]))}

    def loss(self, model, batch, counts):
        return ((model(batch["x"]) - 1) ** 2).sum() / counts["rows"], {}


def train(run_dir, steps, **options):
    optimizer = optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=2),
        optax.inject_hyperparams(jp.optim.adamw, static_args="moment_dtype")(0.01),
    )

    def batches(step):
        return {"x": np.random.default_rng(step).normal(size=(4, 5)).astype(np.float32)}

    model = jp.nn.Linear(5, 5, rngs=nnx.Rngs(0))
    options |= {"steps": steps, "run_dir": run_dir, "mesh": make_mesh(data=1, fsdp=4)}
    return model, fit(model, Regression(), optimizer, batches, **options)
