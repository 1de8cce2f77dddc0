"""Train a model of your own with jaxprec's loop: a gated MLP that sees the last 12 bases.

python examples/train_own_model.py [STEPS] [RUN_DIR]
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxprec as jp
from jaxprec import data, train


class GatedLayer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.norm = jp.nn.RMSNorm(width, rngs=rngs)
        self.gate_up = jp.nn.Linear(width, 2 * width, rngs=rngs)
        self.down = jp.nn.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(jax.nn.glu(self.gate_up(self.norm(x))))


class WindowModel(nnx.Module):
    def __init__(self, window: int = 12, width: int = 64, *, rngs: nnx.Rngs):
        self.window = window
        self.embed = jp.nn.Embed(256, 8, rngs=rngs)
        self.mix = jp.nn.Linear(8 * window, width, rngs=rngs)
        self.layers = jp.nn.Stack([GatedLayer(width, rngs) for _ in range(2)])
        self.head = jp.nn.Linear(width, 256, preferred_element_type=jnp.float32, rngs=rngs)

    def __call__(self, input_ids: jax.Array, segment_ids: jax.Array) -> jax.Array:
        def earlier(x: jax.Array, by: int) -> jax.Array:
            return jnp.pad(x, ((0, 0), (by, 0)))[:, : x.shape[1]]

        recent = jnp.stack([earlier(input_ids, by) for by in range(self.window)], -1)
        # A token sees neither padding nor another document of its row.
        segments = jnp.stack([earlier(segment_ids, by) for by in range(self.window)], -1)
        recent = jnp.where((segments == segment_ids[..., None]) & (segments != 0), recent, 0)
        x = self.mix(self.embed(recent).reshape(*input_ids.shape, -1))
        return self.head(self.layers(x))


def main(steps: int = 1000, run_dir: str = "runs/own-model") -> None:
    policy = jp.Policy.named("mxfp8")
    options = data.SequenceOptions(path="bundled:ecoli_536.fa.gz", alphabet="dna", seq_len=256)
    genome = data.SequenceData(options, batch_size=8)
    schedule = optax.cosine_decay_schedule(5e-3, steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        jp.optim.adamw(schedule, moment_dtype=policy.moment_dtype),
    )
    print(genome.describe())
    train.fit(
        WindowModel(rngs=nnx.Rngs(0)),
        train.CausalLM(),
        optimizer,
        genome.train_batch,
        steps=steps,
        run_dir=run_dir,
        policy=policy,
        eval_batches=genome.eval_batches(),
        log_every=100,
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:3])
