"""Labelled structures from extended XYZ. ASE parses each frame."""

import functools
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ase
import ase.io
import numpy as np
from ase.io.extxyz import key_val_str_to_dict

from jaxprec.data.readers.text import decode, read_chunks, whole_lines
from jaxprec.errors import InputError, suggest

# A Hessian on a frame's comment line can take megabytes.
_LONGEST_LINE = 64 << 20
_TYPOGRAPHY = str.maketrans(
    {"\u00a0": " ", "\u2212": "-", "\u201c": '"', "\u201d": '"', "\x1a": ""}
)
# ASE takes these only as nine numbers. In capitals they are keys like any other.
_MATRICES = re.compile(r"\b(Lattice|stress|virial)(?=[\"']?\s*=)")
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_NO_FORCES = re.compile(r"(?i)pos|mom|vel|dip|spin|mask")


class Frame(NamedTuple):
    """`where` names the file and the line. `forces` is None if the frame has none."""

    atoms: ase.Atoms
    energy: float
    forces: np.ndarray | None
    where: str


def read_frames(path: Path, energy_key: str, forces_key: str | None) -> list[Frame]:
    structures = _structures(path, wants_forces=forces_key is not None)
    frames = [_label(atoms, where, energy_key, forces_key) for atoms, where in structures]
    if not frames:
        raise InputError(f"{path} holds no structure. Give an extended XYZ file that does.")
    # A key that the user chose, and that no frame has, may be misspelt.
    if forces_key not in (None, "forces") and all(frame.forces is None for frame in frames):
        for atoms, *_, where in frames:
            vectors = [key for key, array in atoms.arrays.items() if array.shape[1:] == (3,)]
            _check_unused([key for key in vectors if not _NO_FORCES.search(key)], forces_key, where)
    return frames


def _structures(path: Path, wants_forces: bool) -> Iterator[tuple[ase.Atoms, str]]:
    """The frames are found here, since ASE would take a blank line for the end of the file."""
    lines = _lines(path)
    for number, line in lines:
        first, where = line.strip(), f"{path}, line {number}"
        if not first or first.startswith("#"):
            continue
        if not (count := re.fullmatch(r"0*([1-9]\d{0,8})", first, re.ASCII)):
            raise InputError(
                f"{where}: a frame must open with its number of atoms, not {first[:40]!r}. Check "
                "the count of the frame before, and that the file is extended XYZ."
            )
        frame = [count[1], *(line for _, line in itertools.islice(lines, int(count[1]) + 1))]
        if len(frame) < int(count[1]) + 2:
            raise InputError(
                f"{where}: the file ends before this frame's {count[1]} atoms. Restore it."
            )
        try:
            text = io.StringIO("\n".join(frame) + "\n")
            has_vector = wants_forces and len(frame[2].split()) >= 7
            parse = functools.partial(_parse_comment, needs_properties=has_vector)
            atoms: Any = ase.io.read(text, format="extxyz", properties_parser=parse)
        except Exception as error:  # ASE raises whatever its parsing met.
            raise InputError(
                f"{where}: this frame is not extended XYZ ({type(error).__name__}: {error!s:.120})."
                " Check that its columns are those of its Properties."
            ) from None
        yield atoms, where


def _parse_comment(line: str, needs_properties: bool) -> dict[str, Any]:
    """As ASE does, but with the format's own keys in any case, and its arrays in any spelling."""
    line = re.sub(r"\]\s*,\s*\[", ",", _MATRICES.sub(lambda key: key[0].upper(), line))
    info = key_val_str_to_dict(line)
    keys = {key.lower(): key for key in sorted(info, reverse=True)}
    if ":" in str(info.get(key := keys.get("properties", ""))):
        info["Properties"] = info.pop(key)
    elif needs_properties:
        raise ValueError(
            "no Properties=species:S:1:pos:R:3:... names the columns after the position"
        )
    if key := keys.get("pbc", ""):
        flags = re.findall(r"\w+", str(info.pop(key)).lower())
        info["pbc"] = np.squeeze([_FLAGS[flag] for flag in flags])
    cell = info.get(key := keys.get("lattice", ""), 0)
    cell = re.findall(r"[^][\s,]+", cell) if isinstance(cell, str) else cell
    # In lower case it may also be a name or a constant, as in lattice=fcc.
    if np.size(cell) > 1 or key == "LATTICE":
        cell = np.array(cell, float)
        info["Lattice"] = np.diag(cell) if cell.size == 3 else cell.reshape(3, 3).T
    return info


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    pieces = whole_lines(path, read_chunks(path), _LONGEST_LINE, "Check that it is extended XYZ.")
    for first, text in pieces:
        lines = decode(path, text, first).translate(_TYPOGRAPHY).removesuffix("\n")
        yield from enumerate(lines.split("\n"), first)


def _label(atoms: ase.Atoms, where: str, energy_key: str, forces_key: str | None) -> Frame:
    # ASE moves the properties that it knows to a calculator.
    values = {**atoms.info, **atoms.arrays, **(atoms.calc.results if atoms.calc else {})}
    atoms.calc = None
    if energy_key not in values:
        numbers = [key for key, value in values.items() if isinstance(value, float | np.number)]
        raise InputError(
            f"{where}: this frame has no energy called {energy_key!r}. Add it, or name another in "
            f"data.energy_key. {suggest(energy_key, numbers)}"
        )
    energy = _numbers(values[energy_key], (), f"{where}: {energy_key}")
    if forces_key in values:
        forces = _numbers(values[forces_key], (len(atoms), 3), f"{where}: {forces_key}")
        return Frame(atoms, float(energy), forces, where)
    if forces_key is not None:
        vectors = [key for key in values if np.shape(values[key]) == (len(atoms), 3)]
        _check_unused([key for key in vectors if "forc" in key.lower()], forces_key, where)
    return Frame(atoms, float(energy), None, where)


def _check_unused(others: list[str], forces_key: str, where: str) -> None:
    if others:
        raise InputError(
            f"{where}: this frame has no forces called {forces_key!r}. Set data.forces_key to "
            f"{' or '.join(others)}, or to null to train on energies alone; or rename the column."
        )


def _numbers(value: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        wanted = "three finite numbers for each atom" if shape else "one finite number, like -1.5"
        raise InputError(f"{what} must be {wanted}, not {value!r:.60}.")
    return array.astype(np.float64)
