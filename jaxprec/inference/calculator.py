"""A trained potential as an ASE calculator."""

import functools
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import ase
import jax
import jax.numpy as jnp
import numpy as np
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress
from flax import nnx
from jax import Array

from jaxprec.data.atoms.graphs import check_elements, pad_graphs, padded_size, to_graph
from jaxprec.errors import InputError
from jaxprec.files import PathLike
from jaxprec.inference.saved import SavedStep
from jaxprec.models.tpconv.potential import Graph, Potential


class Calculator(calculator.Calculator):
    """Energy, forces and, for a cell with a volume, stress.

    Args:
      source: A run folder, whose model then runs in FP32, or a `Potential`.
      step: Of the run: a number, "last" or "best".
    """

    implemented_properties: ClassVar = ["energy", "free_energy", "forces", "stress"]

    def __init__(self, source: PathLike | Potential, step: int | str = "last"):
        super().__init__()
        if isinstance(source, str | os.PathLike):
            source = SavedStep(source, str(step), {"tpconv": Potential}).load()
        self._config = source.config
        graphdef, state = nnx.split(source)
        self._model = graphdef, jax.device_put(state)

    def calculate(
        self,
        atoms: ase.Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        atoms, config = self.atoms, self._config
        if atoms is None:
            raise InputError("The calculator has no atoms. Attach it with atoms.calc = calculator.")
        check_elements(atoms.numbers, config.elements, "The structure")
        graph = to_graph(atoms, config.cutoff, "The structure")
        # A few sizes serve a whole simulation, so little is compiled.
        row = pad_graphs([graph], padded_size(len(atoms), 8), padded_size(len(graph.src), 64))
        energy, (d_positions, d_strain) = jax.device_get(_derivatives(*self._model, row))
        isolated = dict(zip(config.elements, config.element_energies, strict=True))
        total = float(energy) + sum(isolated[number] for number in atoms.numbers)
        forces = -np.array(d_positions[: len(atoms)], np.float64)
        self.results = {"energy": total, "free_energy": total, "forces": forces}
        if atoms.cell.rank == 3:
            self.results["stress"] = full_3x3_to_voigt_6_stress(d_strain / atoms.get_volume())


@functools.partial(jax.jit, static_argnums=0)
def _derivatives(graphdef: Any, state: Any, graph: Graph) -> tuple[Array, tuple[Array, Array]]:
    def energy(positions: Array, strain: Array) -> Array:
        vectors = {"positions": positions, "shifts": graph["shifts"]}
        moved = {k: x + jnp.matmul(x, strain, precision="highest") for k, x in vectors.items()}
        return nnx.merge(graphdef, state)({**graph, **moved})[0]

    positions = graph["positions"]
    return jax.value_and_grad(energy, (0, 1))(positions, jnp.zeros((3, 3), positions.dtype))
