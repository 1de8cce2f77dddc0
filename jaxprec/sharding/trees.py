"""A model's arrays as nested dicts, and the paths into them."""

from typing import Any

import jax
from flax import nnx

Tree = dict[Any, Any]
"""Nested dicts of arrays, keyed as the model's attributes are: `["layers"][17]["mlp"]...`."""


def split_model(model: nnx.Module) -> tuple[Tree, Tree]:
    """A model's parameters and its other variables."""
    params, variables = nnx.state(model, nnx.Param, ...)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(variables)


def tree_path(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
