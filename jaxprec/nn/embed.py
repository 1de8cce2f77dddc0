"""The embedding table."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxprec.matmul import Weight
from jaxprec.nn.flax_hooks import DenseHooks
from jaxprec.nn.flax_options import refuse_own_hooks, value_of
from jaxprec.ops.linear import linear
from jaxprec.ops.scatter import gather
from jaxprec.programs.marks import settled


class Embed(nnx.Embed):
    """`nnx.Embed` whose gradient is added in FP32.

    Flax narrows the table and then looks up, so its gradient is a BF16 scatter. This narrows the
    rows that it has looked up.
    """

    sequence_parallel = True

    def __init__(self, num_embeddings: int, features: int, *, rngs: nnx.Rngs, **flax_options: Any):
        super().__init__(num_embeddings, features, rngs=rngs, **flax_options)
        refuse_own_hooks(self, "nn.Embed", "nnx.Embed")

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        rows = look_up(whole_table(self), inputs, self.dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(
        self,
        query: Array,
        out_sharding: Any = None,
        *,
        preferred_element_type: DTypeLike | None = None,
    ) -> Array:
        """`query`'s product with every row: the logits of a tied output head."""
        logits = attend(whole_table(self), query, self.dtype, preferred_element_type)
        return logits if out_sharding is None else jax.sharding.reshard(logits, out_sharding)


@settled()
def look_up(table: Array, ids: Array, dtype: DTypeLike | None) -> Array:
    """As in Flax, a table of one row gives it for every id."""
    return gather(table, jnp.zeros_like(ids) if len(table) == 1 else ids, dtype=dtype)


@settled()
def attend(
    table: Array, query: Array, dtype: DTypeLike | None, out_dtype: DTypeLike | None = None
) -> Array:
    hooks = DenseHooks(dtype, "native", out_dtype)
    query, kernel, _ = hooks.promote(query, table.T, None)
    return linear(query, kernel, dtype=hooks.dtype, out_dtype=hooks.out_dtype)


def whole_table(layer: Embed) -> Array:
    table = value_of(layer.embedding)
    return table.whole(sent_as=layer.dtype) if isinstance(table, Weight) else table
