"""The task of fitting an interatomic potential."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprec.errors import InputError
from jaxprec.train.tasks.task import Batch, Task, per


class EnergyAndForces(Task):
    """Weighted mean squared errors: of each frame's energy an atom, and of each force component.

    It takes batches of `AtomsData`. The model gives a graph's energies when called, and those with
    its forces from `energies_and_forces`.
    """

    def __init__(self, *, energy_weight: float = 1.0, force_weight: float = 1.0):
        if not (energy_weight >= 0 and force_weight >= 0 and energy_weight + force_weight):
            raise InputError(
                "energy_weight and force_weight must be 0 or more, and not both 0, but are "
                f"{energy_weight} and {force_weight}."
            )
        self.energy_weight, self.force_weight = energy_weight, force_weight

    def counts(self, batch: Batch) -> Mapping[str, Array]:
        counts = {"tokens": batch["sizes"].sum(), "frames": (batch["sizes"] > 0).sum()}
        return counts | ({"forces": 3 * batch["has_forces"].sum()} if "forces" in batch else {})

    def loss(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> tuple[Array, Mapping[str, Any]]:
        graph, side = _joined(batch), {}
        if "forces" in graph:
            energies, forces = model.energies_and_forces(graph)
            errors = jnp.where(graph["has_forces"][:, None], forces - graph["forces"], 0)
            side["force_mse"] = per(jnp.square(errors).sum(), counts["forces"])
        else:
            energies = model(graph)
        errors = per(energies - graph["energies"], graph["sizes"])
        side["energy_mse"] = per(jnp.square(errors).sum(), counts["frames"])
        of_forces = self.force_weight * side.get("force_mse", 0)
        return self.energy_weight * side["energy_mse"] + of_forces, side

    def evaluate(
        self, model: Any, batch: Batch, counts: Mapping[str, Array]
    ) -> Mapping[str, Array]:
        loss, side = self.loss(model, batch, counts)
        return {"loss": loss, **side}


def _joined(batch: Batch) -> dict[str, Array]:
    """The rows as one graph."""
    graph = {name: jnp.asarray(values) for name, values in batch.items()}
    rows = len(graph["sizes"])
    for name, target in [("frames", "sizes"), ("src", "numbers"), ("dst", "numbers")]:
        size = graph[target].shape[1]
        moved = graph[name] + size * jnp.arange(rows, dtype=graph[name].dtype)[:, None]
        graph[name] = jnp.where(graph[name] < size, moved, rows * size)
    return {name: values.reshape(-1, *values.shape[2:]) for name, values in graph.items()}
