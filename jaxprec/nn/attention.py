"""The part of attention between the projections."""

from jax import Array
from jax.typing import DTypeLike

from jaxprec.nn.flax_options import Unquantized, layer_dtype
from jaxprec.ops.context_attention import context_attention
from jaxprec.parallel.context import ContextGroup
from jaxprec.programs.marks import settled


class AttentionCore(Unquantized):
    """Grouped-query attention within packed documents, on the kernel that `use_kernels` chose.

    It has no parameters; it is a module so that a policy can set its dtype. It is never quantized:
    a scale shared by 32 tokens would let later ones change earlier outputs.

    Args:
      scale: Multiplies the scores. None means one over the root of the head's width.
    """

    sequence_parallel = True
    """It stands after a column-parallel kernel, which has gathered the sequences."""
    cp_group = ContextGroup()

    def __init__(
        self, *, causal: bool = True, scale: float | None = None, dtype: DTypeLike | None = None
    ):
        self.causal = causal
        self.scale = scale
        self.dtype = dtype

    @settled()
    def __call__(self, q: Array, k: Array, v: Array, segment_ids: Array | None = None) -> Array:
        """q, k, v: [batch, tokens, heads, width]. A document is a run of equal `segment_ids`."""
        dtype = layer_dtype(self.dtype, q, k, v)
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        return context_attention(
            q, k, v, segment_ids, self.cp_group, causal=self.causal, scale=self.scale
        )
