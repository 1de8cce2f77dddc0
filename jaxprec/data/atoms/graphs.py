"""Structures as neighbour graphs, joined and padded to fixed sizes."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import ase
import numpy as np
from ase.data import chemical_symbols
from scipy.spatial import KDTree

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
    shifts = _shifts(positions, cell[periodic], cutoff)
    images = KDTree((shifts[:, None] + positions[None]).reshape(-1, 3), balanced_tree=False)
    pairs = KDTree(positions).sparse_distance_matrix(images, cutoff, output_type="ndarray")
    # The first image is the frame itself.
    pairs = pairs[(pairs["i"] != pairs["j"]) & (pairs["v"] < cutoff)]
    pairs = pairs[np.lexsort([pairs["j"], pairs["i"]])]
    src, lengths, (image, dst) = pairs["i"].copy(), pairs["v"], divmod(pairs["j"], len(atoms))
    if (lengths < 1e-4).any():
        pair = src[lengths.argmin()] + 1, dst[lengths.argmin()] + 1
        raise InputError(f"{where} has atoms {pair[0]} and {pair[1]} in one place. Remove one.")
    positions, shifts = positions.astype(np.float32), shifts.astype(np.float32)
    return Graph(atoms.numbers, positions, src, dst, shifts[image])


def _shifts(positions: np.ndarray, lattice: np.ndarray, cutoff: float) -> np.ndarray:
    """Zero, and every other sum of `lattice` vectors that can bring two atoms within `cutoff`."""
    reciprocal = np.linalg.pinv(lattice)
    reach = np.ptp(positions @ reciprocal, axis=0) + cutoff * np.linalg.norm(reciprocal, axis=0)
    steps = (sorted(range(-int(cells), int(cells) + 1), key=abs) for cells in reach)
    return np.array(list(itertools.product(*steps))) @ lattice


def check_elements(numbers: np.ndarray, known: Collection[int], where: str) -> None:
    if unknown := sorted(set(numbers.tolist()) - set(known)):
        new, old = (", ".join(chemical_symbols[z] for z in zs) for zs in (unknown, known))
        raise InputError(
            f"{where} has {new}, which training did not see; it saw {old or 'no element'}. "
            "Train on data that has every element."
        )


def padded_size(count: int, size: int) -> int:
    """The first size that holds `count`, in a series that grows from `size` by 40% a step."""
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
