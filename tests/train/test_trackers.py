"""A tracker, and a task's own way of logging, added from outside the package."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxprec.train import Task, Tracker, fit, make_mesh
from support import bigram
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps


class InMemory(Tracker):
    def __init__(self):
        self.starts, self.records = [], []

    def open(self, folder, start):
        self.starts.append(start)

    def write(self, values):
        self.records.append(values)


def test_a_tracker_gets_every_record_of_the_log_through_a_resume(tmp_path):
    tracker = InMemory()
    for steps in (2, 3):
        bigram.train(tmp_path, steps, trackers=[tracker])
    assert tracker.starts == [0, 2]
    assert [record["step"] for record in tracker.records] == [1, 2, 3]
    assert tracker.records == read_metrics(tmp_path)


def test_a_task_decides_how_its_sums_are_logged(tmp_path):
    class Logging(Task):
        def counts(self, batch):
            return {}

        def loss(self, model, batch, counts):
            side = {"nats": batch["x"].sum(), "x_mse": jnp.square(batch["x"]).sum()}
            return model.weight[...] * side["nats"], side

        def evaluate(self, model, batch, counts):
            loss, side = self.loss(model, batch, counts)
            return {"loss": loss, **side}

        def logged_as(self, name, value):
            if name == "nats":
                return "perplexity", math.exp(value)
            return super().logged_as(name, value)

    three, four = ({"x": np.full(1, x, np.float32)} for x in (3, 4))
    model = nnx.Dict(weight=nnx.Param(jnp.ones(())))
    options = {"run_dir": tmp_path, "mesh": make_mesh(data=1), "eval_batches": [three, four]}
    (record,) = fit(model, Logging(), optax.sgd(0.1), lambda _: three, steps=1, **options)
    names = ["perplexity", "x_rmse", "eval_perplexity", "eval_x_rmse"]
    assert [record[name] for name in names] == pytest.approx([math.e**3, 3, math.e**7, 5])
