"""Batches of padded graphs with energies and forces, from a file."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np

from jaxprec.data.atoms.options import EV_PER_UNIT, AtomsOptions
from jaxprec.data.cache import store
from jaxprec.data.dataset import Batch, Shard, own_rows, stack
from jaxprec.data.epochs import EpochDataset, Order
from jaxprec.data.readers.paths import find_file
from jaxprec.errors import InputError, require_extra

require_extra("graph", "ase")

from jaxprec.data.atoms.graphs import check_elements, pad_graphs, padded_size, to_graph  # noqa: E402
from jaxprec.data.atoms.split import fingerprint, split_frames  # noqa: E402
from jaxprec.data.readers.extxyz import Frame, read_frames  # noqa: E402

_SAMPLED_FRAMES = 500
_KEPT_GRAPHS = 50_000
_SPLIT_KEYS = ("eval_path", "eval_fraction", "eval_max_tokens", "group_by")


class AtomsData(EpochDataset):
    """A batch has `batch_size` frames in `rows` graphs, each of which one device can run alone.

    Besides a graph's arrays, a row has `energies`, in eV and less the elements' own, and, if any
    frame has them, `forces` with a flag for each atom, `has_forces`.

    Args:
      rows: Devices times micro-batches.
      share: As in `SequenceData`. Every process still sizes the whole batch.
    """

    tasks = ("energy_and_forces",)
    _UNIT = "frame(s)"

    def __init__(
        self,
        options: AtomsOptions,
        *,
        batch_size: int,
        rows: int = 1,
        seed: int = 0,
        share: Shard = (0, 1),
    ):
        if rows < 1 or batch_size < 1 or batch_size % rows:
            raise InputError(f"batch_size must be a multiple of rows ({rows}), not {batch_size}.")
        self._options, self.batch_size, self._rows = options, batch_size, rows
        self._own = own_rows(rows, share)
        self._source = self._read(options.path)
        self.fingerprint = fingerprint(self._source)
        others = None if options.eval_path is None else self._read(options.eval_path)
        split = split_frames(self._source, others, options)
        self._train, held_out, self._note, self._corrections = split
        self._frames = frames = self._source + held_out
        self._held_out = range(len(self._source), len(frames))
        self.held_out_fingerprint = fingerprint(held_out)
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
        self._check_elements(self._held_out)
        self.epoch_rows, self._order = len(self._train), Order(len(self._train), seed)
        self.order = store.digest([self.fingerprint, self._train, seed])
        self.split = {
            **{key: getattr(options, key) for key in _SPLIT_KEYS},
            "held_out_frames": len(held_out),
            "withheld_frames": len(self._source) - len(self._train),
            "train": store.digest(self._train),
        }

    @property
    def model_options(self) -> dict[str, Any]:
        """The fields of a `PotentialConfig` that the training frames decide."""
        return {
            "cutoff": self._options.cutoff,
            "elements": tuple(self._elements.tolist()),
            "element_energies": tuple(self._own_energy[self._elements].tolist()),
            "energy_scale": self._energy_scale,
            "mean_neighbours": self._mean_neighbours,
        }

    def keep_model_options(self, options: Mapping[str, Any]) -> None:
        """Go on with those that a run began with, though another split would give others.

        `energies` are then less those elements' energies. The cutoff stays the data's own.
        """
        self._elements = np.array(options["elements"])
        self._own_energy = np.zeros(self._elements.max() + 1)
        self._own_energy[self._elements] = options["element_energies"]
        self._energy_scale = options["energy_scale"]
        self._mean_neighbours = options["mean_neighbours"]
        self._check_elements([*self._train, *self._held_out])

    def _trained_on(self, split: Mapping[str, Any]) -> int | None:
        if not self.split["withheld_frames"] or split.get("train") == self.split["train"]:
            return 0
        if split.get("withheld_frames") == 0:
            return self.split["withheld_frames"]
        keys = {key: split[key] for key in _SPLIT_KEYS if key in split}
        options = dataclasses.replace(self._options, **keys)
        try:
            others = None if options.eval_path is None else self._read(options.eval_path)
            train = split_frames(self._source, others, options).train
        except InputError:
            return None
        is_as_then = split.get("train") in (None, store.digest(train))
        return len({*train} - {*self._train}) if is_as_then else None

    def corrections(self, rows: int) -> list[str]:
        return self._order.corrections(rows) + self._corrections

    def _train_batch(self, step: int, places: range) -> Batch:
        return self._batch([self._train[self._order[place]] for place in places])

    def eval_batches(self, limit: int | None = None) -> Sequence[Batch]:
        """Every held-out frame once, or else `limit` batches spread evenly over them."""
        chosen = self._spread(self._held_out, limit)
        # Round robin, so that a run of large frames does not fill one batch.
        batches = -(-len(chosen) // self.batch_size)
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

    def _check_elements(self, indices: Sequence[int]) -> None:
        for atoms, *_, where in (self._frames[index] for index in indices):
            check_elements(atoms.numbers, self._elements, where)

    def _calibrate(self) -> None:
        """Rounded, so that another machine's arithmetic gives the same model."""
        train = [self._frames[index] for index in self._train]
        self._elements = np.unique(np.concatenate([frame.atoms.numbers for frame in train]))
        counts = [(f.atoms.numbers[:, None] == self._elements[None]).sum(0) for f in train]
        self._own_energy = np.zeros(self._elements.max() + 1)
        energies = np.array([frame.energy for frame in train])
        self._own_energy[self._elements] = np.linalg.lstsq(counts, energies)[0].round(6)
        forces = [frame.forces for frame in train if frame.forces is not None]
        errors = [self._residual(frame) / math.sqrt(len(frame.atoms)) for frame in train]
        self._energy_scale = round(max(_rms(np.concatenate(forces) if forces else errors), 1e-3), 4)
        sample = [self._graph(i) for i in self._train[:: -(-len(train) // _SAMPLED_FRAMES)]]
        self._mean_atoms = float(np.mean([len(graph.numbers) for graph in sample]))
        self._mean_edges = float(np.mean([len(graph.src) for graph in sample]))
        self._mean_neighbours = round(max(self._mean_edges / self._mean_atoms, 1.0), 3)

    def _residual(self, frame: Frame) -> float:
        # In FP64: a total energy can be a million times the differences that matter.
        return frame.energy - float(self._own_energy[frame.atoms.numbers].sum())

    def _batch(self, indices: list[int]) -> Batch:
        # Largest first, round robin, which makes the rows alike.
        indices = sorted(indices, key=lambda index: -len(self._graph(index).src))
        rows = [indices[row :: self._rows] for row in range(self._rows)]
        graphs = [[self._graph(index) for index in row] for row in rows]
        per_row = self.batch_size // self._rows
        atoms, edges = (per_row * max(n, 1) for n in (self._mean_atoms, self._mean_edges))
        most_atoms = max(sum(len(graph.numbers) for graph in row) for row in graphs)
        most_edges = max(sum(len(graph.src) for graph in row) for row in graphs)
        fullest = max(most_atoms / atoms, most_edges / edges)
        # One factor pads both atoms and edges, so there are few shapes to compile.
        capacity = padded_size(math.ceil(100 * fullest), 130) / 100
        sizes = math.ceil(capacity * atoms), math.ceil(capacity * edges), per_row
        padded = [
            self._with_labels(pad_graphs(own, *sizes), [self._frames[index] for index in row])
            for own, row in zip(graphs[self._own], rows[self._own], strict=True)
        ]
        return stack(padded)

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


def _rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
