"""A model of one's own, whose layers declare their sharding and so use every mesh axis.

    jaxprec train quickstart run_dir=runs/own-layer 'model={name: "examples/own_layer.py:Model"}' \
        mesh.fsdp=2 mesh.expert=2 mesh.tensor=2 --cpu-devices 8
"""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxprec as jp


class RunningMean(nnx.Module):
    """Each feature's mean over the document so far, gated. Devices shard the features."""

    sequence_parallel = context_parallel = True
    tp_group = jp.nn.TensorGroup()
    cp_group = jp.nn.ContextGroup()

    def __init__(self, width, rngs):
        columns = jp.nn.ColumnParallel(widths=(width, width), units=width)
        self.up = jp.nn.Linear(width, 2 * width, parallel=columns, rngs=rngs)
        self.gain = nnx.Param(jnp.linspace(0.5, 1.5, width))
        self.down = jp.nn.Linear(width, width, parallel=jp.nn.RowParallel(), rngs=rngs)

    def __call__(self, x, segment_ids):
        # From here to `down`, a device has its shard of the features, and of `mesh.context`.
        value, gate = (y.astype(jnp.float32) for y in self.up.split(x, [x.shape[-1]] * 2))
        ids = self.cp_group.gather_sequence(self.tp_group.gather_sequence(segment_ids))
        gain = self.tp_group.shard_features(self.gain[...], self.gain.shape)
        seen = jnp.tril(ids[:, :, None] == ids[:, None, :]).astype(jnp.float32)
        whole = self.cp_group.to_heads(value)  # Whole sequences, of still fewer features.
        mean = jnp.matmul(seen / seen.sum(-1, keepdims=True), whole, precision="highest")
        return self.down(self.cp_group.to_tokens(mean) * jax.nn.silu(gate) * gain[None, None])


class Experts(nnx.Module):
    sequence_parallel = context_parallel = True

    def __init__(self, count, width, rngs):
        options = {"parallel": jp.nn.ExpertParallel(), "rngs": rngs}
        self.up = jp.nn.GroupedLinear(count, width, width, **options)
        self.down = jp.nn.GroupedLinear(count, width, width, **options)

    def __call__(self, rows, group_sizes):
        return self.down(jax.nn.silu(self.up(rows, group_sizes)), group_sizes)


class Block(nnx.Module):
    keeps_fp32 = True  # The router's matrix.
    sequence_parallel = context_parallel = True

    def __init__(self, width, experts, rngs):
        self.mix_norm = jp.nn.RMSNorm(width, rngs=rngs)
        self.mix = RunningMean(width, rngs)
        self.expert_norm = jp.nn.RMSNorm(width, rngs=rngs)
        self.router = nnx.Param(rngs.params.normal((width, experts)) / 8)
        self.routed = jp.nn.RoutedExperts(Experts(experts, width, rngs), width, top_k=2)

    def __call__(self, x, segment_ids):
        x += self.mix(self.mix_norm(x), segment_ids)
        normed = self.expert_norm(x)
        scores = jnp.matmul(normed.astype(jnp.float32), self.router[...], precision="highest")
        weights, chosen = jax.lax.top_k(jax.nn.softmax(scores), 2)
        return x + self.routed(normed, chosen, weights).astype(x.dtype)


class Model(nnx.Module):
    sequence_parallel = context_parallel = True

    def __init__(self, *, width=48, experts=4, rngs):
        self.embed = jp.nn.Embed(256, width, rngs=rngs)
        self.layers = jp.nn.Stack(Block(width, experts, rngs) for _ in range(2))
        self.head = jp.nn.Linear(width, 256, preferred_element_type=jnp.float32, rngs=rngs)

    def __call__(self, input_ids, segment_ids):
        return self.head(self.layers(self.embed(input_ids), segment_ids))
