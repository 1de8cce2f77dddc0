"""Switching a run in progress between FP32 and BF16 moments."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxprec.errors import InputError
from jaxprec.optim.adam import storage_dtype

State = TypeVar("State")


def cast_moments(state: State, dtype: DTypeLike = jnp.bfloat16) -> State:
    """An optax state with every Adam moment in it cast to `dtype`, and all else as it was.

    Go on from BF16 moments with `adamw` or `scale_by_adam` in place of optax's, which would round
    them to nearest or widen them again. Their states have the same structure.

    Example:
      >>> state = optax.chain(optax.clip(1), optax.adamw(1e-3)).init({"w": jnp.ones(3)})
      >>> cast_moments(state)[1][0].nu["w"].dtype.name
      'bfloat16'
    """
    dtype = storage_dtype("dtype", dtype)

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def cast(node: Any) -> Any:
        if not is_adam(node):
            return node
        mu, nu = jax.tree.map(lambda moment: moment.astype(dtype), (node.mu, node.nu))
        return node._replace(mu=mu, nu=nu)

    if not any(map(is_adam, jax.tree.leaves(state, is_leaf=is_adam))):
        raise InputError(
            f"This {type(state).__name__} holds no optax.ScaleByAdamState. Pass the state that "
            "Adam's init made, or one that was restored into its structure."
        )
    return jax.tree.map(cast, state, is_leaf=is_adam)
