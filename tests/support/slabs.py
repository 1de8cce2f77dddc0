"""Grouped GEMMs for the CPU, which leave NaN wherever cuBLAS's need not write."""

import dataclasses

import jax.numpy as jnp

from jaxprec.formats import bf16_grouped
from jaxprec.formats.mxfp8 import te, te_grouped
from jaxprec.formats.mxfp8.swizzled import Swizzled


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


@dataclasses.dataclass(frozen=True)
class Careless(bf16_grouped.TransformerEngine):
    def obstacle_in(self, generation):
        return None

    def slab_kernels(self):
        return bf16_grouped.Bf16Slabs(careless_gemm)


def use_slabs(monkeypatch):
    """From here on, experts in BF16 and on `te` run as they do on a GPU."""
    monkeypatch.setitem(bf16_grouped.BF16_EXPERTS, "te", Careless())
    monkeypatch.setattr(te_grouped, "grouped_gemm", careless_gemm)
    monkeypatch.setattr(te.TransformerEngine, "obstacle", lambda *_: None)
    monkeypatch.setattr(
        te.TransformerEngine, "slab_kernels", lambda _: te_grouped.Mxfp8Slabs("twin")
    )
