"""The `data` section of a recipe for structures. Importing it needs no extra."""

import dataclasses
from typing import Literal

from jaxprec.errors import InputError, check_choice

EV_PER_UNIT = {"eV": 1.0, "hartree": 27.211386246, "kcal/mol": 0.0433641042, "kJ/mol": 0.0103642697}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AtomsOptions:
    """What to read, and how to make graphs of it: a recipe's `data` section.

    Attributes:
      path: An extended XYZ file, plain or compressed, with lengths in angstroms.
      eval_path: The held-out file. None holds out `eval_fraction` of `path`.
      eval_max_tokens: The most atoms to hold out, or to score of `eval_path`.
      group_by: A key of the frames. Those that share its value are held out together. None groups
        them by chemical formula.
      cutoff: Atoms nearer than this are neighbours.
      forces_key: None trains on energies alone, as do frames with no forces.
      energy_unit: Of the file's energies, and of its forces for each angstrom.
    """

    format: Literal["extxyz"] = "extxyz"
    path: str
    eval_path: str | None = None
    eval_fraction: float = 0.1
    eval_max_tokens: int = 10_000_000
    group_by: str | None = None
    cutoff: float = 5.0
    energy_key: str = "energy"
    forces_key: str | None = "forces"
    energy_unit: str = "eV"

    def __post_init__(self) -> None:
        check_choice("energy_unit", self.energy_unit, EV_PER_UNIT)
        if not 0 < self.eval_fraction < 1:
            raise InputError(f"eval_fraction must lie between 0 and 1, not {self.eval_fraction}.")
        if self.eval_max_tokens < 1:
            raise InputError(f"eval_max_tokens must be 1 or more, not {self.eval_max_tokens}.")
        if not 0 < self.cutoff <= 20:
            raise InputError(f"cutoff must lie between 0 and 20 angstroms, not {self.cutoff}.")
