"""A GPT in plain NNX, in a sharded loop of your own. Three lines, marked below, are jaxprec's.

python examples/own_loop.py [STEPS] [FOLDER] [PRECISION]

It takes every device, and resumes from FOLDER. JAX_NUM_CPU_DEVICES=4 simulates four.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp  # 1

ROWS, LENGTH, WIDTH, LAYERS = 32, 32, 64, 2
TEXT = np.frombuffer(Path(__file__).read_bytes(), np.uint8).astype(np.int32)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x), is_causal=True)
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.wte = nnx.Embed(256, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(Block)(rngs.fork(split=LAYERS))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))
        stack = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.wte.attend(self.norm(stack(x, self.blocks)))


def loss(model: GPT, ids: jax.Array) -> jax.Array:
    logits = model(ids[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


@nnx.jit(static_argnames="precision")
def train_step(model: GPT, optimizer: nnx.Optimizer, ids: jax.Array, precision: str) -> jax.Array:
    value, grads = jp.value_and_grad(loss, jp.Policy.named(precision))(model, ids)  # 2
    # optax would take the norm of BF16 gradients in BF16.
    optimizer.update(model, optax.tree.cast(grads, jnp.float32))  # 3
    return value


def make_mesh(devices: list) -> Mesh:
    return Mesh(np.array(devices), ("shards",), axis_types=(AxisType.Auto,))


def start(mesh: Mesh) -> tuple[GPT, nnx.Optimizer]:
    """Every matrix and its moments are sharded, as in FSDP. The first dimension is the layers'."""

    def build() -> tuple[GPT, nnx.Optimizer]:
        model = GPT(nnx.Rngs(0))
        return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param)

    def sharding(x: jax.ShapeDtypeStruct) -> NamedSharding:
        is_sharded = x.ndim > 1 and x.shape[1] % mesh.size == 0
        return NamedSharding(mesh, P(None, "shards") if is_sharded else P())

    graphdef, shapes = nnx.split(nnx.eval_shape(build))
    make = jax.jit(lambda: nnx.state(build()), out_shardings=jax.tree.map(sharding, shapes))
    return nnx.merge(graphdef, make())


def batch_at(step: int, mesh: Mesh) -> jax.Array:
    """It depends only on the step, so a resumed run reads what an unbroken one would."""
    starts = np.random.default_rng(step).integers(len(TEXT) - LENGTH, size=(ROWS, 1))
    return jax.device_put(TEXT[starts + np.arange(LENGTH + 1)], NamedSharding(mesh, P("shards")))


def main(steps: int = 300, folder: str = "runs/own-loop", precision: str = "bf16") -> nnx.State:
    mesh = make_mesh(jax.devices())
    run = start(mesh)
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with (
        jax.set_mesh(mesh),
        ocp.CheckpointManager(Path(folder).absolute(), options=options) as saved,
    ):
        if done := saved.latest_step() or 0:
            nnx.update(run, saved.restore(done, args=ocp.args.StandardRestore(nnx.state(run))))
        for step in range(done + 1, steps + 1):
            value = train_step(*run, batch_at(step, mesh), precision)
            if step % 50 == 0 or step == steps:
                print(f"step {step}: loss {value:.3f}")
                saved.save(step, args=ocp.args.StandardSave(nnx.state(run)))
    return nnx.state(run)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:4])
