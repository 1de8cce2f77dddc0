"""Everything that a step changes and a checkpoint holds."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxprec.sharding.trees import Tree
from jaxprec.train.spikes import Spikes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Attributes:

    params: FP32, per layer, whatever the policy or mesh.
    variables: The model's state that is not a parameter.
    step: Batches seen, skipped ones included.
    skipped: The steps that changed nothing, because they were not finite or were spikes.
    skipped_in_a_row: The latest ones that were not finite.
    """

    params: Tree
    variables: Tree
    optimizer: Any
    step: Array
    skipped: Array
    skipped_in_a_row: Array
    spikes: Spikes = dataclasses.field(default_factory=Spikes.start)

    @property
    def failed_steps(self) -> int:
        """Those that were skipped because they were not finite."""
        return int(self.skipped) - int(self.spikes.skipped)

    @property
    def last_update(self) -> int:
        """The last step that was finite."""
        return int(self.step) - int(self.skipped_in_a_row)
