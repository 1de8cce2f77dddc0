"""A Llama, batches and a recipe small enough to train in a test."""

import json

import jax
import numpy as np
import optax
from flax import nnx

import jaxprec as jp
from jaxprec.models import Llama, LlamaConfig
from jaxprec.train import CausalLM, make_mesh
from jaxprec.train.step import Steps

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_layers": 2, "num_heads": 2}


def tiny_llama(policy="fp32", **changes):
    config = LlamaConfig(**TINY | {"num_kv_heads": 1, "init_std": 0.1} | changes)
    policy = jp.Policy.named(policy) if isinstance(policy, str) else policy
    return Llama(config, policy=policy, rngs=nnx.Rngs(0))


def dna_batch(step, rows=8, length=24):
    """Two documents and padding in each row, and very uneven label counts from row to row."""
    rng = np.random.default_rng(step)
    ids = rng.choice(list(b"ACGT"), (rows, length + 1)).astype(np.int32)
    index = np.arange(length)[None]
    segments = (1 + (index >= rng.integers(2, 10, (rows, 1)))) * (index < length - 3)
    scored = index < rng.integers(0, length, (rows, 1))
    labels = np.where(scored, ids[:, 1:], -100).astype(np.int32)
    return {"input_ids": ids[:, :-1], "segment_ids": segments.astype(np.int32), "labels": labels}


def make_steps(model, grad_dtype="float32", *, task=None, optimizer=None, microbatches=1, **axes):
    return Steps(
        model,
        task or CausalLM(),
        optimizer or optax.sgd(0.1),
        make_mesh(**{"data": 1} | axes),
        grad_dtype=np.dtype(grad_dtype),
        microbatches=microbatches,
    )


def step_gradients(model, batch, grad_dtype="float32", **options):
    """The loss and the gradients, as the training step hands them to the optimizer."""
    steps = make_steps(model, grad_dtype, **options)
    arguments = steps.start(model), steps.place(batch), CausalLM().counts(batch)
    gradients, _, loss, _ = jax.device_get(jax.jit(steps.gradients)(*arguments))
    return loss, gradients


def read_metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
