"""Which structures are held out, and the order of the rest."""

import itertools
import json

import ase
import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

from jaxprec.data import AtomsData, AtomsOptions
from jaxprec.runs.migrations import explain

ELEMENTS = ["H", "C", "N", "O", "F", "S"]
DIMERS = [
    ase.Atoms(pair, [[0, 0, 0], [0.1, 0.2, 1 + n / 7]])
    for pair in itertools.combinations_with_replacement(ELEMENTS, 2)
    for n in range(3)
]


@pytest.fixture
def load(tmp_path):
    def write(name, frames):
        """A frame's energy is its place in the file, and its forces too."""
        frames = [atoms.copy() for atoms in frames]
        for place, atoms in enumerate(frames, 0 if name == "train.xyz" else 1000):
            forces = np.full((len(atoms), 3), float(place))
            atoms.calc = SinglePointCalculator(atoms, energy=float(place), forces=forces)
        ase.io.write(tmp_path / name, frames, format="extxyz")
        return str(tmp_path / name)

    def load(frames, held_out=None, *, name="eval.xyz", batch_size=1, seed=0, **options):
        eval_path = None if held_out is None else write(name, held_out)
        options = AtomsOptions(path=write("train.xyz", frames), eval_path=eval_path, **options)
        return AtomsData(options, batch_size=batch_size, seed=seed)

    return load


def places(batches):
    return [
        int(batch["forces"][0][batch["frames"][0] == frame][0, 0])
        for batch in batches
        for frame in batch["sizes"][0].nonzero()[0]
    ]


def trained(data, frames):
    """With a batch size of 1."""
    return set(places(map(data.train_batch, range(len(frames)))))


@pytest.mark.parametrize(
    "options",
    [
        {"info": {"config_type": "IsolatedAtom"}},
        {"info": {"config_type": "IsolatedAtom"}, "cell": [4] * 3, "pbc": True},
        {"cell": [20] * 3, "pbc": True},
    ],
    ids=["named", "named in a box", "in a large box"],
)
def test_an_isolated_atom_is_never_held_out(load, options):
    frames = [ase.Atoms(symbol, **options) for symbol in ELEMENTS] + DIMERS
    data = load(frames, eval_fraction=0.3)
    held = places(data.eval_batches())
    assert len(held) > 15
    assert min(held) >= 6
    assert trained(data, frames) == set(range(69)) - set(held)
    assert "isolated atoms" in explain(data.corrections(1))


def test_nor_as_one_of_the_last_frames_or_of_an_evaluation_file(load):
    frames = [*DIMERS[:3], ase.Atoms("H")]
    assert places(load(frames).eval_batches()) == [2]
    data = load(frames, frames[2:])
    assert (places(data.eval_batches()), trained(data, frames)) == ([1000], {0, 1, 3})
    with pytest.raises(ValueError, match="has only isolated atoms"):
        load(frames, frames[3:])


def test_a_crystal_of_one_atom_may_be_held_out(load):
    crystals = [ase.Atoms("Cu", cell=[2.3 + n / 10] * 3, pbc=True) for n in range(10)]
    data = load(crystals)
    assert (places(data.eval_batches()), data.corrections(9)) == ([9], [])


def changed(atoms, positions=0.0, order=slice(None), cell=0.0):
    atoms = atoms[order]
    atoms.positions += positions
    atoms.cell += cell * np.eye(3)
    return atoms


@pytest.mark.parametrize("by_file", [False, True])
def test_frames_equal_within_rounding_are_left_out(load, by_file):
    random = np.random.default_rng(0)
    held = ase.Atoms("H3O", random.uniform(0, 4, (4, 3)), cell=[4.5] * 3, pbc=True)
    # The same coordinates on each axis, given to other atoms.
    mixed = held.copy()
    mixed.positions[:2, 0] = held.positions[1::-1, 0]
    copies = [
        changed(held, held.positions.round(decimals) - held.positions) for decimals in (3, 6)
    ] + [changed(held, order=[3, 1, 0, 2]), changed(held, cell=1e-5)]
    copies.append(changed(held, np.eye(4, 3) * 4.5 + 1e-5))
    others = [changed(held, np.eye(4, 3) * 0.002), changed(held, cell=0.01), mixed]
    frames = copies + others
    data = load(frames, [held]) if by_file else load([*frames, held])
    assert trained(data, frames) == {5, 6, 7}
    assert "5 copies of them, 62.50% of the rest, are left out" in data.describe()
    assert "near copies of held-out frames" in explain(data.corrections(3))


def test_a_frame_that_is_nowhere_is_named(load):
    with pytest.raises(ValueError, match=r"eval\.xyz, line 1 must have atoms, with finite"):
        load(DIMERS[:3], [changed(DIMERS[0], np.nan)]).eval_batches()[0]


def test_the_held_out_atoms_are_capped(load):
    whole, data = (load(DIMERS, eval_fraction=0.3, eval_max_tokens=n) for n in (1000, 8))
    held = places(data.eval_batches())
    assert len(held) == 4
    assert set(held) < set(places(whole.eval_batches()))
    # The rest of a held-out formula is not trained on.
    assert trained(data, DIMERS) == {n for n in range(63) if n // 3 not in {h // 3 for h in held}}
    assert len(places(load(DIMERS[:50], DIMERS[40:], eval_max_tokens=8).eval_batches())) == 4


NEW = [changed(DIMERS[0], np.eye(2, 3))]


@pytest.mark.parametrize(
    ("splits", "accepted"),
    [
        ([0.3, 0.3], True),
        ([0.3, 0.15], True),
        ([0.15, 0.3], False),
        ([NEW, 0.15], False),
        ([0.15, NEW], True),
        ([NEW, [changed(DIMERS[5], 1e-5)]], False),
        ([DIMERS[:2], NEW, DIMERS[:2]], False),
        ([DIMERS[:2], DIMERS[:1] + NEW], True),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_no_later_split_holds_out_what_was_trained_on(load, splits, accepted):
    *before, now = (
        load(DIMERS[:30], eval_fraction=split)
        if isinstance(split, float)
        else load(DIMERS[:30], split, name=f"{number}.xyz")
        for number, split in enumerate(splits)
    )
    verdict = now.check_held_out(json.loads(json.dumps([data.split for data in before])))
    assert verdict is None if accepted else "were in the training data under" in verdict


def test_an_evaluation_file_that_was_written_over_is_not_taken_for_the_earlier_one(load):
    before = load(DIMERS[:9], DIMERS[:1]).split
    assert "has changed or is gone" in load(DIMERS[:9], DIMERS[1:2]).check_held_out([before])


def test_another_split_can_keep_the_first_ones_energies(load):
    first, then = load(DIMERS, eval_fraction=0.3), load(DIMERS)
    assert then.model_options != first.model_options
    then.keep_model_options(json.loads(json.dumps(first.model_options)))
    assert then.model_options == first.model_options
    batch, options = then.train_batch(0), first.model_options
    own = dict(zip(options["elements"], options["element_energies"], strict=True))
    (place,) = places([batch])
    expected = place - sum(own[number] for number in DIMERS[place].numbers)
    assert batch["energies"][0, 0] == pytest.approx(expected, rel=1e-6)


def test_the_stream_goes_on_at_another_batch_size_and_differs_by_seed(load):
    first, then = load(DIMERS, NEW, batch_size=8), load(DIMERS, NEW, batch_size=3)
    seen = places([*map(first.train_batch, range(3)), *map(then.batches_from(3, 24), range(3, 16))])
    assert sorted(seen) == list(range(63))
    zero, one = (load(DIMERS, NEW, seed=seed) for seed in range(2))
    assert places(map(zero.train_batch, range(63, 73))) != places(map(one.train_batch, range(10)))
    assert first.order == then.order != one.order
