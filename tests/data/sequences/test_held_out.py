"""What is held out, and what training may not learn because of it."""

import collections
import json
import os
import re
import shutil

import numpy as np
import pytest

from jaxprec.data import SequenceData, SequenceOptions, read_fasta
from jaxprec.data.sequences import overlap
from jaxprec.runs.migrations import explain
from support.cli import command
from support.sequences import RESIDUES, letters, loader, reverse_complement

ESM_LETTERS = np.array(list("....LAGVSERTIDPKQNFYMHWCXBUZO.-"))


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def epoch(data):
    """Each row of the first epoch, with a batch size of 1."""
    return [data.train_batch(step) for step in range(data.epoch_rows)]


def windows(batches, protein=False):
    """Each window's letters, and the same with a dot for each that is no label."""
    for batch in batches:
        for row in zip(batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True):
            for segment in range(1, row[2].max() + 1):
                ids, labels = (x[row[2] == segment] for x in row[:2])
                text = ESM_LETTERS[ids[1:-1]] if protein else np.array([*map(chr, ids[1:-1])])
                yield "".join(text), "".join(np.where(labels[:-2] >= 0, text, "."))


def held_out(data, **options):
    return [text for text, _ in windows(data.eval_batches(), **options)]


def scored(batches):
    return sum(int((batch["labels"] >= 0).sum()) for batch in batches)


def kmers(text, k):
    return [text[start : start + k] for start in range(len(text) - k + 1)]


def by_brute_force(records, held, k):
    """Each record, with a dot for each letter that is in a held-out k-mer of some complexity."""
    held = [text.upper() for text in held]
    held += map(reverse_complement, [*held] if k == 32 else [])
    seen = {
        kmer
        for text in held
        for kmer in kmers(text, k)
        if 3 * len(set(kmers(kmer, 3))) > k - 2 and not (k == 32 and "N" in kmer)
    }
    for record in records:
        shown = list(re.sub("[Nn]", ".", record) if k == 32 else record.upper())
        for start, kmer in enumerate(kmers(record.upper(), k)):
            if kmer in seen:
                shown[start : start + k] = "." * k
        yield "".join(shown)


def patchwork(seed, alphabet, k):
    """Records made of pieces of one sequence, of repeats, and of new letters."""
    random = np.random.default_rng(seed)
    source = letters(seed, 1500, alphabet)

    def piece():
        length, kind = random.integers(k - 3, 2 * k), random.integers(7)
        at = random.integers(len(source) - length)
        text = source[at : at + length]
        return [
            text,
            text.lower(),
            reverse_complement(text) if k == 32 else text[::-1],
            (source[: random.integers(1, 14)] * 2 * k)[:length],
            "N" if k == 32 else "X",
            *[letters(random.integers(1 << 30), length, alphabet)] * 2,
        ][kind]

    return ["".join(piece() for _ in range(random.integers(1, 7))) + "A" for _ in range(90)]


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize(("alphabet", "k"), [("dna", 32), ("protein", 20)])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 30))]
)
def test_just_the_shared_spans_lose_their_labels(load, monkeypatch, seed, alphabet, k, by_file):
    # So that spans straddle both.
    monkeypatch.setattr("jaxprec.data.sequences.overlap.TASK_TOKENS", 701)
    monkeypatch.setattr("jaxprec.data.sequences.overlap._CHUNK", 97)
    records, protein = patchwork(seed, "ACGT" if k == 32 else RESIDUES, k), k == 20
    files = (records[15:], records[:15]) if by_file else (records,)
    data = load(*files, alphabet=alphabet, seq_len=400, pack=False)
    held = held_out(data, protein=protein)
    trained, labelled = zip(*windows(epoch(data), protein), strict=True)
    assert {*trained, *held} == {record.upper() if protein else record for record in records}
    assert list(labelled) == list(by_brute_force(trained, held, k))
    shared = "".join(labelled).count(".") - (0 if protein else "".join(trained).count("N"))
    assert shared > 100
    total = sum(map(len, trained))
    assert f"{shared / total:.2%} of the training tokens ({shared:,}) share" in data.describe()


@pytest.mark.parametrize(
    "copy",
    [
        lambda bases: bases[:100] + "ACGT".replace(bases[100], "")[0] + bases[101:],
        lambda bases: bases[:-900] + bases[-900:-400].lower() + bases[-400:],
        reverse_complement,
    ],
    ids=["one base", "lower case", "other strand"],
)
@pytest.mark.parametrize("options", [{}, {"overlap": 50}], ids=str)
def test_a_near_copy_of_a_genome_teaches_nothing_of_its_held_out_end(load, copy, options):
    genome = letters(0, 20_000)
    data = load([genome, copy(genome)], batch_size=200, pack=False, **options)
    held = "".join(held_out(data)).upper()
    unseen = {*kmers(held, 32), *kmers(reverse_complement(held), 32)}
    learnt = {k for _, text in windows([data.train_batch(0)]) for k in kmers(text.upper(), 32)}
    assert len(held) == 4000
    assert not unseen & learnt
    assert "11.11% of the training tokens (4,000) share a 32-mer" in data.describe()


def test_a_kmer_that_spans_two_records_is_not_shared(load):
    bases = letters(0, 40)
    for train, held in [([bases[:20], bases[20:]], [bases]), ([bases], [bases[:20], bases[20:]])]:
        assert scored(epoch(load(train, held))) == 40


@pytest.mark.parametrize(
    ("alphabet", "unit"),
    [("dna", "A"), ("dna", "CA"), ("dna", "TTAGGG"), ("protein", "Q"), ("protein", "GGGGS")],
)
def test_a_simple_repeat_is_still_trained_on(load, alphabet, unit):
    flanks = [letters(seed, 100, "ACGT" if alphabet == "dna" else RESIDUES) for seed in range(2)]
    data = load([flanks[0] + unit * 40], [unit * 40 + flanks[1]], alphabet=alphabet, pack=False)
    assert "." not in "".join(text for _, text in windows(epoch(data), alphabet == "protein"))


def test_masked_training_selects_no_shared_residue(load):
    own, shared = letters(0, 100, RESIDUES), letters(1, 100, RESIDUES)
    options = {"alphabet": "protein", "masked": True, "batch_size": 200}
    batch = load([own + shared + own], [shared], seq_len=302, **options).train_batch(0)
    selected = (batch["labels"] >= 0).any(0)
    assert selected.tolist() == [False, *[True] * 100, *[False] * 100, *[True] * 100, False]
    assert {"".join(ESM_LETTERS[row[101:201]]) for row in batch["input_ids"]} == {shared}


def test_swissprot_teaches_almost_no_held_out_20_mer():
    path = "bundled:swissprot.fa.gz"
    longest = max(len(record.sequence) for record in read_fasta(path))
    options = SequenceOptions(path=path, seq_len=longest + 2, alphabet="protein")
    data = SequenceData(options, batch_size=1)

    def stream(batches):
        """The labels end to end, with a dot for all else."""
        labels = np.concatenate([batch["labels"].ravel() for batch in batches])
        return "".join(ESM_LETTERS[np.maximum(labels, 0)])

    held, learnt = stream(data.eval_batches()), stream(epoch(data))
    places = collections.defaultdict(list)
    for start, kmer in enumerate(kmers(held, 20)):
        if "." not in kmer:
            places[kmer].append(start)
    leaked = {
        at + i for k in places.keys() & kmers(learnt, 20) for at in places[k] for i in range(20)
    }
    assert len(leaked) < 0.002 * len(held.replace(".", ""))


def test_text_leaves_out_equal_documents_and_nothing_else(load):
    first, second = letters(0, 100, RESIDUES), letters(1, 100, RESIDUES)
    data = load([first, second + "A", second], [second], alphabet="text", pack=False)
    assert sorted(text for _, text in windows(epoch(data))) == sorted([first, second + "A"])
    assert "1 record(s) in both files are left out of training, 33.22% of it" in data.describe()


def test_data_that_only_repeats_the_held_out_data_is_refused(load):
    with pytest.raises(ValueError, match="nothing is left to train on"):
        load([letters(0, 500) + "N"], [reverse_complement(letters(0, 500))])


@pytest.mark.parametrize(
    "records",
    [
        [letters(0, 18_000) + "N" * 2000],
        [letters(0, 17_990) + "N" * 2000 + letters(1, 10)],
        [letters(0, 17_000) + "n" * 9000 + letters(1, 1000) + "N" * 5000],
        [letters(0, 9000) + "N" * 3000] * 2,
    ],
    ids=["at the end", "nearly", "twice", "in copies"],
)
def test_bases_are_held_out_and_not_a_gap(load, records):
    data = load(records, pack=False)
    held = sorted(held_out(data), key=records[0].rindex)
    assert "".join(held) == re.sub("[Nn]", "", records[0])[-1800 // len(records) :]
    assert scored(epoch(data)) == 16_200
    assert "may have trained on" in explain(data.corrections(1))


@pytest.mark.parametrize(("alphabet", "unknown"), [("dna", "N"), ("protein", "X")])
def test_records_of_unknown_letters_are_not_all_that_is_held_out(load, alphabet, unknown):
    own = [letters(seed, 3000, "ACGT" if unknown == "N" else RESIDUES) for seed in range(3)]
    data = load([*own, *(unknown * n for n in range(20, 100))], alphabet=alphabet, pack=False)
    held = "".join(held_out(data, protein=unknown == "X"))
    assert len(held) == 900
    assert any(record.endswith(held) for record in own)


def test_a_held_out_file_of_unknown_residues_is_refused(load):
    with pytest.raises(ValueError, match=r"eval\.fa has nothing to hold out"):
        load([letters(0, 50, RESIDUES)], ["X" * 50], alphabet="protein")


def test_a_few_evaluation_batches_have_labels_though_most_rows_have_none(load):
    data = load([letters(0, 100)], ["N" * 5000 + letters(1, 20) + "N" * 5000], batch_size=2)
    assert scored(data.eval_batches(1)) == 20


def test_masking_selects_something_of_one_held_out_peptide(load):
    options = {"alphabet": "protein", "masked": True, "mask_fraction": 0.02}
    assert scored(load([letters(0, 50, RESIDUES)], ["MKV"], **options).eval_batches()) > 0


@pytest.mark.parametrize("alphabet", ["dna", "text"])
@pytest.mark.parametrize("lengths", [[30_000], range(50, 250)], ids=["one record", "many"])
def test_the_held_out_data_is_capped_and_the_rest_is_trained_on(
    load, monkeypatch, lengths, alphabet
):
    monkeypatch.setattr("jaxprec.data.sequences.split._RECORDS_A_PASS", 3)
    records = [letters(length, length) for length in lengths]
    options = {"alphabet": alphabet, "pack": False}
    whole, data = load(records, **options), load(records, eval_max_tokens=1000, **options)
    held, trained = held_out(data), [text for text, _ in windows(epoch(data))]
    assert 900 <= sum(map(len, held)) <= 1000
    assert collections.Counter("".join(held + trained)) == collections.Counter("".join(records))
    assert not any(text in "".join(trained) for text in held)
    assert all(text in "".join(held_out(whole)) for text in held)
    assert data.check_held_out([whole.split]) is None
    assert "eval_max_tokens" in explain(data.corrections(1))


@pytest.mark.parametrize("by_file", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ten_million_tokens_at_most_are_scored_by_default(tmp_path, by_file):
    (tmp_path / "big.txt").write_bytes(b"held out\n" * 1_500_000)
    (tmp_path / "small.txt").write_text("trained on")
    paths = {"path": str(tmp_path / "big.txt"), "eval_fraction": 0.9}
    if by_file:
        paths = {"path": str(tmp_path / "small.txt"), "eval_path": paths["path"]}
    options = SequenceOptions(**paths, seq_len=100_002, cache_dir=str(tmp_path / "cache"))
    assert len(SequenceData(options, batch_size=1).eval_batches()) == 100


def test_all_of_a_capped_evaluation_file_stays_out_of_training(load):
    records = [letters(seed, 100) for seed in range(30)]
    data = load(records, records[:20], eval_max_tokens=500, pack=False)
    assert len(held := held_out(data)) == 5
    assert set(held) < set(records[:20])
    assert {text for text, _ in windows(epoch(data))} == set(records[20:])


RECORDS = [letters(seed, 100) for seed in range(60)]
NEW, OTHER = [letters(100, 300)], [letters(101, 300)]
PIECES = [record[10:70] for record in RECORDS[:4]]


@pytest.mark.parametrize(
    ("splits", "accepted"),
    [
        ([0.1, 0.1], True),
        ([0.3, 0.1], True),
        ([0.1, 0.3], False),
        ([0.3, 0.1, 0.3], False),
        ([NEW, 0.1], False),
        ([0.1, NEW], True),
        ([NEW, OTHER, NEW], True),
        ([NEW, RECORDS[:1]], False),
        ([NEW, [reverse_complement(PIECES[0]).lower()]], False),
        ([PIECES, NEW, PIECES], False),
        ([PIECES, PIECES[:2] + NEW], True),
        ([PIECES[:2], PIECES], False),
        ([RECORDS[:4], PIECES], True),
        ([PIECES, RECORDS[:4]], False),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_no_later_split_holds_out_what_was_trained_on(load, tmp_path, splits, accepted):
    def under(number):
        if isinstance(splits[number], float):
            return load(RECORDS, eval_fraction=splits[number])
        return load(RECORDS, splits[number], name=f"{number}.fa")

    earlier = json.loads(json.dumps([under(n).split for n in range(len(splits) - 1)]))
    verdict = under(len(splits) - 1).check_held_out(earlier)
    assert verdict is None if accepted else "were in the training data under" in verdict
    shutil.rmtree(tmp_path / "cache")
    assert under(len(splits) - 1).check_held_out(earlier) == verdict
    keys = [{key: split[key] for key in ("eval_path", "eval_fraction")} for split in earlier]
    assert under(len(splits) - 1).check_held_out(keys) == verdict


def test_an_evaluation_file_that_was_written_over_is_judged_by_what_it_held(load, tmp_path):
    before = load(RECORDS, PIECES[:2]).split
    assert load(RECORDS, PIECES[:1]).check_held_out([before]) is None
    assert load(RECORDS, PIECES).check_held_out([before]).startswith("120 tokens of")
    shutil.rmtree(tmp_path / "cache")
    assert "has changed or is gone" in load(RECORDS, PIECES[:1]).check_held_out([before])
    assert load(RECORDS, NEW).check_held_out([before]) is None


def test_what_text_trained_on_cannot_be_held_out_as_dna(load):
    before = load(RECORDS, PIECES, alphabet="text").split
    assert load(RECORDS, PIECES).check_held_out([before]).startswith("240 tokens of")


def test_the_held_out_fingerprint_follows_what_is_scored(load):
    def fingerprint(held=NEW, **options):
        return load(RECORDS, held, **options).held_out_fingerprint

    same = [{"name": "moved.fa"}, {"overlap": 9}, {"seed": 1}, {"batch_size": 3}]
    assert {fingerprint(**options) for options in same} == {fingerprint()}
    other = [{"held": OTHER}, {"held": None}, {"seq_len": 64}, {"uppercase_labels": True}]
    other += [{"pack": False}, {"mask_ambiguous": False}, {"eval_max_tokens": 99}, {}]
    assert len({fingerprint(**options) for options in other}) == len(other)


def test_the_overlap_is_found_once_for_every_shape_of_row(load, monkeypatch):
    described = load(RECORDS, PIECES).describe()
    monkeypatch.delattr("jaxprec.data.sequences.kmers.Windows.keys")
    assert load(RECORDS, PIECES, seq_len=64, pack=False).describe() == described


@pytest.mark.slow
def test_prepares_workers_find_what_one_process_does(load, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxprec.data.sequences.overlap.TASK_TOKENS", 1000)
    records = patchwork(0, "ACGT", 32)
    alone = load(records)
    keys = f"data.path={tmp_path}/train.fa", f"data.cache_dir={tmp_path}/other"
    output = command("prepare", "quickstart", *keys, "--workers", 2)
    assert "finding overlap: 100%" in output
    assert alone.describe() in output
    monkeypatch.delattr("jaxprec.data.sequences.kmers.Windows.keys")
    assert load(records, cache_dir=f"{tmp_path}/other").split == alone.split


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("size", [None, 100], ids=["zeroed", "cut short"])
def test_damage_to_the_files_of_a_search_stops_it(load, monkeypatch, tmp_path, which, size):
    def damaged_first(*arguments, map_tasks=overlap.map_tasks, **options):
        file = sorted(tmp_path.glob("cache/*/*.tmp"), key=os.path.getsize)[-3:][which]
        file.write_bytes(file.read_bytes()[:size] if size else bytes(file.stat().st_size))
        return map_tasks(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(overlap, "map_tasks", damaged_first)
        with pytest.raises(ValueError, match="is damaged or cut short"):
            load(RECORDS, PIECES)
    assert not list(tmp_path.glob("cache/*/*.tmp"))
    assert "(240) share a 32-mer" in load(RECORDS, PIECES).describe()
