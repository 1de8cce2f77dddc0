"""How much noise MXFP8 would add to each dense layer of a model."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array
from jax.typing import DTypeLike

from jaxprec.convert import convert
from jaxprec.linen.convert import apply_policy
from jaxprec.matmul import Native
from jaxprec.mxfp8.portable import Portable
from jaxprec.policy import LayerPrecision, Policy

LEAST_DECIBELS = 22.5
"""Twice the noise that Gaussian operands get."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Probe(Native):
    """Gives the exact product, so that no layer's noise reaches the next, and notes MXFP8's."""

    path: str
    powers: dict[str, list[float]] = dataclasses.field(compare=False)
    run: object

    def gemm(
        self, a: Array, b: Array, contract: tuple[int, int], dtype: DTypeLike, factor: float = 1
    ) -> Array:
        exact, mxfp8 = super().gemm(a, b, contract, jnp.float32), Portable()
        operands = (
            mxfp8.quantize(x.astype(jnp.bfloat16), columns=True, stored=False)[1 - dim]
            for x, dim in zip((a, b), contract, strict=True)
        )
        noise = mxfp8.gemm(next(operands), next(operands), contract, jnp.float32) - exact
        jax.debug.callback(self._note, jnp.square(exact).sum(), jnp.square(noise).sum())
        return (exact * factor).astype(dtype)

    def _note(self, signal: Any, noise: Any) -> None:
        self.powers[self.path][0] += float(signal)
        self.powers[self.path][1] += float(noise)


def layer_decibels(model: nnx.Module | linen.Module, args: Sequence[Any]) -> dict[str, float]:
    """The signal-to-noise ratio of each product that the `mxfp8` preset would quantize."""
    powers: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    run = object()

    class Probing(Policy):
        def at(self, path: str, *, exempt: bool = False) -> LayerPrecision:
            probe: Any = _Probe(dtype=jnp.float32, path=path, powers=powers, run=run)
            return LayerPrecision(jnp.float32, "native" if exempt else probe)

    if isinstance(model, linen.Module):
        call = apply_policy(model, Probing()).apply
    else:
        convert(call := nnx.clone(model), Probing())
    with jax.numpy_dtype_promotion("standard"):
        call(*args)
    jax.effects_barrier()
    return {
        path: 10 * math.log10(signal / noise) if noise else math.inf
        for path, (signal, noise) in sorted(powers.items())
        if signal
    }


def suggest_policy(decibels: dict[str, float]) -> Policy:
    noisy = [path for path, ratio in decibels.items() if not ratio >= LEAST_DECIBELS]
    return Policy.named("mxfp8", overrides={path or "**": "bf16" for path in noisy})
