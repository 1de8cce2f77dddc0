"""What the loop asks of a learning problem, and next-token prediction."""

import abc
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprec.ops.loss import cross_entropy

Batch = Any
"""A pytree of arrays whose first dimension is the batch."""


class Task(abc.ABC):
    """A loss that is a sum over a batch, divided by counts taken over the whole batch.

    Micro-batches and devices then change nothing but the order of the additions.
    """

    @abc.abstractmethod
    def counts(self, batch: Batch) -> Mapping[str, Array]:
        """Scalars that add up over rows. The one named "tokens" gives `tokens_per_second`."""

    @abc.abstractmethod
    def loss(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> tuple[Array, Mapping[str, Any]]:
        """The share of the loss that these rows make up, and any side outputs.

        `batch` is one device's part of one micro-batch; `counts` are the whole batch's. Side
        outputs are added up like the loss, and those that are scalars are logged.
        """

    def after_step(self, model: Any, side: Mapping[str, Any]) -> None:  # noqa: B027
        """Change, in place, variables of the updated model that are not parameters."""


class CausalLM(Task):
    """Mean cross-entropy of `model(input_ids, segment_ids)` over the labels that are 0 or more."""

    def counts(self, batch: Batch) -> Mapping[str, Array]:
        return {"tokens": (batch["segment_ids"] != 0).sum(), "targets": (_labels(batch) >= 0).sum()}

    def loss(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> tuple[Array, Mapping[str, Any]]:
        logits = model(batch["input_ids"], batch["segment_ids"])
        total = cross_entropy(logits, _labels(batch)).sum()
        return total / jnp.maximum(counts["targets"], 1).astype(total.dtype), {}


def _labels(batch: Batch) -> Array:
    return jnp.where(batch["segment_ids"] != 0, batch["labels"], -1)
