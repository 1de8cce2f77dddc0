"""What must hold for any file. The examples are seeded."""

import collections
import gzip
import json
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from jaxprec.data import SequenceOptions, read_fasta
from jaxprec.data.cache import shards
from jaxprec.data.readers import documents
from jaxprec.data.readers import text as chunks
from jaxprec.data.sequences.packing import PackedRows, Packing, write_tables
from jaxprec.data.sequences.prepared import load_tokens
from jaxprec.data.tokenizers import ByteTokenizer
from jaxprec.errors import InputError
from support import seeded

BYTES = ByteTokenizer()


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


RECORDS = st.lists(
    st.tuples(st.text("ab1|>@+#é", max_size=6), st.text("ACGTNacgtn*-", max_size=60)),
    min_size=1,
    max_size=8,
)
PROSE = st.text('ab\x02  \n.é中🧬"\\>{', min_size=1, max_size=200).map("x{}".format)


@st.composite
def saved(draw, text):
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    content = text.encode(draw(st.sampled_from(["utf-8"] * 3 + ["utf-8-sig", "utf-16", "utf-32"])))
    return gzip.compress(content, mtime=0) if draw(st.integers(0, 3)) == 3 else content


@st.composite
def as_fasta(draw, records):
    width, margin = draw(st.integers(1, 70)), draw(st.sampled_from(["", " ", "  61 "]))
    between = draw(st.sampled_from(["\n", "\n\n", " \n", "\n; a > b\n"]))
    lines = []
    for id, letters in records:
        lines += [f">{id} x>y" if id else ">"]
        lines += [margin + letters[at : at + width] for at in range(0, len(letters), width)]
    return between.join(lines) + draw(st.sampled_from(["", "\n"]))


@st.composite
def as_fastq(draw, records):
    width, text = draw(st.sampled_from([7, 100])), ""
    for id, letters in records:
        qualities = draw(st.text("@+>#;5", min_size=len(letters), max_size=len(letters)))
        body = (textwrap.fill(x, width, break_on_hyphens=False) for x in (letters, qualities))
        text += f"@{id}\n" + "\n+\n".join(body) + "\n"
    return text


def tokenized(path, chunk, shard_bytes):
    """The documents in the cache, with every size made tiny."""
    options = SequenceOptions(path=str(path), seq_len=8, cache_dir=str(path.parent / "cache"))
    with (
        mock.patch.object(chunks, "_CHUNK", chunk),
        mock.patch.object(shards, "SHARD_BYTES", shard_bytes),
        mock.patch.object(documents, "_WINDOW", 64),
    ):
        corpus = load_tokens(str(path), options, BYTES)
    (block,) = corpus.documents()
    spans = zip(block.starts.tolist(), block.lengths.tolist(), strict=True)
    found = [corpus.tokens(*span).tobytes() for span in spans]
    counts = {byte: count for byte, count in enumerate(corpus.histogram) if count}
    assert counts == collections.Counter(b"".join(found))
    assert block.digests.tolist() == list(map(xxhash.xxh3_64_intdigest, found))
    return [document.decode() for document in found]


@seeded(150)
@given(RECORDS, st.sampled_from([(as_fasta, "a.fa"), (as_fastq, "a.fq")]), st.data())
def test_records_come_back_however_they_were_saved_and_divided(records, kind, data):
    write, name = kind
    content = data.draw(write(records).flatmap(saved))
    chunk, shard_bytes = data.draw(st.integers(5, 300)), data.draw(st.integers(30, 300))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content)
        with mock.patch.object(chunks, "_CHUNK", chunk):
            assert list(read_fasta(path)) == records
        if sequences := [letters for _, letters in records if letters]:
            assert tokenized(path, chunk, shard_bytes) == sequences


@seeded(80)
@given(st.lists(PROSE, min_size=1, max_size=5), st.sampled_from(["a.txt", "a.jsonl"]), st.data())
def test_text_comes_back_however_it_was_saved_and_divided(expected, name, data):
    if name == "a.txt":
        expected = [text := "".join(expected)]
    else:
        escaped = data.draw(st.booleans())
        text = "\n".join(json.dumps({"text": one}, ensure_ascii=escaped) for one in expected)
    chunk, shard_bytes = data.draw(st.integers(5, 300)), data.draw(st.integers(30, 300))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data.draw(saved(text)))
        # The ids 0 to 3 are special, and 3 is the unknown.
        assert tokenized(path, chunk, shard_bytes) == [x.replace("\2", "\3") for x in expected]


SCRAPS = [b">", b"@", b"+", b"\n", b"\r", b"ACGT", b" ", b"#", b'"', b"\xff\xfe", b"\xc2", b"\0"]
SCRAPS += [b"\x1f\x8b", b"PK\x03\x04", b"\xef\xbb\xbf", b"\x28\xb5\x2f\xfd", b">a\n", b"@a\nA\n+\n"]


@seeded(200)
@given(st.lists(st.sampled_from(SCRAPS), max_size=12).map(b"".join), st.integers(5, 20))
def test_any_bytes_give_records_or_a_message_whatever_the_chunks(content, chunk):
    def outcome(path):
        try:
            return list(read_fasta(path))
        except InputError as error:
            return str(path) in str(error)

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.fa")).write_bytes(content)
        whole = outcome(path)
        assert whole is not False
        with mock.patch.object(chunks, "_CHUNK", chunk):
            assert outcome(path) == whole


@seeded(120)
@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=12),
    st.integers(3, 20),
    st.sampled_from(["cut", "whole", "pad"]),
    st.data(),
)
def test_packing_keeps_every_window_and_labels_each_token_with_the_next(
    lengths, seq_len, fill, data
):
    overlap, cut = data.draw(st.integers(0, seq_len - 3)), data.draw(st.integers(0, len(lengths)))
    lengths, tokens = np.array(lengths), np.arange(4, 4 + sum(lengths))
    starts, (bos, eos) = np.cumsum(lengths) - lengths, (BYTES.bos_id, BYTES.eos_id)
    expected = []
    for rest in np.split(tokens, starts[1:]):
        while len(rest) > seq_len - 2:
            window, rest = rest[: seq_len - 2], rest[seq_len - 2 - overlap :]
            expected.append(([bos, *window, eos], [*window, -100, -100]))
        expected.append(([bos, *rest, eos], [*rest, eos, -100]))

    packing, labels = Packing(seq_len, overlap, fill), np.arange(4 + len(tokens))
    with tempfile.TemporaryDirectory() as folder:
        blocks = [(starts[:cut], lengths[:cut]), (starts[cut:], lengths[cut:])]
        write_tables(stem := Path(folder, "rows"), blocks, packing)
        packed = PackedRows(stem, lambda at, n: tokens[at : at + n], packing, BYTES, labels)
        batch = packed.batch(range(len(packed)))
    rows = [{name: values[n] for name, values in batch.items()} for n in range(len(packed))]
    found = []
    for row in rows:
        segments = row["segment_ids"]
        assert (row["labels"][segments == 0] == -100).all()
        assert segments.max() == 1 if fill == "pad" else segments.max() >= 1
        for segment in range(1, segments.max() + 1):
            ids, labels = (
                row[key][segments == segment].tolist() for key in ("input_ids", "labels")
            )
            if ids[0] != bos:
                assert (fill, segment) == ("cut", 1)
                ids, labels = (a + b for a, b in zip(found.pop(), (ids, labels), strict=True))
            found.append((ids, labels))
    assert sorted(found) == sorted(expected)
    if fill == "cut":
        assert all(row["segment_ids"].all() for row in rows[:-1])
