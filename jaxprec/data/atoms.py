"""Batches of padded graphs with energies and forces, from a file."""

import collections
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from jaxprec.data.atoms_options import EV_PER_UNIT, AtomsOptions
from jaxprec.data.files import find_file
from jaxprec.data.packing import Share, own_rows
from jaxprec.errors import InputError, require_extra, suggest

require_extra("graph", "ase")

from jaxprec.data.extxyz import Frame, read_frames  # noqa: E402
from jaxprec.data.graphs import check_elements, pad_graphs, padded_size, to_graph  # noqa: E402

Batch = dict[str, np.ndarray]
_SAMPLED_FRAMES = 500
_KEPT_GRAPHS = 50_000


class AtomsData:
    """A batch has `batch_size` frames in `rows` graphs, each of which one device can run alone.

    Besides a graph's arrays, a row has `energies`, in eV and less the elements' own, and, if any
    frame has them, `forces` with a flag for each atom, `has_forces`.

    Args:
      rows: Devices times micro-batches.
      share: As in `SequenceData`. Every process still sizes the whole batch.
    """

    def __init__(
        self,
        options: AtomsOptions,
        *,
        batch_size: int,
        rows: int = 1,
        seed: int = 0,
        share: Share = (0, 1),
    ):
        if rows < 1 or batch_size < 1 or batch_size % rows:
            raise InputError(f"batch_size must be a multiple of rows ({rows}), not {batch_size}.")
        self._options, self._batch_size, self._rows = options, batch_size, rows
        self._own = own_rows(rows, share)
        self._frames = frames = self._read(options.path)
        digests = [_digest(frame) for frame in frames]
        self.fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
        """A hash of the training file's frames."""
        if options.eval_path is None:
            self._held_out, self._note = _hold_out(frames, options)
        else:
            frames += self._read(options.eval_path)
            self._held_out, self._note = list(range(len(digests), len(frames))), "data.eval_path"
        unseen = {_digest(frames[index]) for index in self._held_out}
        self._train = [index for index, digest in enumerate(digests) if digest not in unseen]
        if not self._train:
            raise InputError(
                f"Every frame of {options.path} is held out, or a copy of one that is. "
                "Give more frames, or another data.eval_path."
            )
        self._graph = functools.lru_cache(_KEPT_GRAPHS)(
            lambda index: to_graph(frames[index].atoms, options.cutoff, frames[index].where)
        )
        self._has_forces = any(frame.forces is not None for frame in frames)
        self._calibrate()
        for index in self._held_out:
            check_elements(frames[index].atoms.numbers, self._elements, frames[index].where)
        order = grain.MapDataset.source(self._train).shuffle(seed).repeat()
        self._batches = order.batch(batch_size, drop_remainder=True)

    @property
    def model_options(self) -> dict[str, Any]:
        """The fields of a `PotentialConfig` that the training frames decide."""
        return {
            "cutoff": self._options.cutoff,
            "elements": tuple(self._elements.tolist()),
            "element_energies": tuple(self._own_energy[self._elements].tolist()),
            "energy_scale": self._energy_scale,
            "mean_neighbours": round(max(self._mean_edges / self._mean_atoms, 1.0), 3),
        }

    def train_batch(self, step: int) -> Batch:
        """The batch for `step`, from 0: a pure function of it and the seed."""
        return self._batch(self._batches[step].tolist())

    def eval_batches(self, limit: int | None = None) -> Sequence[Batch]:
        """Every held-out frame once, or else `limit` batches spread evenly over them."""
        held = self._held_out
        count = len(held) if limit is None else min(len(held), limit * self._batch_size)
        chosen = [held[index * len(held) // count] for index in range(count)]
        # Dealt out in turn, so that a run of large frames does not fill one batch.
        batches = -(-count // self._batch_size)
        return grain.MapDataset.range(batches).map(lambda n: self._batch(chosen[n::batches]))

    def describe(self) -> str:
        held = [self._frames[index] for index in self._held_out]
        labelled = sum(self._frames[index].forces is not None for index in self._train)
        errors = [self._residual(frame) / len(frame.atoms) for frame in held]
        text = (
            f"{len(self._train):,} frames to train on, {labelled:,} with forces; "
            f"{len(held):,} held out ({self._note})\n"
            f"the elements' energies alone give a held-out RMSE of {_rms(errors):.4f} eV an atom"
        )
        if forces := [frame.forces for frame in held if frame.forces is not None]:
            text += f", and zero forces {_rms(np.concatenate(forces)):.4f} eV/A"
        return text

    def _read(self, name: str) -> list[Frame]:
        options, unit = self._options, EV_PER_UNIT[self._options.energy_unit]
        return [
            f._replace(energy=f.energy * unit, forces=None if f.forces is None else f.forces * unit)
            for f in read_frames(find_file(name), options.energy_key, options.forces_key)
        ]

    def _calibrate(self) -> None:
        """Rounded, so that another machine's arithmetic gives the same model."""
        train = [self._frames[index] for index in self._train]
        self._elements = np.unique(np.concatenate([frame.atoms.numbers for frame in train]))
        counts = np.array(
            [(f.atoms.numbers[:, None] == self._elements[None]).sum(0) for f in train]
        )
        self._own_energy = np.zeros(self._elements.max() + 1)
        energies = np.array([frame.energy for frame in train])
        self._own_energy[self._elements] = np.linalg.lstsq(counts, energies)[0].round(6)
        forces = [frame.forces for frame in train if frame.forces is not None]
        errors = [self._residual(frame) / math.sqrt(len(frame.atoms)) for frame in train]
        self._energy_scale = round(max(_rms(np.concatenate(forces) if forces else errors), 1e-3), 4)
        sample = [self._graph(i) for i in self._train[:: -(-len(train) // _SAMPLED_FRAMES)]]
        self._mean_atoms = float(np.mean([len(graph.numbers) for graph in sample]))
        self._mean_edges = float(np.mean([len(graph.src) for graph in sample]))

    def _residual(self, frame: Frame) -> float:
        # In FP64: a total energy can be a million times the differences that matter.
        return frame.energy - float(self._own_energy[frame.atoms.numbers].sum())

    def _batch(self, indices: list[int]) -> Batch:
        # Largest first, dealt out in turn, which makes the rows alike.
        indices = sorted(indices, key=lambda index: -len(self._graph(index).src))
        rows = [indices[row :: self._rows] for row in range(self._rows)]
        graphs = [[self._graph(index) for index in row] for row in rows]
        per_row = self._batch_size // self._rows
        usual_atoms, usual_edges = (
            per_row * max(n, 1) for n in (self._mean_atoms, self._mean_edges)
        )
        fullest = max(
            max(
                sum(len(g.numbers) for g in row) / usual_atoms,
                sum(len(g.src) for g in row) / usual_edges,
            )
            for row in graphs
        )
        # Atoms and edges climb one ladder together, so there are few shapes to compile.
        room = padded_size(math.ceil(100 * fullest), 130) / 100
        sizes = math.ceil(room * usual_atoms), math.ceil(room * usual_edges), per_row
        padded = [
            self._with_labels(pad_graphs(own, *sizes), [self._frames[index] for index in row])
            for own, row in zip(graphs[self._own], rows[self._own], strict=True)
        ]
        return {name: np.stack([row[name] for row in padded]) for name in padded[0]}

    def _with_labels(self, row: Batch, frames: list[Frame]) -> Batch:
        row["energies"] = np.zeros(len(row["sizes"]), np.float32)
        row["energies"][: len(frames)] = [self._residual(frame) for frame in frames]
        if self._has_forces:
            row["forces"] = np.zeros_like(row["positions"])
            row["has_forces"] = np.zeros(len(row["numbers"]), bool)
            for index, frame in enumerate(frames):
                if frame.forces is not None:
                    own = row["frames"] == index
                    row["forces"][own], row["has_forces"][own] = frame.forces, True
        return row


def _hold_out(frames: list[Frame], options: AtomsOptions) -> tuple[list[int], str]:
    """Whole groups, chosen by a hash of their names; or, if those will not do, the last frames."""
    key, groups = options.group_by, collections.defaultdict(list)
    for index, (atoms, *_, where) in enumerate(frames):
        if key is not None and key not in atoms.info:
            raise InputError(
                f"{where}: data.group_by is {key!r}, which this frame lacks. "
                f"{suggest(key, atoms.info)}"
            )
        groups[atoms.get_chemical_formula() if key is None else str(atoms.info[key])].append(index)
    elements = {
        name: {int(z) for index in members for z in frames[index].atoms.numbers}
        for name, members in groups.items()
    }
    left = collections.Counter(z for own in elements.values() for z in own)
    target, count = options.eval_fraction * len(frames), 0
    held: list[int] = []
    for name in sorted(groups, key=lambda name: hashlib.sha256(name.encode()).digest()):
        fits = len(held) + len(groups[name]) / 2 <= target
        if fits and all(left[z] > 1 for z in elements[name]):
            left.subtract(elements[name])
            held, count = held + groups[name], count + 1
    if len(held) >= target / 2:
        return sorted(held), f"{count} of {len(groups)} values of {key or 'the formula'}"
    if key is not None:
        raise InputError(
            f"No whole values of data.group_by ({key!r}) come near {options.eval_fraction:.0%} of "
            "the frames and leave every element in training. Change data.eval_fraction."
        )
    return list(range(len(frames) - max(round(target), 1), len(frames))), "the last frames"


def _digest(frame: Frame) -> bytes:
    atoms = frame.atoms
    forces = np.zeros(0) if frame.forces is None else frame.forces
    parts = atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, frame.energy, forces
    return hashlib.sha256(b"".join(np.asarray(x, "<f8").tobytes() for x in parts)).digest()


def _rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
