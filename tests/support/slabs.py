"""Grouped GEMMs for the CPU, which leave NaN wherever cuBLAS's need not write."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxprec.formats import bf16_grouped
from jaxprec.formats.mxfp8 import quantize, te, te_grouped
from jaxprec.formats.mxfp8.cudnn_grouped import Cudnn
from jaxprec.formats.mxfp8.swizzled import Swizzled, swizzle, tile_rows
from jaxprec.hardware import cudnn_grouped
from jaxprec.matmul.slabs import Slabs


def careless_gemm(a, b, slabs, contract, dtype, scales=None):
    assert not any(size % 128 for size in (*a.shape, *b.shape[-2:]))
    if scales:
        stack = b.shape[1] * jnp.arange(1, len(b) + 1)
        flat = Swizzled(b.reshape(-1, b.shape[-1]), scales[1].ravel(), contract[1] - 2)
        a = Swizzled(a, scales[0], contract[0] - 2).dequantize(jnp.bfloat16, slabs.ends)
        b = flat.dequantize(jnp.bfloat16, stack if b.ndim == 3 else slabs.ends).reshape(b.shape)
    product = bf16_grouped.plain_gemm(a, b, slabs, contract, dtype)
    if contract == (0, 0):
        return jnp.where(slabs.counts[:, None, None] > 0, product, jnp.nan)
    return jnp.where(jnp.arange(len(a))[:, None] < slabs.ends[-1], product, jnp.nan)


def fused_gemm(kernel, *, a_tensor, b_tensor, padded_offsets, prob_tensor, c_tensor=None, **more):
    """As the source of cuDNN's four kernels reads. Gate and up take turns, 32 columns at a time."""
    assert more["discrete_col_sfd"]
    assert not len(a_tensor) % 256
    slabs = Slabs(jnp.diff(padded_offsets, prepend=0), len(a_tensor), 0, 256)
    scales = more["sfa_tensor"].ravel(), more["sfb_tensor"].ravel()
    sums = careless_gemm(a_tensor, b_tensor, slabs, (1, 1), jnp.float32, scales)

    def activation(c, prob):
        if "srelu" in kernel:
            return jnp.square(jax.nn.relu(c)) * prob[:, None]
        pairs = c.reshape(len(c), -1, 2, 32)
        return (jax.nn.silu(pairs[:, :, 0]) * pairs[:, :, 1]).reshape(len(c), -1) * prob[:, None]

    def quantized(x, axis, data, scale):
        found = swizzle(quantize(x, axis), tile_rows(x.shape, padded_offsets))
        return {f"{data}_tensor": found.data, f"{scale}_tensor": found.scale}

    if c_tensor is None:
        d = activation(sums, prob_tensor)
        both = quantized(d, 1, "d", "sfd_row") | quantized(d, 0, "d_col", "sfd_col")
        return both | {"c_tensor": sums.astype(jnp.bfloat16)}
    inner, pullback = jax.vjp(activation, c_tensor.astype(jnp.float32), prob_tensor)
    d, d_prob = pullback(sums)
    both = quantized(d, 1, "d_row", "sfd_row") | quantized(d, 0, "d_col", "sfd_col")
    again = quantized(inner, 0, "d_srelu", "sfd_col_d_srelu") if kernel == "dsrelu" else {}
    return both | again | {"dprob_tensor": d_prob}


@dataclasses.dataclass(frozen=True)
class Careless(bf16_grouped.TransformerEngine):
    def obstacle_in(self, generation):
        return None

    def slab_kernels(self):
        return bf16_grouped.Bf16Slabs(careless_gemm)


def use_slabs(monkeypatch):
    """From here on, experts in BF16 and on `te` run as they do on a GPU."""
    monkeypatch.setitem(bf16_grouped.BF16_EXPERTS, "te", Careless())
    monkeypatch.setattr(cudnn_grouped, "load", lambda kernel: functools.partial(fused_gemm, kernel))
    monkeypatch.setattr(Cudnn, "obstacle_in", lambda *_: None)
    monkeypatch.setattr(te_grouped, "grouped_gemm", careless_gemm)
    monkeypatch.setattr(te.TransformerEngine, "obstacle", lambda *_: None)
    monkeypatch.setattr(
        te.TransformerEngine, "slab_kernels", lambda _: te_grouped.Mxfp8Slabs("twin")
    )
