"""What the FP8 back ends share: which elements have one scale, and how a weight travels."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxprec.formats.elements import Element
from jaxprec.formats.fp8.definition import ELEMENTS, Quantized
from jaxprec.formats.fp8.scaling import factors, largest_magnitude
from jaxprec.matmul.backend import Groups, Quantizing, Role
from jaxprec.matmul.weight import Prepared, Shard
from jaxprec.parallel.collectives import Axes


@dataclasses.dataclass(frozen=True)
class Fp8Backend(Quantizing):
    """Each expert's kernel has a scale of its own, and so do its rows."""

    one_weight_layout: ClassVar[bool] = True

    def elements(self, x: Array, factor: Array, element: Element, *, stored: bool) -> Array:
        """`x` times `factor`, saturated and rounded: in the element's dtype, if `stored`."""
        raise NotImplementedError

    def amax(self, x: Array, axes: Axes) -> Array:
        return largest_magnitude(x, axes=axes)

    def quantize(self, x: Array, role: Role, **options: Any) -> tuple[Quantized, Quantized]:
        if (amax := options.get("statistic")) is None:
            amax = self.amax(x, options.get("axes", ()))
        operand = self._quantize(x, role, amax, options.get("stored", False))
        return operand, operand

    def group_statistics(self, x: Array, groups: Groups) -> Array:
        row = jnp.arange(len(x), dtype=jnp.int32)[None]
        inside = (groups.starts[:, None] <= row) & (row < groups.ends[:, None])
        return jnp.where(inside, largest_magnitude(x, 1)[None], 0).max(1, initial=0)

    def quantize_weight(self, w: Array, shard: Shard | None) -> Prepared:
        w = self.pad(w, shard)
        amax = largest_magnitude(w, (-2, -1), shard.axes if shard and shard.dim >= -2 else ())
        return (self._quantize(w, "w", amax[..., None, None], stored=True),)

    def _quantize(self, x: Array, role: Role, amax: Array, stored: bool) -> Quantized:
        factor, scale = factors(amax, ELEMENTS[role].largest)
        return Quantized(self.elements(x, factor, ELEMENTS[role], stored=stored), scale)
