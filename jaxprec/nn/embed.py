"""The embedding table."""

from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxprec.matmul import Weight
from jaxprec.nn.flax_options import refuse_unsupported
from jaxprec.ops.linear import linear
from jaxprec.ops.scatter import gather


class Embed(nnx.Embed):
    """`nnx.Embed` whose gradient is added in FP32.

    Flax narrows the table and then looks up, so its gradient is a BF16 scatter. This narrows the
    rows that it has looked up.
    """

    def __init__(self, num_embeddings: int, features: int, *, rngs: nnx.Rngs, **flax_options: Any):
        super().__init__(num_embeddings, features, rngs=rngs, **flax_options)
        refuse_unsupported(self, nnx.Embed)

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        rows = gather(self._table(), inputs, dtype=self.dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(
        self,
        query: Array,
        out_sharding: Any = None,
        *,
        preferred_element_type: DTypeLike | None = None,
    ) -> Array:
        """`query`'s product with every row: the logits of a tied output head."""
        return linear(
            query,
            self._table().T,
            dtype=self.dtype,
            out_dtype=preferred_element_type,
            out_sharding=out_sharding,
        )

    def _table(self) -> Array:
        table = self.embedding.get_value()
        return table.whole(sent_as=self.dtype) if isinstance(table, Weight) else table
