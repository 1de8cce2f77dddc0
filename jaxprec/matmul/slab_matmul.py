"""The experts' matmul on rows that lie in slabs, and an MLP of two of them.

No pass here copies or masks rows. Inputs and their gradients must have zeros for padding, and
results hold anything after the last slab.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxprec.matmul.activations import Activation
from jaxprec.matmul.backend import Backend, SlabKernels
from jaxprec.matmul.slabs import SLAB, Slabs
from jaxprec.matmul.weight import Operand, Prepared, Weight


class _Stack(NamedTuple):
    value: Array
    prepared: Prepared | None


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The three GEMMs of one stack of kernels."""

    backend: Backend
    kernels: SlabKernels
    x_dtype: DTypeLike
    w_dtype: DTypeLike
    y_dtype: DTypeLike

    def quantize(self, x: Array, slabs: Slabs, *, columns: bool = True) -> tuple[Operand, Operand]:
        return self.kernels.quantize([self.backend.pad(x)], slabs, columns=columns)[:2]

    def y(self, x_rows: Operand, w: _Stack, slabs: Slabs) -> Array:
        w_columns = (w.prepared or self._quantize_stack(w, rows=False))[-1]
        return self.kernels.gemm(x_rows, w_columns, (1, 0), slabs, self.y_dtype)

    def dx(self, dy_rows: Operand, w: _Stack, slabs: Slabs) -> Array:
        w_rows = (w.prepared or self._quantize_stack(w, columns=False))[0]
        return self.kernels.gemm(dy_rows, w_rows, (1, 1), slabs, self.x_dtype)

    def dw(self, x_columns: Operand, dy_columns: Operand, slabs: Slabs) -> _Stack:
        dw = self.kernels.gemm(x_columns, dy_columns, (0, 0), slabs, self.w_dtype)
        # No library promises to write a sum of no terms. This fuses with whatever reads dw.
        return _Stack(jnp.where((slabs.counts > 0)[:, None, None], dw, 0), None)

    def _quantize_stack(self, w: _Stack, **layouts: bool) -> Prepared:
        return self.kernels.quantize_stack(self.backend.pad(w.value), **layouts)


def in_whole_slabs(x: Array) -> Array:
    """A matrix or a stack, with zeros after its rows and its columns."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -size % SLAB) for size in x.shape[-2:]])


def _stack(w: Array | Weight, backend: Backend, sent_as: DTypeLike) -> _Stack:
    weight = w if isinstance(w, Weight) else Weight(w)
    prepared, shard = weight.prepared, weight.shard
    if prepared and shard:
        prepared = tuple(backend.gather_weight(operand, shard) for operand in prepared)
    # If it was quantized ahead, nothing reads the value. Only its gradient travels.
    return _Stack(in_whole_slabs(weight.whole(sent_as)), prepared)


def _kept(w: _Stack) -> _Stack:
    """Only what dx needs, so that a weight that was quantized ahead can be freed."""
    return _Stack(None, w.prepared[:1]) if w.prepared else w  # type: ignore[arg-type]


def slab_matmul(
    x: Float[Array, "slots k"],
    w: Float[Array, "groups k n"] | Weight,
    slabs: Slabs,
    backend: Backend,
    kernels: SlabKernels,
    dtype: DTypeLike,
) -> Float[Array, "slots n"]:
    layer = _Layer(backend, kernels, x.dtype, w.dtype, dtype)
    return _matmul(layer, in_whole_slabs(x), _stack(w, backend, x.dtype), slabs)[:, : w.shape[2]]


def _matmul_forward(
    layer: _Layer, x: Array, w: _Stack, slabs: Slabs, for_backward: bool = True
) -> tuple[Array, tuple]:
    x_rows, x_columns = layer.quantize(x, slabs, columns=for_backward)
    return layer.y(x_rows, w, slabs), (x_columns, _kept(w), slabs)


def _matmul_backward(layer: _Layer, residuals: tuple, dy: Array) -> tuple[Array, _Stack, None]:
    x_columns, w, slabs = residuals
    dy_rows, dy_columns = layer.quantize(dy, slabs)
    return layer.dx(dy_rows, w, slabs), layer.dw(x_columns, dy_columns, slabs), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(layer: _Layer, x: Array, w: _Stack, slabs: Slabs) -> Array:
    return _matmul_forward(layer, x, w, slabs, for_backward=False)[0]


_matmul.defvjp(_matmul_forward, _matmul_backward)


@dataclasses.dataclass(frozen=True)
class _Weighted:
    activation: Activation

    def __call__(self, *values: Array) -> list[Array]:
        *segments, weight = values
        return [self.activation.forward(*segments) * weight]


@dataclasses.dataclass(frozen=True)
class _WeightedGradient:
    """The segments' gradients, and the terms of the weight's."""

    activation: Activation

    def __call__(self, *values: Array) -> list[Array]:
        *segments, dy, weight = values
        gradients = self.activation.backward(*segments, dy * weight)
        return [*gradients, dy * self.activation.forward(*segments)]


@dataclasses.dataclass(frozen=True)
class _Mlp:
    up: _Layer
    down: _Layer
    activation: Activation
    kept_as: str

    def activate(self, product: Array, weights: Array, slabs: Slabs, **layouts: bool) -> tuple:
        fn, width = _Weighted(self.activation), product.shape[1] // self.activation.inputs
        return self.down.kernels.quantize([product], slabs, fn, [weights], width=width, **layouts)


def slab_mlp(
    x: Float[Array, "slots k"],
    weights: Float[Array, " slots"],
    up: Array | Weight,
    activation: Activation,
    down: Array | Weight,
    slabs: Slabs,
    backend: Backend,
    kernels: SlabKernels,
    kept_as: str,
) -> Float[Array, "slots n"]:
    """`(activation(x up) * weights) down`, in BF16. Every width is a multiple of 128.

    The activation, the weights and the quantizer are one pass, each way. The backward pass needs
    only what is named `kept_as`: the first product, the weights, and x as dw takes it.
    """
    layers = (_Layer(backend, kernels, x.dtype, w.dtype, x.dtype) for w in (up, down))
    stacks = (_stack(w, backend, x.dtype) for w in (up, down))
    return _mlp(_Mlp(*layers, activation, kept_as), x, weights.astype(jnp.float32), *stacks, slabs)


def _mlp_forward(
    call: _Mlp,
    x: Array,
    weights: Array,
    up: _Stack,
    down: _Stack,
    slabs: Slabs,
    for_backward: bool = True,
) -> tuple[Array, tuple]:
    x_rows, x_columns = call.up.quantize(x, slabs, columns=for_backward)
    product = call.up.y(x_rows, up, slabs)
    y = call.down.y(call.activate(product, weights, slabs, columns=False)[0], down, slabs)
    kept = checkpoint_name((x_columns, product, weights), call.kept_as)
    return y, (*kept, _kept(up), _kept(down), slabs)


def _mlp_backward(call: _Mlp, residuals: tuple, dy: Array) -> tuple:
    x_columns, product, weights, up, down, slabs = residuals
    dy_rows, dy_columns = call.down.quantize(dy, slabs)
    d_inner, fn = call.down.dx(dy_rows, down, slabs), _WeightedGradient(call.activation)
    d_rows, d_columns, d_weights = call.up.kernels.quantize(
        [product, d_inner], slabs, fn, [weights], width=d_inner.shape[1], summed=True
    )
    dx = call.up.dx(d_rows, up, slabs)
    # dx needs nothing from here on, so all of this can run while dx travels.
    inner_columns = call.activate(product, weights, slabs, rows=False)[1]
    d_up = call.up.dw(x_columns, d_columns, slabs)
    return dx, d_weights, d_up, call.down.dw(inner_columns, dy_columns, slabs), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(call: _Mlp, x: Array, weights: Array, up: _Stack, down: _Stack, slabs: Slabs) -> Array:
    return _mlp_forward(call, x, weights, up, down, slabs, for_backward=False)[0]


_mlp.defvjp(_mlp_forward, _mlp_backward)
