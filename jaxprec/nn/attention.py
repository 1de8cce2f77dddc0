"""The part of attention between the projections."""

from jax import Array
from jax.typing import DTypeLike

from jaxprec.nn.flax_options import Unquantized, layer_dtype
from jaxprec.ops.fused_attention import attention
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
        return attention(q, k, v, segment_ids, causal=self.causal, scale=self.scale)
