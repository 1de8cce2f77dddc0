"""What a number format's back end supplies to the matmul, and the plain floating-point one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Int

from jaxprec.errors import InputError
from jaxprec.matmul.dither import Dither, mix
from jaxprec.matmul.dot import rounded_dot
from jaxprec.matmul.slabs import Slabs
from jaxprec.matmul.weight import Operand, Prepared, Shard
from jaxprec.parallel.collectives import Axes
from jaxprec.programs.xla_cpu import apart_from_transposes

Role = Literal["x", "w", "dy"]
"""An operand's role in y = x w: the input, the weight, or the gradient of the output."""
Contract = tuple[int, int]
"""The dimension of a GEMM's left operand that is contracted, and that of its right."""


class Groups(NamedTuple):
    """Group g is rows `starts[g]` to `ends[g]`. The first starts at 0, and each where one ends."""

    starts: Int[Array, " groups"]
    ends: Int[Array, " groups"]


@dataclasses.dataclass(frozen=True)
class Backend:
    """Two primitives, `quantize` and `gemm`, and a few facts about them."""

    dtype: DTypeLike = jnp.bfloat16
    """What `quantize` takes."""
    stochastic: bool = dataclasses.field(default=False, kw_only=True)
    """Whether it rounds gradients stochastically. Then `quantize` gets a `dither` for each."""
    name: ClassVar[str]
    block: ClassVar[int] = 1
    """Both dimensions of a matrix are zero-padded to a multiple of this."""
    rows_per_scale: ClassVar[int] = 1
    """A matrix that is quantized some rows at a time must be split at multiples of this."""
    custom_calls: ClassVar[bool] = False
    """Whether the kernels are opaque to `vmap` and to the partitioner."""
    one_weight_layout: ClassVar[bool] = False
    """Whether a weight has the same bytes along its rows as along its columns."""
    quantizes_before_any_gather: ClassVar[bool] = False
    """Whether that one layout is also what travels in the gather that is made once a step."""

    def obstacle(self, device: Any) -> str | None:
        """Why this back end cannot run on `device`, or None if it can."""
        return None

    def pad(self, x: Array, shard: Shard | None = None) -> Array:
        """A matrix or a stack as `quantize` takes it, but for its sharded dimension."""
        widths = [(0, 0)] * (x.ndim - 2) + [(0, -size % self.block) for size in x.shape[-2:]]
        if shard:
            widths[shard.dim] = (0, 0)
        return jnp.pad(x.astype(self.dtype), widths)

    def quantize(
        self,
        x: Array,
        role: Role,
        *,
        rows: bool = True,
        columns: bool = True,
        stored: bool = False,
        axes: Axes = (),
        statistic: Any = None,
        dither: Dither | None = None,
    ) -> tuple[Operand, Operand]:
        """`x` in blocks along its rows, and along its columns. One not asked for may be None.

        Args:
          stored: The result will be kept or sent, so it should be compact.
          axes: The mesh or `vmap` axes over which `x` is a shard of a larger tensor.
          statistic: If `x` is some of a group's rows, that group's entry of `group_statistics`.
          dither: The random bits of a gradient, for a back end that is `stochastic`.
        """
        raise NotImplementedError

    def quantize_joined(self, segments: Sequence[Array]) -> tuple[Operand, Operand]:
        """Both forms of the dy whose columns are `segments`, each of them whole blocks."""
        return self.quantize(jnp.concatenate(segments, axis=1), "dy")

    def quantize_dithered(
        self, segments: Sequence[Array], dither: Dither, axes: Axes
    ) -> tuple[Operand, Operand]:
        """Likewise for a back end that is `stochastic`, from segments of any widths."""
        dy = self.pad(jnp.concatenate(segments, axis=1))
        return self.quantize(dy, "dy", axes=axes, dither=dither)

    def gemm(self, a: Operand, b: Operand, contract: Contract, dtype: DTypeLike) -> Array:
        """The product of two results of `quantize`, each in blocks along its contracted axis."""
        raise NotImplementedError

    def rescale(self, operand: Operand, factor: float) -> Operand | None:
        """`operand` times `factor`, if its scales can take that and so save a pass."""
        return None

    def quantize_weight(self, w: Array, shard: Shard | None) -> Prepared | None:
        """A shard of a weight, or of a stack of them. None if it must be gathered first."""
        if shard and w.shape[shard.dim] % self.block:
            return None
        if w.ndim == 2:
            return self.quantize(self.pad(w), "w", stored=True)

        def each(layer: Array) -> Prepared | None:
            return self.quantize_weight(layer, shard)

        # In a loop, XLA:CPU would convert the whole quantized stack for each layer.
        return lax.map(each, w) if self.custom_calls else jax.vmap(each)(w)

    def gather_weight(self, operand: Operand, shard: Shard) -> Operand:
        """The whole of a weight that `quantize_weight` gave a shard of."""
        gather = shard.gather_elements if self.one_weight_layout else shard.gather
        return gather(operand, self.block)

    def checksum(self, w: Operand) -> Array:
        """Of each matrix of a quantized weight. Shards' checksums add up to the whole's."""
        elements = jax.tree.leaves(w)[0]
        bits = lax.bitcast_convert_type(elements, jnp.dtype(f"uint{8 * elements.dtype.itemsize}"))
        return mix(bits.astype(jnp.uint32)).sum(-2, jnp.uint32).sum(-1, jnp.uint32)

    def group_statistics(self, x: Array, groups: Groups) -> Any:
        """What quantizing some of a group's rows needs to know of them all, for each group."""
        return None

    def slab_kernels(self) -> "SlabKernels | None":
        """Its grouped GEMM, if it has one that needs each group padded."""
        return None


class SlabKernels(Protocol):
    """A grouped GEMM and its quantizers. They see one device's arrays, in multiples of 128.

    An attribute `multiple` asks for slabs of a larger one.
    """

    def quantize(
        self,
        inputs: Sequence[Array],
        slabs: Slabs,
        fn: Callable[..., Sequence[Array]] | None = None,
        row_values: Sequence[Array] = (),
        **options: Any,
    ) -> tuple[Operand, Operand, Array | None]:
        """The one input along its rows and its columns, or else `fn`'s results, joined.

        Args:
          fn: Elementwise in FP32, of each input's segments and then of `row_values`.
          options: The segments' `width`; `rows=False` or `columns=False`; and `summed=True` if
            `fn`'s last result is instead added along each row, and returned third. A stochastic
            back end's gradient also gets `role="dy"`, and a `dither` with a key for each group.
        """

    def quantize_stack(self, w: Array, **layouts: bool) -> Prepared:
        """Likewise each matrix of a weight. The results keep its leading dimensions."""

    def gemm(
        self, a: Operand, b: Operand, contract: Contract, slabs: Slabs, dtype: DTypeLike
    ) -> Array:
        """Each slab of `a` times its matrix of the stack `b`, or for (0, 0) its slab of `b`."""


@runtime_checkable
class GroupedKernels(Protocol):
    """The three passes of the experts' matmul. A back end that lacks them gets a loop of GEMMs.

    `x` and `dy` come from `Backend.pad`. The stack `w` is padded and quantized if the back end has
    `one_weight_layout`, and otherwise plain. Rows past the last group give zeros.
    """

    def grouped_forward(
        self, x: Array, w: Operand, groups: Groups, dtype: DTypeLike
    ) -> tuple[Array, Any]:
        """y, and what the backward pass needs of `x`."""

    def grouped_backward(
        self,
        residual: Any,
        w: Operand,
        dy: Array,
        groups: Groups,
        dtypes: Sequence[DTypeLike],
        dither: Dither | None = None,
    ) -> tuple[Array, Array]:
        """dx and dw, in `dtypes`. `dither` has a key for each group."""


@dataclasses.dataclass(frozen=True)
class Native(Backend):
    """Operands as they are, accumulated in FP32 or wider."""

    name: ClassVar[str] = "native"

    def quantize(self, x: Array, role: Role, **_: Any) -> tuple[Array, Array]:
        return x, x

    def gemm(self, a: Array, b: Array, contract: Contract, dtype: DTypeLike) -> Array:
        y = rounded_dot(a, b, (((contract[0],), (contract[1],)), ((), ())), dtype)
        return apart_from_transposes(y) if a.dtype == jnp.bfloat16 and contract[0] else y


@dataclasses.dataclass(frozen=True)
class Quantizing(Backend):
    """A back end of a format, whose operands are bit patterns.

    Its `gemm` emulates: operands that are not yet arrays are dequantized to BF16. Where that is
    exact, only the order of the additions differs from native hardware.
    """

    def pad(self, x: Array, shard: Shard | None = None) -> Array:
        return super().pad(_first_order(x), shard)

    def gemm(self, a: Operand, b: Operand, contract: Contract, dtype: DTypeLike) -> Array:
        a, b = (x if isinstance(x, Array) else x.dequantize(jnp.bfloat16) for x in (a, b))
        return Native().gemm(a, b, contract, dtype)


@jax.custom_jvp
def _first_order(x: Array) -> Array:
    return x


@_first_order.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    # Bit patterns have no derivative, so autodiff would return zeros without a word.
    raise InputError(
        "A quantized matmul has first derivatives only, but its gradient is being differentiated. "
        'Use matmul="native" for this layer.'
    )
