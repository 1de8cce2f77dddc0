"""`mend_nnx.py` for Linen. The mended module takes the same variables."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import jaxprec as jp
from jaxprec import audit, data

genome = next(iter(data.read_fasta("bundled:ecoli_536.fa.gz"))).sequence
dna = jnp.array(list(genome[:32769].encode()))


class Bigram(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(256, dtype=jnp.bfloat16)(nn.Embed(256, 64, dtype=jnp.bfloat16)(ids))


model = Bigram()
variables = model.init(jax.random.key(0), dna)


def loss(variables, dna):
    logits = model.apply(variables, dna[:-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, dna[1:]).mean()


print(audit.check(jax.grad(loss), variables, dna))
model = jp.linen.apply_policy(model, jp.Policy.named("bf16"))
print(audit.check(jax.grad(loss), variables, dna))
