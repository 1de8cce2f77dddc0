"""Llama and ESM-2 from stock NNX layers in BF16, `jax.nn.dot_product_attention` and optax."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from step_rivals import works

BF16 = jnp.bfloat16
INIT = nnx.initializers.normal(0.02)


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, work: works.Work, rngs: nnx.Rngs):
        hidden, inner = work.model["hidden_size"], work.model["intermediate_size"]
        self.heads, self.is_esm = work.model["num_heads"], work.is_masked
        norm = nnx.LayerNorm if self.is_esm else nnx.RMSNorm
        linear = functools.partial(
            nnx.Linear, use_bias=self.is_esm, dtype=BF16, kernel_init=INIT, rngs=rngs
        )
        self.norms = nnx.List([norm(hidden, dtype=BF16, rngs=rngs) for _ in range(2)])
        self.qkv, self.out = linear(hidden, 3 * hidden), linear(hidden, hidden)
        self.up, self.down = linear(hidden, inner * (2 - self.is_esm)), linear(inner, hidden)

    def __call__(self, x):
        qkv = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
        mixed = jax.nn.dot_product_attention(
            rotate(q), rotate(k), v, is_causal=not self.is_esm, implementation=kernel
        )
        x += self.out(mixed.reshape(x.shape))
        inner = self.up(self.norms[1](x))
        if self.is_esm:
            return x + self.down(jax.nn.gelu(inner, approximate=False))
        gate, up = jnp.split(inner, 2, -1)
        return x + self.down(jax.nn.silu(gate) * up)


class Model(nnx.Module):
    def __init__(self, work: works.Work, rngs: nnx.Rngs):
        hidden, self.is_esm = work.model["hidden_size"], work.is_masked
        options = {"dtype": BF16, "rngs": rngs}
        self.embed = nnx.Embed(33 if self.is_esm else 256, hidden, embedding_init=INIT, **options)
        self.blocks = nnx.List([Block(work, rngs) for _ in range(work.model["num_layers"])])
        self.norm = (nnx.LayerNorm if self.is_esm else nnx.RMSNorm)(hidden, **options)
        width = hidden if self.is_esm else 256
        self.head = nnx.Linear(hidden, width, use_bias=self.is_esm, kernel_init=INIT, **options)
        if self.is_esm:
            self.head_norm = nnx.LayerNorm(hidden, **options)

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        x = self.head(self.norm(x))
        if self.is_esm:
            return self.embed.attend(self.head_norm(jax.nn.gelu(x, approximate=False)))
        return x


class Step:
    def __init__(self, work: works.Work):
        graphdef, params = nnx.split(Model(work, nnx.Rngs(0)))
        optimizer = optax.chain(
            optax.clip_by_global_norm(works.CLIP_NORM),
            optax.adamw(works.LEARNING_RATE, *works.BETAS, weight_decay=works.WEIGHT_DECAY),
        )

        def loss_of(params, batch):
            logits = nnx.merge(graphdef, params)(batch["input_ids"]).astype(jnp.float32)
            labels = batch["labels"]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
            return losses.mean(where=labels >= 0)

        def step(params, state, batch):
            loss, gradients = jax.value_and_grad(loss_of)(params, batch)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        self._state, self._batch = (params, optimizer.init(params)), jax.device_put(work.batch())
        self._step = jax.jit(step, donate_argnums=(0, 1))

    def __call__(self) -> float:
        *self._state, loss = jax.block_until_ready(self._step(*self._state, self._batch))
        return float(loss)

    def device_peak(self) -> int:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
