"""Everything that a step changes and a checkpoint holds."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jax import Array

Tree = dict[Any, Any]
"""Nested dicts of arrays, keyed as the model's attributes are: `["layers"][17]["mlp"]...`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Attributes:

    params: FP32, per layer, whatever the policy or mesh.
    variables: The model's state that is not a parameter.
    step: Batches seen, skipped ones included.
    """

    params: Tree
    variables: Tree
    optimizer: Any
    step: Array
    skipped: Array
    skipped_in_a_row: Array


def split_model(model: nnx.Module) -> tuple[Tree, Tree]:
    """A model's parameters and its other variables."""
    params, variables = nnx.state(model, nnx.Param, ...)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(variables)


def tree_path(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
