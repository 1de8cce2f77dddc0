"""An MXFP8 dense layer, forward and backward, beside JAX's own MXFP8 and a BF16 matmul."""

import functools

import jax
import jax.numpy as jnp
from timing import describe_machine, race, report_ratio

import jaxprec as jp
from jaxprec.ops.linear import linear

M, K, N = 2048, 1024, 1024


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(product, x, w, dy):
    y, pullback = jax.vjp(product, x, w)
    return y, pullback(dy)


def ours(x, w):
    return jp.mxfp8.dot_general(x, w, (((1,), (0,)), ((), ())))


def ours_in_bf16(x, w):
    return linear(x, w, dtype=jnp.bfloat16)


def scaled_dot_general(x, w):
    # Batched operands that both contract their last dimension are its native layout.
    configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3
    dims = (((2,), (2,)), ((0,), (0,)))
    return jax.nn.scaled_dot_general(x, w, dims, jnp.bfloat16, configs)


def main() -> None:
    keys = jax.random.split(jax.random.key(0), 3)
    x, w, dy = (
        jax.random.normal(key, shape, jnp.bfloat16)
        for key, shape in zip(keys, [(M, K), (K, N), (M, N)], strict=True)
    )
    batched = x[None], w.T[None], dy[None]
    print(f"Dense {M} x {K} x {N}, forward and backward; {describe_machine()}")
    rivals = {
        "jaxprec.mxfp8.dot_general": lambda: forward_and_backward(ours, x, w, dy),
        "BF16 jnp.matmul": lambda: forward_and_backward(jnp.matmul, x, w, dy),
        "BF16 jaxprec matmul": lambda: forward_and_backward(ours_in_bf16, x, w, dy),
        "jax.nn.scaled_dot_general": lambda: forward_and_backward(scaled_dot_general, *batched),
    }
    try:
        rivals["jax.nn.scaled_dot_general"]()
    except NotImplementedError:
        raise SystemExit(
            "The peer does not run on this device. On CPU it needs jax 0.12."
        ) from None
    mxfp8, *bf16, peer = race(rivals, rounds=60).values()
    report_ratio("speed over scaled_dot_general", peer, mxfp8, "1.2 or more")
    report_ratio("time over the faster BF16", mxfp8, min(bf16, key=sum), "1.35 or less")


if __name__ == "__main__":
    main()
