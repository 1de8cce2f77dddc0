"""A stock BF16 Flax model gets most of its embedding's gradient wrong on DNA. One line mends it."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxprec as jp
from jaxprec import audit, data

genome = next(iter(data.read_fasta("bundled:ecoli_536.fa.gz"))).sequence
dna = jnp.array(list(genome[:32769].encode()))

rngs, bf16 = nnx.Rngs(0), jnp.bfloat16
model = nnx.Sequential(
    nnx.Embed(256, 64, dtype=bf16, rngs=rngs), nnx.Linear(64, 256, dtype=bf16, rngs=rngs)
)


def loss(model, dna):
    logits = model(dna[:-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, dna[1:]).mean()


print(audit.check(jax.grad(loss), model, dna))
jp.apply_policy(model, jp.Policy.named("bf16"))
print(audit.check(jax.grad(loss), model, dna))
