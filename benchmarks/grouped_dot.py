"""The experts' matmul in BF16, beside a dense matmul of the same size and `lax.ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import describe_machine, race, report_ratio

import jaxprec as jp

TOKENS, EXPERTS, WIDTH = 4096, 32, 256
PRODUCTS = {
    "jaxprec.grouped_dot": jp.grouped_dot,
    "dense matmul": lambda x, kernels, sizes: x @ kernels[0],
    "lax.ragged_dot": lax.ragged_dot,
}


@functools.partial(jax.jit, static_argnums=0)
def forward(product, x, kernels, sizes):
    return product(x, kernels, sizes)


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(product, x, kernels, sizes):
    y, pullback = jax.vjp(lambda x, kernels: product(x, kernels, sizes), x, kernels)
    return y, pullback(y)


def main() -> None:
    rng = np.random.default_rng(0)
    sizes = jnp.asarray(rng.multinomial(TOKENS, rng.dirichlet(np.ones(EXPERTS))), jnp.int32)
    x = jnp.asarray(rng.normal(size=(TOKENS, WIDTH)), jnp.bfloat16)
    kernels = jnp.asarray(rng.normal(size=(EXPERTS, WIDTH, WIDTH)), jnp.bfloat16)
    print(f"{TOKENS} tokens, {EXPERTS} uneven experts; {describe_machine()}")
    for label, run in [("Forward", forward), ("Forward and backward", forward_and_backward)]:
        print(f" {label}")
        # The dense rival gets one kernel, so that it writes no gradient for the other 31.
        rivals = {
            name: functools.partial(
                run, product, x, kernels[:1] if "dense" in name else kernels, sizes
            )
            for name, product in PRODUCTS.items()
        }
        ours, dense, ragged = race(rivals, rounds=30).values()
        report_ratio("time over the dense matmul's", ours, dense, "3 or less")
        report_ratio("speed over ragged_dot", ragged, ours, "10 or more")


if __name__ == "__main__":
    main()
