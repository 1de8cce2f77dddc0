"""Choosing the held-out frames, and finding their copies among the rest."""

import collections
import hashlib
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import ase
import numpy as np
from scipy.spatial import KDTree

from jaxprec.data.atoms.graphs import to_graph
from jaxprec.data.atoms.options import AtomsOptions
from jaxprec.data.readers.extxyz import Frame
from jaxprec.errors import InputError, suggest

_ROUNDING = 6e-4
"""In angstroms. Writing three decimals moves a coordinate by up to 5e-4."""


class FrameSplit(NamedTuple):
    """`train` has places in the training file, and `corrections` are as a `Dataset`'s."""

    train: list[int]
    held_out: list[Frame]
    description: str
    corrections: list[str]


def split_frames(
    frames: list[Frame], others: list[Frame] | None, options: AtomsOptions
) -> FrameSplit:
    """`others` are the frames of `options.eval_path`.

    An isolated atom is never held out: it is the only frame that gives its element's own energy.
    """
    source, corrections = others or frames, list[str]()
    isolated = {index for index, frame in enumerate(source) if _is_isolated(frame, options.cutoff)}
    if others is None:
        groups, note = _hold_out(frames, options, isolated)
        if isolated and groups != _hold_out(frames, options, (), strict=False)[0]:
            corrections.append("isolated_atoms")
    else:
        by_digest = sorted(range(len(others)), key=lambda index: frame_digest(others[index]))
        groups, note = [[index] for index in by_digest if index not in isolated], "data.eval_path"
        if isolated:
            corrections.append("isolated_in_file")
    if not groups:
        raise InputError(
            f"{options.eval_path or options.path} has only isolated atoms, which are never held "
            "out. Give a file with other frames too."
        )
    scored, withheld = _first_atoms(source, groups, options.eval_max_tokens)
    if len(scored) < sum(map(len, groups)):
        note += ", cut down to data.eval_max_tokens"
        corrections.append("capped_file" if others else "capped")
    unseen = [source[index] for index in (itertools.chain(*groups) if others else withheld)]
    copies = _find_copies(frames, unseen).union(() if others else withheld)
    exact = set(map(frame_digest, unseen))
    if any(frame_digest(frames[index]) not in exact for index in copies):
        corrections.append("near_copies")
    train = [index for index in range(len(frames)) if index not in copies]
    if shared := len(copies) - (0 if others else len(withheld)):
        lost = shared / (shared + len(train))
        note += f"; {shared:,} copies of them, {lost:.2%} of the rest, are left out of training"
    return FrameSplit(train, [source[index] for index in sorted(scored)], note, corrections)


def fingerprint(frames: list[Frame]) -> str:
    return hashlib.sha256(b"".join(map(frame_digest, frames))).hexdigest()[:16]


def frame_digest(frame: Frame) -> bytes:
    atoms = frame.atoms
    forces = np.zeros(0) if frame.forces is None else frame.forces
    fields = atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, frame.energy, forces
    return hashlib.sha256(b"".join(np.asarray(x, "<f8").tobytes() for x in fields)).digest()


def _find_copies(frames: list[Frame], of: Iterable[Frame]) -> set[int]:
    """The frames with the atoms and the cell of one of those, within rounding and in any order."""
    kinds = collections.defaultdict(list)
    for atoms, *_ in of:
        for form in _forms(atoms):
            kinds[_kind(atoms)].append((form, _outline(atoms, form)))
    trees = {kind: KDTree([outline for _, outline in own]) for kind, own in kinds.items()}

    def is_copy(atoms: ase.Atoms) -> bool:
        return (kind := _kind(atoms)) in kinds and any(
            KDTree(kinds[kind][near][0]).query(form, p=np.inf)[0].max() <= _ROUNDING
            for form in _forms(atoms)
            for near in trees[kind].query_ball_point(_outline(atoms, form), _ROUNDING, p=np.inf)
        )

    return {index for index, frame in enumerate(frames) if is_copy(frame.atoms)}


def _kind(atoms: ase.Atoms) -> bytes:
    return np.sort(atoms.numbers).tobytes() + atoms.pbc.tobytes()


def _forms(atoms: ase.Atoms) -> list[np.ndarray]:
    """Each atom's number and position: as written, and wrapped into the cell if that moves any."""
    lattice, forms = atoms.cell.array[atoms.pbc], [atoms.positions]
    if not (np.isfinite(atoms.positions).all() and np.isfinite(lattice).all()):
        return []  # `to_graph` refuses it.
    # The margin keeps an atom on a face of the cell there, however it was rounded.
    if len(lattice) and (cells := np.floor(forms[0] @ np.linalg.pinv(lattice) + 1e-3)).any():
        forms.append(forms[0] - cells @ lattice)
    return [np.column_stack([atoms.numbers, positions]) for positions in forms]


def _outline(atoms: ase.Atoms, form: np.ndarray) -> np.ndarray:
    """The cell, and each element's x, y and z sorted apart, which no order of atoms changes."""
    axes = [x[np.lexsort((x, atoms.numbers))] for x in form.T[1:]]
    return np.concatenate([atoms.cell.array[atoms.pbc].ravel(), *axes])


def _is_isolated(frame: Frame, cutoff: float) -> bool:
    atoms = frame.atoms
    return len(atoms) == 1 and (
        str(atoms.info.get("config_type")).lower().replace("_", "") == "isolatedatom"
        or not len(to_graph(atoms, cutoff, frame.where).src)
    )


def _first_atoms(
    frames: list[Frame], groups: list[list[int]], most: int
) -> tuple[list[int], list[int]]:
    """The first frames, up to `most` atoms; and those with the rest of their groups."""
    scored: list[int] = []
    withheld: list[int] = []
    for group in groups:
        for place, index in enumerate(group):
            if (most := most - len(frames[index].atoms)) < 0 and scored:
                return scored, withheld + group * bool(place)
            scored.append(index)
        withheld += group
    return scored, withheld


def _hold_out(
    frames: list[Frame], options: AtomsOptions, never: Collection[int], strict: bool = True
) -> tuple[list[list[int]], str]:
    """Whole groups, chosen by a hash of their names; or, if those will not do, the last frames."""
    key, groups = options.group_by, collections.defaultdict(list)
    for index, (atoms, *_, where) in enumerate(frames):
        if key is not None and key not in atoms.info and index not in never and strict:
            raise InputError(
                f"{where}: data.group_by is {key!r}, which this frame lacks. "
                f"{suggest(key, atoms.info)}"
            )
        name = atoms.get_chemical_formula() if key is None else str(atoms.info.get(key))
        groups[name].append(index)
    elements = {
        name: {int(z) for index in members for z in frames[index].atoms.numbers}
        for name, members in groups.items()
    }
    left = collections.Counter(z for own in elements.values() for z in own)
    target, count = options.eval_fraction * len(frames), 0
    held: list[list[int]] = []
    for name in sorted(groups, key=lambda name: hashlib.sha256(name.encode()).digest()):
        members = [index for index in groups[name] if index not in never]
        fits = count + len(groups[name]) / 2 <= target
        if members and fits and all(left[z] > 1 for z in elements[name]):
            left.subtract(elements[name])
            held.append(members)
            count += len(members)
    if count >= target / 2:
        return held, f"{len(held)} of {len(groups)} values of {key or 'the formula'}"
    if key is not None and strict:
        raise InputError(
            f"No whole values of data.group_by ({key!r}) come near {options.eval_fraction:.0%} of "
            "the frames and leave every element in training. Change data.eval_fraction."
        )
    last = [[index] for index in reversed(range(len(frames))) if index not in never]
    return last[: max(round(target), 1)], "the last frames"
