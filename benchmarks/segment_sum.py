"""`segment_sum` of BF16 rows, which adds in FP32, beside JAX's, which adds in BF16."""

import functools

import jax
import jax.numpy as jnp
from timing import describe_machine, race, report_ratio

import jaxprec as jp

# Rows, width and segments: a graph's messages, and the gradient of a DNA embedding.
SHAPES = [(200_000, 64, 8_000), (16_384, 512, 256)]


def main() -> None:
    for rows, width, segments in SHAPES:
        data = jax.random.normal(jax.random.key(0), (rows, width), jnp.bfloat16)
        ids = jax.random.randint(jax.random.key(1), (rows,), 0, segments)
        print(f"{rows} rows of {width} into {segments}; {describe_machine()}")
        sums = {"jaxprec.segment_sum": jp.segment_sum, "jax.ops.segment_sum": jax.ops.segment_sum}
        rivals = {
            name: functools.partial(jax.jit(fn, static_argnums=2), data, ids, segments)
            for name, fn in sums.items()
        }
        ours, peer = race(rivals, rounds=40).values()
        report_ratio(f"segment_sum of {rows} x {width}, speed over JAX's", peer, ours, "1 or more")


if __name__ == "__main__":
    main()
