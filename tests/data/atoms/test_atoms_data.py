import gzip
import itertools
import tracemalloc

import ase.build
import ase.io
import ase.neighborlist
import chex
import numpy as np
import pytest

from jaxprec.data import AtomsData, AtomsOptions
from jaxprec.data.atoms.graphs import to_graph
from jaxprec.data.readers import text as chunks
from jaxprec.data.readers.extxyz import read_frames
from jaxprec.data.readers.paths import find_file

G2 = "bundled:g2_rattled_emt.extxyz.gz"
FRAME = """2
Properties=species:S:1:pos:R:3:forces:R:3 name=H2 energy={energy} pbc="F F F"
H 0.0 0.0 0.0 0.0 0.0 -0.5
H 0.0 0.0 {length} 0.0 0.0 0.5
"""
CLEAN = "".join(FRAME.format(energy=-n / 4, length=0.7 + n / 100) for n in range(10))


def load(path=G2, batch_size=4, rows=1, **options):
    return AtomsData(AtomsOptions(path=str(path), **options), batch_size=batch_size, rows=rows)


def formulas(batches):
    return [
        tuple(sorted(numbers[frames == frame]))
        for batch in batches
        for numbers, frames, sizes in zip(
            batch["numbers"], batch["frames"], batch["sizes"], strict=True
        )
        for frame in sizes.nonzero()[0]
    ]


@pytest.mark.parametrize("pbc", [True, False, (True, False, True)])
def test_neighbours_are_all_images_within_the_cutoff(pbc):
    # A skewed cell smaller than the cutoff, with atoms far outside it.
    atoms = ase.build.bulk("NaCl", "rocksalt", a=4.0).repeat((2, 1, 1))
    atoms.pbc, atoms.positions = pbc, atoms.positions + 1000
    atoms.rattle(0.3)
    graph = to_graph(atoms, 4.5, "test")
    images = itertools.product(*(range(-4, 5) if periodic else [0] for periodic in atoms.pbc))
    expected = [
        (i, j, *vector)
        for image in images
        for i, j in np.ndindex(4, 4)
        if 0
        < np.linalg.norm(vector := atoms[j].position - atoms[i].position + image @ atoms.cell)
        < 4.5
    ]
    vectors = graph.positions[graph.dst] - graph.positions[graph.src] + graph.shifts
    actual = np.column_stack([graph.src, graph.dst, vectors])
    assert len(actual) == len(expected) > 0
    assert np.abs(actual[:, None] - np.array(expected)[None]).max(-1).min(0).max() < 1e-5


@pytest.mark.parametrize("group_by", [None, pytest.param("name", marks=pytest.mark.exhaustive)])
def test_batches_have_few_shapes_and_held_out_molecules_are_new(group_by):
    data = load(batch_size=12, rows=2, group_by=group_by)
    epoch = [data.train_batch(step) for step in range(65)]
    assert len({batch["src"].shape for batch in epoch}) <= 4
    held_out = formulas(data.eval_batches())
    assert len(held_out) == 84
    assert len(formulas(epoch)) + len(held_out) == 864
    if group_by is None:
        assert set(held_out).isdisjoint(formulas(epoch))
    chex.assert_trees_all_equal(
        load(batch_size=12, rows=2, group_by=group_by).train_batch(9), epoch[9]
    )


def test_huge_total_energies_lose_nothing_and_units_convert(tmp_path):
    frames = [FRAME.format(energy=-1e6 + n * 1e-4, length=0.7 + n / 100) for n in range(10)]
    (tmp_path / "a.xyz").write_text("".join(frames))
    data = load(tmp_path / "a.xyz", batch_size=9, energy_unit="hartree")
    batch = data.train_batch(0)
    np.testing.assert_allclose(np.diff(np.sort(batch["energies"][0])), 27.2114e-4, rtol=1e-4)
    assert batch["forces"].max() == pytest.approx(13.6057, rel=1e-5)
    assert "the last frames" in data.describe()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n2\n", "\n\n\n 2 \n").encode("utf-16"),
        CLEAN.replace("H 0.0 ", "H\t0.0\t").replace("-", "\u2212").rstrip().encode(),
        gzip.compress(f"# made by hand\n{CLEAN}\n\n".encode(), mtime=0),
    ],
    ids=["windows", "blank lines", "typeset", "gzip"],
)
def test_a_file_gives_the_same_frames_however_it_was_saved(saved, tmp_path):
    (tmp_path / "clean.xyz").write_text(CLEAN)
    (tmp_path / "saved.xyz").write_bytes(saved)
    assert load(tmp_path / "saved.xyz").fingerprint == load(tmp_path / "clean.xyz").fingerprint


def test_frames_may_straddle_the_chunks_that_a_file_is_read_in(tmp_path, monkeypatch):
    (tmp_path / "a.xyz").write_text(CLEAN)
    monkeypatch.setattr(chunks, "_CHUNK", 50)
    frames = read_frames(tmp_path / "a.xyz", "energy", "forces")
    assert [frame.atoms for frame in frames] == ase.io.read(tmp_path / "a.xyz", ":")
    assert frames[-1].where.endswith("line 37")


def test_it_reads_what_ase_reads():
    ours, theirs = read_frames(find_file(G2), "energy", "forces"), ase.io.read(find_file(G2), ":")
    assert [frame.atoms for frame in ours] == theirs
    assert [frame.energy for frame in ours] == [atoms.get_potential_energy() for atoms in theirs]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("energy=-0.25", "", "line 5: this frame has no energy"),
        ("energy=", "Energy=", "Did you mean 'Energy'"),
        ("energy=-0.25", "energy=nan", "line 5: energy must be one finite number"),
        ("energy=-0.25", "energy=-0,25", "line 5: energy must be one finite number"),
        (":forces:", ":REF_forces:", "Set data.forces_key to REF_forces"),
        ("Properties=", "Columns=", "no Properties=.* names the columns"),
        ("F F F", "no no no", "not extended XYZ .*'no'"),
        ("name=H2", "Lattice=3.1", "line 1: this frame is not extended XYZ"),
        ("0.71 ", "0.0 ", "line 5 has atoms 1 and 2 in one place"),
        ("0.71 ", "0,71 ", "line 5: this frame is not extended XYZ"),
        ("H 0.0 0.0 0.71 0.0 0.0 0.5\n", "", "line 5: this frame is not extended XYZ"),
        ("H 0.0 0.0 0.7899999999999999 0.0 0.0 0.5\n", "", "line 37: the file ends before"),
        ("H 0.0 0.0 0.78999", "He 0.0 0.0 0.78999", "has He, which training did not see"),
        ("F F F", "T T T", "is periodic, but has no cell"),
        ("2\nProp", "9" * 5000 + "\nProp", "must open with its number of atoms"),
        (CLEAN, ">a\nACGT\n", "must open with its number of atoms"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_frame_is_named(old, new, message, tmp_path):
    assert old in CLEAN
    (tmp_path / "bad.xyz").write_text(CLEAN.replace(old, new))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "bad.xyz")


CELL = 'Lattice="3.1 0 0 0.4 3.2 0 0.2 0.3 3.3"'
CRYSTALS = CLEAN.replace('pbc="F F F"', f'{CELL} pbc="T T F"')


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Lattice=", "lattice="),
        ("Properties=", "properties="),
        ('pbc="T T F"', 'PBC="t t f"'),
        ('pbc="T T F"', "pbc=[T, T, F]"),
        (CELL, "Lattice=[[3.1,0,0],[0.4,3.2,0],[0.2,0.3,3.3]]"),
        (CELL, "LATTICE = [ [3.1, 0, 0], [0.4, 3.2, 0], [0.2, 0.3, 3.3] ]"),
        ("name=H2", 'stress="1 2 3 4 5 6" virial=[[1,0,0],[0,1,0],[0,0,1]] lattice=fcc'),
    ],
)
def test_a_comment_line_may_be_spelt_as_other_programs_do(old, new, tmp_path):
    (tmp_path / "a.xyz").write_text(CRYSTALS)
    (tmp_path / "b.xyz").write_text(CRYSTALS.replace(old, new))
    theirs = ase.io.read(tmp_path / "a.xyz", ":")
    ours = read_frames(tmp_path / "b.xyz", "energy", "forces")
    assert [frame.atoms for frame in ours] == theirs
    np.testing.assert_array_equal([f.forces for f in ours], [a.get_forces() for a in theirs])


def test_frames_with_momenta_and_no_forces_train_on_their_energies(tmp_path):
    text = CLEAN.replace(":forces:", ":momenta:", 2)
    (tmp_path / "a.xyz").write_text(text.replace(":forces:", ":REF_forces:"))
    described = load(tmp_path / "a.xyz", forces_key="REF_forces").describe()
    assert described.startswith("9 frames to train on, 7 with forces")
    (tmp_path / "a.xyz").write_text(text.replace(":forces:", ":F_dft:"))
    with pytest.raises(ValueError, match=r"line 9: .* Set data.forces_key to F_dft,"):
        load(tmp_path / "a.xyz", forces_key="F_dtf")


@pytest.mark.parametrize("pbc", [False, True])
def test_empty_space_costs_no_memory(pbc):
    benzene = ase.build.molecule("C6H6")
    atoms = benzene + benzene
    atoms.positions[12:] += 200 / 3**0.5
    atoms.cell, atoms.pbc = [400 * pbc] * 3, pbc
    tracemalloc.start()
    graph = to_graph(atoms, 5.0, "test")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(graph.src) == 2 * 12 * 11
    assert peak < 1 << 20


def test_neighbours_are_ases_in_any_cell():
    random = np.random.default_rng(0)
    for _ in range(20):
        cell = np.diag(random.uniform(2, 7, 3)) + np.tril(random.uniform(-4, 4, (3, 3)), -1)
        positions, pbc = random.uniform(-5, 5, (5, 3)), random.random(3) < 0.7
        atoms = ase.Atoms("H5", positions, cell=cell, pbc=pbc)
        graph = to_graph(atoms, 4.0, "test")
        vectors = graph.positions[graph.dst] - graph.positions[graph.src] + graph.shifts
        ours = zip(graph.src, graph.dst, np.linalg.norm(vectors, axis=1), strict=True)
        theirs = zip(*ase.neighborlist.neighbor_list("ijd", atoms, 4.0), strict=True)
        np.testing.assert_allclose(sorted(ours), sorted(theirs), atol=1e-5)
