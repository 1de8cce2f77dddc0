import collections

import chex
import numpy as np
import pytest

from jaxprec.data import SequenceData, SequenceOptions

EOS, PAD, BOS = 0, 1, 2


def genome(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("ACGT"), length))


@pytest.fixture
def load(tmp_path):
    def fasta(name, sequences):
        (tmp_path / name).write_text("".join(f">same\n{sequence}\n" for sequence in sequences))
        return str(tmp_path / name)

    def load(sequences, held_out=None, *, batch_size=1, seed=0, **options):
        eval_path = None if held_out is None else fasta("eval.fa", held_out)
        options = {"seq_len": 32, "alphabet": "dna", "eval_path": eval_path} | options
        options = SequenceOptions(path=fasta("train.fa", sequences), **options)
        return SequenceData(options, batch_size=batch_size, seed=seed)

    return load


def text(ids):
    return bytes(ids[ids > 3].astype(np.uint8)).decode()


def pieces(batches):
    """The bases of each segment of each row."""
    return [
        text(ids[segments == segment])
        for batch in batches
        for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for segment in range(1, segments.max() + 1)
    ]


def training(data, steps):
    return [data.train_batch(step) for step in range(steps)]


@pytest.mark.parametrize("length", [5, 30, 31, 52, 100])
def test_windows_overlap_and_each_has_bos_and_eos(load, length):
    sequence = genome(0, length)
    windows = [sequence[start : start + 30] for start in range(0, max(length - 8, 1), 22)]
    batches = training(load([sequence], ["ACGT"], overlap=8), len(windows))
    assert sorted(pieces(batches)) == sorted(windows)
    for batch in batches:
        ids = batch["input_ids"][batch["segment_ids"] != 0]
        assert (ids[0], ids[-1]) == (BOS, EOS)
        assert (batch["input_ids"][batch["segment_ids"] == 0] == PAD).all()


def test_short_windows_are_packed_and_a_cut_one_goes_on_without_bos(load):
    data = load(["ACGT"], ["AAAAA", "AAAAA"], seq_len=10, mask_ambiguous=False)
    rows = {
        name: np.concatenate([b[name] for b in data.eval_batches()]) for name in data.train_batch(0)
    }
    a, x = ord("A"), -100
    assert rows["input_ids"].tolist() == [
        [BOS, *[a] * 5, EOS, BOS, a, a],
        [a, a, a, EOS, *[PAD] * 6],
    ]
    assert rows["segment_ids"].tolist() == [[1] * 7 + [2] * 3, [1] * 4 + [0] * 6]
    assert rows["labels"].tolist() == [[*[a] * 5, EOS, x, a, a, a], [a, a, EOS, *[x] * 7]]


@pytest.mark.parametrize("pack", [True, False])
def test_evaluation_scores_every_held_out_base_once(load, pack):
    held_out = [genome(seed, length) for seed, length in enumerate([1, 7, 29, 30, 31, 95, 12])]
    batches = load(["ACGT"], held_out, batch_size=4, overlap=9, pack=pack).eval_batches()
    labels = np.concatenate([batch["labels"] for batch in batches])
    chex.assert_shape(labels, (4 * len(batches), 32))
    assert collections.Counter(text(labels)) == collections.Counter("".join(held_out))


@pytest.mark.parametrize("code", "NRYSWKMBDHVnw@#-")
def test_only_the_ambiguous_base_leaves_the_loss(load, code):
    data = load([f"ACGT{code}ACGT"], ["ACGT"], seq_len=11)
    batch = data.train_batch(0)
    assert text(batch["input_ids"]) == f"ACGT{code}ACGT"
    assert batch["labels"][0].tolist() == [*b"ACGT", -100, *b"ACGT", -100, -100]
    assert "11.11% of bases are ambiguous" in data.describe()


@pytest.mark.parametrize(("uppercase", "labels"), [(False, "ACgt"), (True, "ACGT")])
def test_inputs_keep_their_case_and_labels_may_lose_it(load, uppercase, labels):
    batch = load(["ACgtn"], ["ACGT"], uppercase_labels=uppercase).train_batch(0)
    assert (text(batch["input_ids"]), text(batch["labels"])) == ("ACgtn", labels)


def test_each_epoch_has_every_row_once_in_a_new_order(load):
    records = [genome(seed, 30) for seed in range(10)]
    stream = pieces(training(load(records, ["ACGT"], batch_size=3), 10))
    epochs = [stream[:10], stream[10:20], stream[20:]]
    assert all(sorted(epoch) == sorted(records) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_a_batch_is_a_pure_function_of_seed_and_step(load):
    records = [genome(seed, 20 + 7 * seed) for seed in range(8)]
    unbroken = training(load(records, batch_size=4), 12)
    fresh = load(records, batch_size=4)
    for step in (11, 5, 0, 5):
        chex.assert_trees_all_equal(fresh.train_batch(step), unbroken[step])
    assert pieces(training(load(records, batch_size=2), 24)) == pieces(unbroken)
    assert pieces(training(load(records, batch_size=4, seed=1), 12)) != pieces(unbroken)


@pytest.mark.parametrize("lengths", [[1000], [1000, 60, 40], [500, 490], [330, 331, 332]])
def test_a_genome_holds_out_the_end_of_its_longest_record(load, lengths):
    records = [genome(seed, length) for seed, length in enumerate(lengths)]
    data = load(records, overlap=10, pack=False)
    held_out = "".join(pieces(data.eval_batches()))
    assert held_out == max(records, key=len)[-round(sum(lengths) / 10) :]
    seen = " ".join(set(pieces(training(data, 100))))
    assert not any(held_out[start : start + 14] in seen for start in range(len(held_out) - 13))


def test_many_records_are_held_out_whole_and_with_their_copies(load):
    records = [genome(seed, 20 + seed % 10) for seed in range(100)]
    data = load(records * 2, pack=False)
    held_out, seen = set(pieces(data.eval_batches())), set(pieces(training(data, 200)))
    assert 8 <= len(held_out) <= 12
    assert seen == set(records) - held_out
    assert set(pieces(load(records[::-1] * 2, pack=False, seed=5).eval_batches())) == held_out


def test_records_of_the_evaluation_file_are_left_out_of_training(load):
    a, b, c = (genome(seed, 30) for seed in range(3))
    assert set(pieces(training(load([a, b], [b, c]), 4))) == {a}
    with pytest.raises(ValueError, match="nothing is left to train on"):
        load([a, b], [b, a])


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ("MKVLAAGIVGLTEEQWRS" * 5, "does not look like DNA"),
        ("ACGU" * 20, "RNA"),
        ("", "no sequence"),
    ],
)
def test_what_is_not_dna_is_refused(load, sequence, message):
    with pytest.raises(ValueError, match=message):
        load([sequence])


def test_the_bundled_genome_has_its_known_split_and_baseline():
    options = SequenceOptions(path="bundled:ecoli_536.fa.gz", seq_len=128, alphabet="dna")
    description = SequenceData(options, batch_size=1).describe()
    assert "4,445,028 tokens to train on; 493,892 held out" in description
    assert "scores 1.3623" in description
