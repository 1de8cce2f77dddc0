"""The stream of training rows."""

import itertools

import numpy as np
import pytest

from jaxprec.data.epochs import Order
from jaxprec.data.sequences.packing import PackedRows, Packing, write_tables
from jaxprec.data.tokenizers import ByteTokenizer
from support.sequences import RESIDUES, letters, loader

RECORDS = [letters(seed, 30) for seed in range(50)]


@pytest.fixture
def load(tmp_path):
    load = loader(tmp_path)
    return lambda records=RECORDS, held=("ACGT",), **options: load(
        records, held, **{"seq_len": 32} | options
    )


def rows(*batches):
    ids = np.concatenate([batch["input_ids"] for batch in batches])
    return [bytes(row[1:-1].tolist()).decode() for row in ids]


@pytest.mark.parametrize(
    "size",
    [
        65_537,
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (65_536, 65_538, 131_073)),
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (262_145, 1_048_577)),
    ],
)
def test_an_epoch_is_a_permutation_at_a_power_of_four_and_one(size):
    order = Order(size, seed=3)
    for epoch in range(2):
        assert sorted(order[epoch * size + place] for place in range(size)) == list(range(size))


@pytest.mark.slow
def test_batches_reach_each_of_65537_rows(load):
    records = itertools.islice(map("".join, itertools.product("ACGT", repeat=9)), 65_537)
    batch = load(list(records), seq_len=11, batch_size=65_537).train_batch(0)
    assert len(set(rows(batch))) == 65_537


def test_seeds_and_epochs_have_unrelated_orders(load):
    data = [load(seed=seed, batch_size=50) for seed in range(3)]
    epochs = [rows(own.train_batch(epoch)) for own in data for epoch in range(3)]
    for one, other in itertools.combinations(epochs, 2):
        # By chance, one row keeps its place, and one its successor.
        assert sum(a == b for a, b in zip(one, other, strict=True)) < 7
        assert len(set(itertools.pairwise(one)) & set(itertools.pairwise(other))) < 7


def test_the_first_epoch_is_grains_shuffle_as_in_old_runs(load):
    import grain

    for seed in (0, 7):
        data = load(seed=seed, batch_size=50)
        assert rows(data.train_batch(0)) == list(grain.MapDataset.source(RECORDS).shuffle(seed))
        assert data.corrections(50) == []
        assert data.corrections(51) == ["later_epochs"]


@pytest.mark.parametrize("batch_size", [2, 13])
def test_another_batch_size_goes_on_from_the_same_row(load, batch_size):
    first, then = load(batch_size=8), load(batch_size=batch_size).batches_from(3, 24)
    seen = rows(*map(first.train_batch, range(3)), *map(then, range(3, 3 + 52 // batch_size)))
    assert sorted(seen[:50]) == sorted(RECORDS)
    assert seen == rows(load(batch_size=76).train_batch(0))


def test_the_order_has_a_new_digest_just_when_a_place_means_other_tokens(load):
    assert load().order == load(batch_size=5).order == load(held=[RECORDS[0] + "A"]).order
    changes = [{}, {"seed": 1}, {"seq_len": 20}, {"overlap": 3}, {"pack": False}]
    changes += [{"held": RECORDS[:1]}, {"held": None}, {"records": RECORDS[::-1]}]
    assert len({load(**options).order for options in changes}) == len(changes)


def test_what_an_evaluation_file_shares_moves_no_row_or_mask(load):
    records = [letters(seed, 100, RESIDUES) for seed in range(8)]
    options = {"alphabet": "protein", "masked": True, "seq_len": 128, "batch_size": 8}
    apart, near = (load(records, [held], **options) for held in ("MKV" * 20, records[0][:50]))
    one, other = apart.train_batch(0), near.train_batch(0)
    (row,) = {*(one["labels"] != other["labels"]).nonzero()[0]}
    assert (other["labels"][row, :51] == -100).all()
    np.testing.assert_array_equal(one["labels"][row, 51:], other["labels"][row, 51:])
    assert (apart.corrections(8), near.corrections(8)) == ([], ["shared_kmers"])


def test_rows_past_32_bits(tmp_path):
    """A record of 2^38 bases, with a short one behind it."""
    length, packing = 30 << 33, Packing(32, 0, "cut")
    write_tables(tmp_path / "rows", [(np.array([0, length]), np.array([length, 7]))], packing)

    def tokens(start, count):
        return np.full(count, {length - 30: 67, length: 71}[start], np.uint8)

    table = PackedRows(tmp_path / "rows", tokens, packing, ByteTokenizer(), np.arange(256))
    assert len(table) == 2**33 + 1
    full, short = table.batch([2**33 - 1, 2**33])["input_ids"].tolist()
    assert (full, short[:9]) == ([2, *b"C" * 30, 0], [2, *b"G" * 7, 0])
    assert max(Order(len(table), 0)[10**11 + place] for place in range(20)) > 2**32
