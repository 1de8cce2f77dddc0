import collections
import json

import chex
import numpy as np
import pytest
import tokenizers

from jaxprec import models
from jaxprec.data import SequenceData, SequenceOptions, read_fasta

SWISSPROT = "bundled:swissprot.fa.gz"
CLS, PAD, EOS, UNK, MASK = 0, 1, 2, 3, 32
LETTERS = np.array(list("....LAGVSERTIDPKQNFYMHWCXBUZO.-"))


def proteins(path=SWISSPROT, batch_size=16, seed=0, masked=True, **options):
    options = SequenceOptions(path=str(path), **{"seq_len": 1024, "alphabet": "protein"} | options)
    return SequenceData(options, batch_size=batch_size, seed=seed, masked=masked)


def uncorrupted(batch):
    return np.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])


def test_masking_has_its_proportions_and_spares_special_tokens():
    batch = proteins(batch_size=256).train_batch(0)
    original, selected = uncorrupted(batch), batch["labels"] >= 0
    assert original[selected].min() > UNK
    assert selected.sum() / (original > UNK).sum() == pytest.approx(0.15, abs=0.003)
    shown = batch["input_ids"][selected]
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    # One replacement in 27 draws the residue that was there.
    assert (shown == original[selected]).mean() == pytest.approx(0.1 + 0.1 / 27, abs=0.007)
    assert set(shown) == {*range(4, 31), MASK}


def test_masks_depend_only_on_the_seed_and_the_step():
    one, other = proteins(), proteins()
    other.train_batch(3)
    chex.assert_trees_all_equal(one.train_batch(7), other.train_batch(7))
    assert not np.array_equal(*(one.train_batch(step)["labels"] >= 0 for step in (7, 8)))
    small, large = (proteins(batch_size=n, seed=n).eval_batches()[0] for n in (2, 4))
    np.testing.assert_array_equal(small["labels"], large["labels"][:2])


@pytest.mark.parametrize("pack", [True, False])
def test_every_held_out_protein_comes_whole_and_once(pack, tmp_path):
    sequences = [r.sequence for r in read_fasta(SWISSPROT) if len(r.sequence) <= 1022][:300]
    (tmp_path / "held.fa").write_text("".join(f">p\n{sequence}\n" for sequence in sequences))
    found, rows = [], 0
    for batch in proteins(eval_path=str(tmp_path / "held.fa"), pack=pack).eval_batches():
        for ids, segments in zip(uncorrupted(batch), batch["segment_ids"], strict=True):
            assert (ids[segments == 0] == PAD).all()
            rows += segments.any()
            for segment in range(1, segments.max() + 1):
                first, *body, last = ids[segments == segment]
                assert (first, last) == (CLS, EOS)
                found.append("".join(LETTERS[body]))
    assert collections.Counter(found) == collections.Counter(sequences)
    assert rows < 130 if pack else rows == 300


def test_case_and_a_final_stop_change_nothing(tmp_path):
    sequences = [record.sequence for record in read_fasta(SWISSPROT)][:40]
    (tmp_path / "plain.fa").write_text("".join(f">p\n{s}\n" for s in sequences))
    (tmp_path / "other.txt").write_text("".join(f">p\n{s.lower()}*\n" for s in sequences))
    assert (
        proteins(tmp_path / "plain.fa").fingerprint == proteins(tmp_path / "other.txt").fingerprint
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "bundled:ecoli_536.fa.gz"}, "looks like DNA"),
        ({"path": "bundled:kjv_new_testament.txt.gz", "format": "text"}, "not look like protein"),
        ({"alphabet": "text", "vocab_size": 9, "eos_id": 0}, "a tokenizer with a mask token"),
        ({"mask_fraction": 15}, "mask_fraction must lie between 0 and 1"),
    ],
)
def test_the_wrong_data_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        proteins(**options)


def test_a_checkpoints_tokenizer_with_ids_past_16_bits(tmp_path):
    words = {"[UNK]": 0, "<end>": 1, "in": 2, "the": 70_000, "beginning": 300}
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    theirs.enable_truncation(2)
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="names an EOS token"):
        models.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    (tmp_path / "train.txt").write_text("in the beginning " * 2)
    (tmp_path / "held.txt").write_text("the the")
    paths = {"path": str(tmp_path / "train.txt"), "eval_path": str(tmp_path / "held.txt")}
    tokenizer = models.load_tokenizer(tmp_path)
    data = SequenceData(SequenceOptions(**paths, seq_len=5), batch_size=2, tokenizer=tokenizer)
    batch = data.train_batch(0)
    assert batch["input_ids"].tolist() == [[1, 2, 70_000, 300, 1]] * 2
    # Only the second window ends the document.
    assert sorted(batch["labels"].tolist()) == [[2, 70_000, 300, end, -100] for end in (-100, 1)]
    with pytest.raises(ValueError, match="needs the byte tokenizer"):
        SequenceData(
            SequenceOptions(**paths, seq_len=5, alphabet="dna"), batch_size=2, tokenizer=tokenizer
        )
