"""Data in object storage must give the batches that it gives from a disk."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest

from jaxprec.data.cache import shards
from jaxprec.data.readers import remote
from support.corpora import EOS, assert_same_batches, documents, load, write_jsonl, write_megatron
from support.s3 import s3  # noqa: F401

pytestmark = pytest.mark.slow
pytest.importorskip("moto")
TEXTS = documents(12)
IDS = [[*text.encode(), EOS] for text in TEXTS]


@pytest.fixture
def bucket(s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    return s3


def upload(bucket, *names):
    for name in names:
        bucket.fs.pipe_file(f"{bucket.name}/corpus/{name}", Path(name).read_bytes())
    return f"{bucket.url}/corpus"


def test_text_is_tokenized_from_a_folder_and_again_when_it_changes(bucket, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(shards, "SHARD_BYTES", 200)
    Path("b.jsonl.gz").write_bytes(gzip.compress(Path(write_jsonl("b", TEXTS[8:10])).read_bytes()))
    parquet.write_table(pyarrow.table({"text": TEXTS[10:]}), table := io.BytesIO())
    Path("c.parquet").write_bytes(table.getvalue())
    url = upload(bucket, write_jsonl("a.jsonl", TEXTS[:8]), "b.jsonl.gz", "c.parquet")
    assert_same_batches(first := load(url), load(write_jsonl("local.jsonl", TEXTS)))

    bucket.requests.clear()
    assert load(url).fingerprint == first.fingerprint
    assert not [path for method, path in bucket.requests if method == "GET" and "corpus" in path]
    upload(bucket, write_jsonl("a.jsonl", TEXTS[7::-1]))
    assert_same_batches(load(url), load(write_jsonl("local.jsonl", TEXTS[7::-1] + TEXTS[8:])))


def test_tokens_are_read_in_place_through_dropped_connections(bucket):
    write_megatron("a", IDS[:7])
    np.save("b.npy", np.concatenate(IDS[7:]))
    url = upload(bucket, "a.bin", "a.idx", "b.npy")
    bucket.drop(2)
    data = load([f"{url}/a", f"{url}/*.npy"])
    bucket.drop(2)
    assert_same_batches(data, load(write_jsonl("local.jsonl", TEXTS)))
    assert bucket.drops_left == 0
    assert len(list(Path("cache").glob("*/*.tokens"))) == 1

    bucket.fs.rm(f"{bucket.name}/corpus/a.bin")
    with pytest.raises(ValueError, match=r"corpus/a\.bin cannot be read"):
        list(map(data.train_batch, range(data.epoch_rows)))
    with pytest.raises(ValueError, match="has no file to read"):
        load(f"{url}/missing.jsonl")
    with pytest.raises(ValueError, match="cache_dir must be on a file system"):
        load("local.jsonl", cache_dir=url)
