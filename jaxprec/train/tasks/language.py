"""The two language-model tasks."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprec.errors import InputError
from jaxprec.ops.loss import cross_entropy
from jaxprec.ops.packing import look_ahead
from jaxprec.parallel.tensor import ONE_DEVICE
from jaxprec.train.tasks.task import Batch, Task, per


class _TokenPrediction(Task):
    """Mean cross-entropy of `model(input_ids, segment_ids)` over the labels that are 0 or more."""

    sequence_parallel = True

    def counts(self, batch: Batch) -> Mapping[str, Array]:
        real = batch["segment_ids"] != 0
        return {"tokens": real.sum(), "targets": (real & (batch["labels"] >= 0)).sum()}

    def loss(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> tuple[Array, Mapping[str, Any]]:
        logits = model(batch["input_ids"], batch["segment_ids"])
        return _mean_loss(logits, batch["labels"], batch["segment_ids"], counts), {}


class MaskedLM(_TokenPrediction):
    """Mean cross-entropy at the positions that `SequenceData(..., masked=True)` selects."""


class CausalLM(_TokenPrediction):
    """Mean cross-entropy of `model(input_ids, segment_ids)` over the labels that are 0 or more.

    The options reach only models with experts or multi-token prediction. The held-out loss is the
    next token's alone.

    Args:
      mtp_weight: Of the further tokens' loss, averaged over the depths.
      balance_weight: Of the sequence balance loss, summed over the layers.
      bias_rate: How far each router's bias moves in a step.
    """

    sequence_parallel = True

    def __init__(
        self, *, mtp_weight: float = 0.1, balance_weight: float = 1e-4, bias_rate: float = 1e-3
    ):
        self.mtp_weight, self.balance_weight, self.bias_rate = mtp_weight, balance_weight, bias_rate
        for name in ("mtp_weight", "balance_weight", "bias_rate"):
            if not (value := getattr(self, name)) >= 0:
                raise InputError(f"{name} must be 0 or more, not {value}.")

    def loss(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> tuple[Array, Mapping[str, Any]]:
        if not _has_side_outputs(model):
            return super().loss(model, batch, counts)
        labels, segment_ids = jnp.asarray(batch["labels"]), jnp.asarray(batch["segment_ids"])
        hidden, side = model.features(batch["input_ids"], segment_ids)
        terms = {
            "next_token_loss": _mean_loss(model.logits(hidden), labels, segment_ids, counts),
            "balance_loss": per(side["balance_loss"], counts["tokens"]),
        }
        loss = terms["next_token_loss"] + self.balance_weight * terms["balance_loss"]
        group = getattr(model, "tp_group", ONE_DEVICE)
        if further := [
            _mean_loss(model.logits(state), *look_ahead(labels, segment_ids, depth, group), counts)
            for depth, state in enumerate(side["mtp_hidden"], 1)
        ]:
            terms["mtp_loss"] = jnp.stack(further).mean()
            loss += self.mtp_weight * terms["mtp_loss"]
        tokens = (segment_ids != 0).sum(dtype=jnp.float32)
        terms["expert_rounds"] = per(side["expert_rounds"] * tokens, counts["tokens"])
        return loss, terms | {name: side[name] for name in ("expert_load", "expert_overflow")}

    def evaluate(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> Mapping[str, Array]:
        loss, side = self.loss(model, batch, counts)
        return {"loss": side.get("next_token_loss", loss)}

    def after_step(self, model: Any, side: Mapping[str, Any]) -> Mapping[str, Array] | None:
        if not (_has_side_outputs(model) and side["expert_load"]):
            return None
        model.rebalance(side["expert_load"], self.bias_rate)
        metrics = {}
        for layer, load in side["expert_load"].items():
            over_even = per(load.astype(jnp.float32) * len(load), load.sum())
            metrics[f"expert_load_max/{layer}"] = over_even.max()
            metrics[f"expert_load_min/{layer}"] = over_even.min()
        return metrics


def _has_side_outputs(model: Any) -> bool:
    return getattr(model, "has_side_outputs", False)


def _mean_loss(
    logits: Array, labels: Array, segment_ids: Array, counts: Mapping[str, Array]
) -> Array:
    total = cross_entropy(logits, jnp.where(segment_ids != 0, labels, -1)).sum()
    return per(total, counts["targets"])
