"""Structures as neighbour graphs, joined and padded to fixed sizes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import ase
import numpy as np
from ase.data import chemical_symbols
from ase.neighborlist import primitive_neighbor_list

from jaxprec.errors import InputError

_GROWTH = 1.4


class Graph(NamedTuple):
    """An edge's vector is `positions[dst] - positions[src] + shifts`."""

    numbers: np.ndarray
    positions: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    shifts: np.ndarray


def to_graph(atoms: ase.Atoms, cutoff: float, where: str) -> Graph:
    """An edge for each pair within `cutoff`, each way, and for each periodic image."""
    cell, periodic = atoms.cell.array, atoms.pbc
    if not (len(atoms) and np.isfinite(atoms.positions).all() and np.isfinite(cell).all()):
        raise InputError(f"{where} must have atoms, with finite positions in a finite cell.")
    if periodic.any() and np.linalg.matrix_rank(cell[periodic]) < periodic.sum():
        raise InputError(f'{where} is periodic, but has no cell. Add a Lattice, or pbc="F F F".')
    # Near the origin, FP32 positions lose least.
    positions = atoms.get_positions(wrap=periodic.any())
    positions -= positions.mean(0)
    box = atoms.cell.complete().array
    # ASE finds neighbours by cutting the cell into bins, so open directions need a size too.
    extent = 2 * np.abs(positions).max() * math.sqrt(3) + cutoff
    box[~periodic] *= extent / np.linalg.norm(box[~periodic], axis=1, keepdims=True)
    src, dst, images, lengths = primitive_neighbor_list(
        "ijSd", periodic, box, positions + box.sum(0) / 2, cutoff
    )
    if (lengths < 1e-4).any():
        pair = src[lengths.argmin()] + 1, dst[lengths.argmin()] + 1
        raise InputError(f"{where} has atoms {pair[0]} and {pair[1]} in one place. Remove one.")
    shifts = (images @ box).astype(np.float32)
    return Graph(atoms.numbers, positions.astype(np.float32), src, dst, shifts)


def check_elements(numbers: np.ndarray, known: Collection[int], where: str) -> None:
    if unknown := sorted(set(numbers.tolist()) - set(known)):
        new, old = (", ".join(chemical_symbols[z] for z in zs) for zs in (unknown, known))
        raise InputError(
            f"{where} has {new}, which training did not see; it saw {old or 'no element'}. "
            "Train on data that has every element."
        )


def padded_size(count: int, smallest: int) -> int:
    """The first size that holds `count`, of a ladder that rises by 40% a rung."""
    size = smallest
    while size < count:
        size = math.ceil(size * _GROWTH)
    return size


def pad_graphs(
    graphs: Sequence[Graph], atoms: int, edges: int, frames: int | None = None
) -> dict[str, np.ndarray]:
    """One graph of those sizes. Padding points one past the last frame, or the last atom."""
    frames = len(graphs) if frames is None else frames
    row: dict[str, np.ndarray] = {
        "numbers": np.zeros(atoms, np.int32),
        "positions": np.zeros((atoms, 3), np.float32),
        "frames": np.full(atoms, frames, np.int32),
        "src": np.zeros(edges, np.int32),
        "dst": np.full(edges, atoms, np.int32),
        "shifts": np.zeros((edges, 3), np.float32),
        "sizes": np.zeros(frames, np.int32),
    }
    atom = edge = 0
    for index, graph in enumerate(graphs):
        own, links = slice(atom, atom + len(graph.numbers)), slice(edge, edge + len(graph.src))
        row["numbers"][own], row["positions"][own] = graph.numbers, graph.positions
        row["frames"][own], row["sizes"][index] = index, len(graph.numbers)
        row["src"][links], row["dst"][links] = graph.src + atom, graph.dst + atom
        row["shifts"][links] = graph.shifts
        atom, edge = own.stop, links.stop
    return row
