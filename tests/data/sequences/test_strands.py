"""Reverse complements and masked training, for DNA."""

import collections

import numpy as np
import pytest

from jaxprec.data.tokenizers import tokenizer_from
from support.sequences import letters, loader, reverse_complement

MASK = 255


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def text(ids):
    return bytes(ids[ids > 3].astype(np.uint8)).decode()


def test_two_epochs_read_each_window_once_from_each_strand(load):
    genes = [letters(seed, 30, "ACGTacgtN") for seed in range(200)]
    data = load(genes, ["ACGTT"], seq_len=32, batch_size=200, reverse_complement=True)
    first, second = ({*map(text, data.train_batch(step)["input_ids"])} for step in range(2))
    assert first | second == {*genes, *map(reverse_complement, genes)}
    assert 70 < len(first & {*genes}) < 130
    assert text(data.eval_batches()[0]["input_ids"]) == "ACGTT"


def test_a_window_that_lies_in_two_rows_is_of_one_strand(load):
    genes = [letters(seed, 20, "AC") + "R" for seed in range(40)]
    data = load(genes, ["ACGTT"], seq_len=32, reverse_complement=True)
    seen = collections.Counter(
        "".join(text(data.train_batch(step)["input_ids"]) for step in range(data.epoch_rows))
    )
    given = collections.Counter("".join(genes))
    assert [seen[a] + seen[b] for a, b in ("AT", "CG", "RY")] == [given[x] for x in "ACR"]
    assert seen["T"] + seen["G"] == 20 * seen["Y"] > 0


def test_held_out_kmers_and_the_documents_end_follow_the_strand(load):
    own, shared = letters(0, 60), letters(1, 40)
    options = {"seq_len": 52, "reverse_complement": True, "mask_ambiguous": False}
    data = load([own + shared], [shared], batch_size=4, **options)
    batch = data.train_batch(0)
    found = {
        text(ids): (text(labels), 0 in labels)
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    }
    assert found == {
        own[:50]: (own[:50], False),
        own[50:] + shared: (own[50:], True),
        reverse_complement(own[:50]): (reverse_complement(own[:50]), True),
        reverse_complement(own[50:] + shared): (reverse_complement(own[50:]), False),
    }


def test_masked_training_hides_bases_and_puts_in_only_bases(load):
    genes = [letters(seed, 254, "ACGTacgtN") for seed in range(100)]
    options = {"batch_size": 100, "uppercase_labels": True}
    ids = load(genes, ["ACGTT" * 9], **options).train_batch(0)["input_ids"]
    data = load(genes, ["ACGTT" * 9], masked=True, **options)
    batch = data.train_batch(0)
    selected, is_base = batch["labels"] >= 0, np.isin(ids, [*b"ACGTacgt"])
    assert not (selected & ~is_base).any()
    assert selected.sum() / is_base.sum() == pytest.approx(0.15, abs=0.01)
    assert text(batch["labels"]) == text(ids[selected]).upper()
    assert (batch["input_ids"] == ids)[~selected].all()
    shown = selected & (batch["input_ids"] != MASK)
    assert shown.sum() / selected.sum() == pytest.approx(0.2, abs=0.03)
    assert {*text(batch["input_ids"][shown & (ids < ord("a"))])} == {*"ACGT"}
    assert {*text(batch["input_ids"][shown & (ids >= ord("a"))])} == {*"acgt"}
    assert data.model_options == {"mask_token_id": MASK}
    assert tokenizer_from(data.tokenizer.files, {}, "an export").mask_id == MASK


def test_only_dna_has_a_reverse_complement(load):
    with pytest.raises(ValueError, match="reverse_complement is for DNA"):
        load(["ACGT"], alphabet="text", reverse_complement=True)
