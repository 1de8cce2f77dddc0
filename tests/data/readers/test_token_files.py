"""Data that is already tokenized must give the batches of its text."""

import gzip
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from jaxprec.data import SequenceData, SequenceOptions
from jaxprec.data.cache import in_place, shards
from jaxprec.data.readers import token_files
from jaxprec.data.tokenizers import tokenizer_from
from support.cli import command
from support.corpora import (
    BOS,
    EOS,
    PAD,
    assert_same_batches,
    documents,
    load,
    train,
    write_jsonl,
    write_megatron,
)

TEXTS = documents()
IDS = [[*text.encode()] for text in TEXTS]
ENDED = [[*row, EOS] for row in IDS]
FLAT = np.concatenate(ENDED)
PADDED = np.array([[BOS, *row] + [PAD] * (90 - len(row)) for row in ENDED])


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch):
    """Documents then straddle every kind of block."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)
    monkeypatch.setattr(token_files, "_DOCUMENTS", 7)
    monkeypatch.setattr(token_files, "_TOKENS", 50)
    monkeypatch.setattr(in_place, "_TOKENS", 32)
    monkeypatch.setattr(in_place, "_PAGE", 4)


def text(**options):
    return load(write_jsonl("text.jsonl", TEXTS), **options)


def npy(array, name="a.npy"):
    np.save(name, array)
    return name


def parquet(rows, kind="list_"):
    pyarrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    id = pyarrow.int32()
    kind = pyarrow.list_(id, 91) if kind == "fixed" else getattr(pyarrow, kind)(id)
    with open("a.parquet", "wb") as file:
        table = pyarrow.table({"n": range(len(rows)), "input_ids": pyarrow.array(rows, kind)})
        writer.write_table(table, file, row_group_size=25)
    return "a.parquet"


def folder():
    os.mkdir("corpus")
    write_megatron("corpus/a", ENDED[:21])
    write_megatron("corpus/b", [[EOS]])
    npy(np.concatenate(ENDED[21:]), "corpus/c.npy")
    return "corpus"


def bare():
    FLAT.astype("<u2").tofile("train.bin")
    return "train.bin"


WRITERS = {
    "Megatron": lambda: write_megatron("a", ENDED),
    "no EOS": lambda: write_megatron("a", IDS, "i"),
    "BOS, and empty ones": lambda: write_megatron("a", [[], [EOS], *([BOS, *x] for x in ENDED)]),
    "sentences": lambda: write_megatron("a", ENDED, "q", sentence=11),
    "its prefix": lambda: write_megatron("a.v1", ENDED, "B")[:-4],
    "its index": lambda: write_megatron("a", ENDED).replace("bin", "idx"),
    "a pattern": lambda: write_megatron("a", ENDED).replace("bin", "*"),
    "a folder": folder,
    "flat": lambda: npy(FLAT.astype(">u4")),
    "BOS alone": lambda: npy(np.concatenate([[BOS, *row] for row in IDS])),
    "padded rows": lambda: npy(PADDED),
    "JSONL": lambda: write_jsonl("a.jsonl", [[], *ENDED], "input_ids"),
    "padded JSONL": lambda: write_jsonl("a.jsonl", (PADDED * 1.0).tolist(), "tokens"),
    "Parquet": lambda: parquet(ENDED),
    "large lists": lambda: parquet([*IDS, []], "large_list"),
    "fixed lists": lambda: parquet(PADDED.tolist(), "fixed"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_ids_give_the_split_and_the_batches_of_their_text(write, monkeypatch):
    if not (path := write()).endswith((".bin", ".npy")):
        monkeypatch.setattr(shards, "SHARD_BYTES", 3000)
    ours = load(path)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    assert_same_batches(ours, theirs := text())
    assert (ours.fingerprint, ours.order) == (theirs.fingerprint, theirs.order)


def test_training_on_megatrons_files_gives_the_losses_of_the_text():
    losses, _ = train(load(write_megatron("a", ENDED)), "megatron")
    assert losses == train(text(), "text")[0]
    assert losses[-1]["eval_loss"] > 0


def test_bare_ids_need_their_type():
    with pytest.raises(ValueError, match=r"neither NumPy's header nor .* data\.token_dtype"):
        load(bare())
    assert_same_batches(load(bare(), token_dtype="uint16"), text())
    assert_same_batches(load(write_jsonl("text.bin", TEXTS)), text())


def test_a_row_ends_a_document_and_an_array_with_no_eos_is_one():
    rows = [row[:9] for row in IDS]
    assert_same_batches(load(npy(rows)), load(write_jsonl("a.jsonl", [x[:9] for x in TEXTS])))
    whole = write_jsonl("b.jsonl", ["".join(TEXTS)])
    assert_same_batches(load(npy(np.concatenate(IDS), "b.npy")), load(whole))


def test_dna_in_place_is_searched_for_shared_kmers():
    genes = documents(12, alphabet="ACGT", longest=60)
    genes = [gene + genes[6] for gene in genes]
    ours = load(write_megatron("a", [[*x.encode(), EOS] for x in genes]), alphabet="dna")
    theirs = load(write_jsonl("a.jsonl", genes), alphabet="dna")
    assert_same_batches(ours, theirs)
    assert ours.describe() == theirs.describe()
    assert "0.00% of the training" not in ours.describe()


def test_copies_of_held_out_documents_are_not_trained_on():
    data = load(write_megatron("a", ENDED), eval_path=write_jsonl("held.jsonl", TEXTS[:11]))
    assert "13 record(s) in both files are left out" in data.describe()
    rest = [x for x in TEXTS if x not in TEXTS[:11]]
    assert_same_batches(data, load(write_jsonl("rest.jsonl", rest), eval_path="held.jsonl"))


def test_the_tokens_are_not_copied_and_a_moved_corpus_is_not_read_again(monkeypatch):
    rows = np.random.default_rng(0).integers(4, 256, (20, 20_000)).tolist()
    for module, name in [(shards, "SHARD_BYTES"), (in_place, "_TOKENS")]:
        monkeypatch.setattr(module, name, 1 << 20)
    first = load(write_megatron("a", rows), seq_len=8192)
    assert sum(file.stat().st_size for file in Path("cache").glob("*/*")) < 8000
    os.mkdir("staged")
    for name in ("a.bin", "a.idx"):
        shutil.copy2(name, "staged")
    with monkeypatch.context() as patch:
        patch.setattr(shards, "scan", None)
        assert_same_batches(load("staged/a", seq_len=8192), first)

    # An edit that puts the time back is seen by the samples, and any other by the time.
    for at, keeps_time in [(0, True), (30_000, False)]:
        edit("a.bin", at, b"\3\0", keeps_time)
        before, first = first, load("a", seq_len=8192)
        assert first.fingerprint != before.fingerprint


def edit(name, at, data, keeps_time=False):
    stat = os.stat(name)
    with open(name, "r+b") as file:
        file.seek(at)
        file.write(data)
    if keeps_time:
        os.utime(name, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_ids_are_checked_in_every_batch():
    data = load(write_megatron("a", ENDED), batch_size=256)
    data.train_batch(0)
    edit("a.bin", 0, struct.pack("<H", 256) * len(FLAT))
    with pytest.raises(ValueError, match=r"a\.bin, token \d.*: the id 256 is not among .* 256"):
        data.train_batch(0)
    os.truncate("a.bin", 10)
    with pytest.raises(ValueError, match=r"a\.bin is cut off"):
        data.train_batch(0)


def damaged(name, at, data):
    write_megatron("a", ENDED)
    edit(name, at, data) if data else os.truncate(name, at)
    return "a"


def saved(name, data):
    Path(name).write_bytes(data)
    return name


LFS = b"version https://git-lfs.github.com/spec/v1\n"
REFUSED = {
    r"a\.bin has 1,000 bytes, but its index": lambda: damaged("a.bin", 1000, b""),
    r"a\.idx has 1,000 bytes, and should": lambda: damaged("a.idx", 1000, b""),
    "not Megatron's index .*TNT": lambda: damaged("a.idx", 0, b"TNTIDX"),
    "not Megatron's index of integers": lambda: damaged("a.idx", 17, b"\7"),
    "its sequences do not follow": lambda: damaged("a.idx", 34 + 4 * 9, b"\1"),
    "its documents do not follow": lambda: damaged("a.idx", 34 + 12 * len(IDS) + 8 * 9, b"\1"),
    "token 2: the id -1 ": lambda: write_megatron("a", [[5, 6, -1]], "i"),
    r"token 1: the id 50257 .* data\.tokenizer": lambda: npy([5, 50257]),
    "has float64 of shape": lambda: npy(FLAT * 1.0),
    "has object of shape": lambda: npy(np.array(IDS, object)),
    r"shape \(2, 2, 2\)": lambda: npy(np.ones((2, 2, 2), int)),
    "column by column": lambda: npy(np.asfortranarray(PADDED)),
    "has 200 bytes, and should have": lambda: saved("b.npy", Path(npy(FLAT)).read_bytes()[:200]),
    "holds no sequence or text": lambda: npy([EOS] * 5),
    "has no .bin file beside it": lambda: os.remove(write_megatron("a", IDS)) or "a.idx",
    r"set data\.format=npy": lambda: saved("tokens", Path(npy(FLAT)).read_bytes()),
    "Git LFS pointer": lambda: saved("a.npy", LFS),
    "Unpack it": lambda: saved("a.npy.gz", gzip.compress(Path(npy(FLAT)).read_bytes())),
    "files of one kind": lambda: [npy(FLAT), write_jsonl("a.jsonl", TEXTS)],
    "line 67: the id 300 ": lambda: write_jsonl("a.jsonl", [*IDS, [300]], "input_ids"),
    "line 2: .* a list of integers": lambda: write_jsonl("a.jsonl", [[5], [5.5]], "input_ids"),
    "line 1: .* a list of integers": lambda: write_jsonl("a.jsonl", [["a", "b"]], "tokens"),
    "row 67: the id 300 ": lambda: parquet([*IDS, [300, 5]]),
    "row 2: .* a list of integers": lambda: parquet([[5], [5, None]]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(message, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 5000)
    with pytest.raises(ValueError, match=message):
        load(REFUSED[message]())


def test_a_tokenizer_by_name_or_only_its_ids(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<pad>", "<end>"], "initial_alphabet": bytewise.alphabet()}
    theirs.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=400, **options))
    theirs.save("tokenizer.json")
    path = write_megatron("a", [[*theirs.encode(x).ids, 1] for x in TEXTS])
    named = text(tokenizer="tokenizer.json", eos_id=1)
    assert_same_batches(load(path, tokenizer="tokenizer.json", eos_id=1), named)
    assert_same_batches(ids := load(path, vocab_size=400, eos_id=1), named)
    sample = "abc dé 日本"
    assert named.tokenizer.byte_lengths[theirs.encode(sample).ids].sum() == len(sample.encode())

    # As an export keeps them.
    for data in (named, ids):
        config = json.loads(json.dumps(data.tokenizer.config_options))
        again = tokenizer_from(data.tokenizer.files, config, "it")
        assert (again.name, again.eos_id, again.vocab_size) == (data.tokenizer.name, 1, 400)
    with pytest.raises(ValueError, match=r"model\.vocab_size is 256, but the tokenizer has 400"):
        ids.check_model({"vocab_size": 256})
    with pytest.raises(ValueError, match="Text needs a tokenizer"):
        text(vocab_size=400, eos_id=1)
    with pytest.raises(ValueError, match=r"data\.eos_id is 1, but the tokenizer's is 0"):
        load(path, eos_id=1)
    options = SequenceOptions(path=path, seq_len=32, tokenizer="tokenizer.json", eos_id=1)
    with pytest.raises(ValueError, match="a tokenizer of its own"):
        SequenceData(options, batch_size=1, tokenizer=text().tokenizer)


@pytest.mark.parametrize("order", [(2, 0, 1), (1, 1, 3, 2)], ids=["from 0", "from 1, requeued"])
@pytest.mark.parametrize("write", [lambda: write_jsonl("a.jsonl", TEXTS), WRITERS["Megatron"]])
def test_the_tasks_of_an_array_divide_the_shards_and_the_last_finishes(write, order, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 600 if (path := write()).endswith("l") else 50)
    keys = ["text-tiny", f"data.path={path}", "data.seq_len=32", "--workers=1"]
    written = []
    for n, task in enumerate(order, 1):
        said = command("prepare", *keys, "data.cache_dir=cache", "--tasks=3", f"--task-id={task}")
        assert ("tokens to train on" in said) == (n == len(order))
        written.append({x: x.stat().st_mtime_ns for x in Path("cache").glob("*/part-*.json")})
    assert len({len(shards) for shards in written}) == 3
    assert written[0].items() < written[-1].items()
    command("prepare", *keys, "data.cache_dir=alone")
    cache, alone = ({x.name for x in Path(name).glob("*/*")} for name in ("cache", "alone"))
    assert cache == alone
    assert_same_batches(load(path), load(path, cache_dir="alone"))
    assert "go together" in command("prepare", *keys, "--tasks=3", succeeds=False)
