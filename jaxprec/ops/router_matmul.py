"""The router's matmul, to FP32 accuracy on a GPU's tensor cores.

An FP32 number is exactly the sum of three BF16 ones, and a product of two BF16 numbers is exact in
FP32. So with BF16 activations, one BF16 GEMM three times as wide has the FP32 one's products, and
takes a fifth to a tenth of its time.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from jaxprec.matmul.dot import rounded_dot
from jaxprec.ops.linear import PRODUCT_NAME
from jaxprec.parallel.collectives import vary_together


def router_logits(
    x: Float[Array, "B T hidden"], kernel: Float[Array, "hidden experts"]
) -> Float[Array, "B T experts"]:
    """In `kernel`'s dtype, which is FP32 or wider."""
    if (x.dtype, kernel.dtype) == (jnp.bfloat16, jnp.float32):
        return checkpoint_name(_logits(*vary_together(x, kernel)), PRODUCT_NAME)
    return checkpoint_name(plain_logits(x, kernel), PRODUCT_NAME)


def plain_logits(x: Array, kernel: Array) -> Array:
    return jnp.einsum("bth,he->bte", x.astype(kernel.dtype), kernel, precision="highest")


def plain_gradients(x: Array, kernel: Array, dy: Array) -> tuple[Array, Array]:
    dx = jnp.einsum("bte,he->bth", dy, kernel, precision="highest").astype(x.dtype)
    return dx, jnp.einsum("bth,bte->he", x.astype(dy.dtype), dy, precision="highest")


def split_logits(x: Array, kernel: Array) -> Array:
    return _sum_of_parts(x, kernel, ((2,), (0,)))


def split_gradients(x: Array, kernel: Array, dy: Array) -> tuple[Array, Array]:
    # dx is rounded to 8 bits, and the three largest of its nine products give 16.
    (dy_high, dy_middle, _), (high, middle, _) = _parts(dy), _parts(kernel)
    left = jnp.concatenate([dy_high, dy_middle, dy_high], axis=-1)
    right = jnp.concatenate([middle, high, high], axis=-1)
    dx = rounded_dot(left, right, (((2,), (1,)), ((), ())), x.dtype)
    return dx, _sum_of_parts(x, dy, ((0, 1), (0, 1)))


def _parts(x: Array) -> list[Array]:
    """Three BF16 arrays that add up to `x`, the largest first."""
    parts = []
    for _ in range(3):
        # XLA would drop a cast to BF16 and back.
        part = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        parts.append(part.astype(jnp.bfloat16))
        x = x - part
    return parts


def _sum_of_parts(narrow: Array, wide: Array, contracted: tuple) -> Array:
    """Their product. `wide`'s last dimension is the result's."""
    parts, dimensions = jnp.concatenate(_parts(wide), axis=-1), (contracted, ((), ()))
    products = lax.dot_general(narrow, parts, dimensions, lax.Precision.DEFAULT, jnp.float32)
    high, middle, low = jnp.split(products, 3, axis=-1)
    return high + (middle + low)


@jax.custom_vjp
def _logits(x: Array, kernel: Array) -> Array:
    # A CPU's FP32 units are as fast as any it has.
    return lax.platform_dependent(x, kernel, cuda=split_logits, default=plain_logits)


def _backward(operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    return lax.platform_dependent(*operands, dy, cuda=split_gradients, default=plain_gradients)


_logits.defvjp(lambda *operands: (_logits(*operands), operands), _backward)
