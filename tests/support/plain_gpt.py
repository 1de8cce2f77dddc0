"""A GPT as its users write one: plain NNX, a scanned stack, learned positions and a tied head."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Block(nnx.Module):
    def __init__(self, width, dtype, dropout, rngs):
        options = {"dtype": dtype, "rngs": rngs}
        self.ln1, self.ln2 = (nnx.LayerNorm(width, **options) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, keep_rngs=False, **options)
        self.up = nnx.Linear(width, 4 * width, **options)
        self.down = nnx.Linear(4 * width, width, **options)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.ln1(x), is_causal=True)
        return x + self.dropout(self.down(nnx.gelu(self.up(self.ln2(x)))))


class GPT(nnx.Module):
    def __init__(
        self, vocabulary=64, length=8, width=32, layers=2, dtype=None, dropout=0.0, by_rows=False
    ):
        """`by_rows` pins the residual stream's sharding, as a careful user of Flax does."""
        self.by_rows, rngs = by_rows, nnx.Rngs(0)
        self.wte = nnx.Embed(vocabulary, width, dtype=dtype, rngs=rngs)
        self.wpe = nnx.Embed(length, width, dtype=dtype, rngs=rngs)
        make = nnx.vmap(lambda rngs: Block(width, dtype, dropout, rngs))
        self.blocks = make(rngs.fork(split=layers))
        self.ln = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)

    def __call__(self, ids):
        def pin(x):
            return jax.lax.with_sharding_constraint(x, P("rows")) if self.by_rows else x

        x = pin(self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))[None])
        layer = nnx.scan(lambda x, block: pin(block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.wte.attend(self.ln(layer(x, self.blocks)))


def loss(model, batch):
    logits = model(batch["ids"]).astype(jnp.float32)
    each = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return (each * batch["mask"]).sum() / jnp.maximum(batch["mask"].sum(), 1)


def make_batch(rows=16, length=8, vocabulary=64):
    """With a number of labels that differs from row to row."""
    random = np.random.default_rng(0)
    ids, labels = random.integers(vocabulary, size=(2, rows, length), dtype=np.int32)
    mask = np.arange(length)[None] < random.integers(length + 1, size=(rows, 1))
    return {"ids": ids, "labels": labels, "mask": mask.astype(np.float32)}


def make_mesh(devices, kind="auto"):
    """Rows are to be sharded over "rows", and "cores" is for tensor parallelism."""
    types = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}[kind]
    return Mesh(devices, ("rows", "cores"), axis_types=(types,) * 2)


def spec_of(layout, path, x):
    """For "data" (replicas), "fsdp", or "tensor" (with FSDP)."""
    name, cores = jax.tree_util.keystr(path), "cores" if layout == "tensor" else None
    if layout == "data" or not ("kernel" in name or "wte" in name):
        return P()
    if "wte" in name:
        return P("rows")
    if "down" in name or "out" in name:
        return P(None, cores, *[None] * (x.ndim - 3), "rows")
    return P(None, "rows", cores)


def shardings_of(state, mesh, layout):
    return jax.tree.map_with_path(lambda *leaf: NamedSharding(mesh, spec_of(layout, *leaf)), state)
