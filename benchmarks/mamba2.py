"""A Mamba-2 layer in BF16, forward and backward, from 1k to 16k tokens."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from timing import describe_machine, race, report_ratio

import jaxprec as jp
from jaxprec.models import NemotronH, NemotronHConfig

LENGTHS = (1024, 2048, 4096, 8192, 16384)
CONFIG = NemotronHConfig(
    hidden_size=256,
    pattern="M",
    mamba_heads=8,
    mamba_groups=2,
    num_heads=1,
    num_kv_heads=1,
    head_dim=64,
)


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(graphdef, state, x):
    segments = jnp.ones(x.shape[:2], jnp.int32)

    def without_the_norm(state, x):
        return nnx.merge(graphdef, state)(x, lambda x: x, segments)

    y, pullback = jax.vjp(without_the_norm, state, x)
    return y, pullback(y)


def main() -> None:
    model = NemotronH(CONFIG, policy=jp.Policy.named("bf16"), rngs=nnx.Rngs(0))
    graphdef, state = nnx.split(model.layers[0].mixer)
    print(f"Mamba-2, 8 heads of 64, state 128; {describe_machine()}")
    rivals, memory = {}, []
    for length in LENGTHS:
        x = jax.random.normal(jax.random.key(0), (1, length, CONFIG.hidden_size), jnp.bfloat16)
        compiled = forward_and_backward.lower(graphdef, state, x).compile()
        memory.append(compiled.memory_analysis().temp_size_in_bytes / length)
        rivals[f"{length} tokens"] = functools.partial(compiled, state, x)
    times = race(rivals, rounds=10).values()
    per_token = [[t / length for t in ts] for ts, length in zip(times, LENGTHS, strict=True)]
    for length, seconds, size in zip(LENGTHS, per_token, memory, strict=True):
        print(f" {length} tokens: {size / 1e3:.1f} kB of temporaries a token")
        report_ratio("time a token, over that at 1024", seconds, per_token[0], "about 1")


if __name__ == "__main__":
    main()
