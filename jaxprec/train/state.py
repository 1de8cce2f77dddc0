"""Everything that a step changes and a checkpoint holds."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxprec.sharding.trees import Tree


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

    @property
    def last_update(self) -> int:
        """The last step that was not skipped."""
        return int(self.step) - int(self.skipped_in_a_row)
