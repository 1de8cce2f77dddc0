import collections
import errno
import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from jaxprec.data import SequenceOptions
from jaxprec.data.cache import arrays, shards, store
from jaxprec.data.cache import build as cache
from jaxprec.data.cache.corpus import Corpus
from jaxprec.data.sequences.prepared import Prepared, load_tokens
from jaxprec.data.tokenizers import ByteTokenizer
from support.cli import in_a_process

RECORDS = ["".join(np.random.default_rng(n).choice(list("ACGT"), 20 + n)) for n in range(40)]
BYTES = ByteTokenizer()
SHARD_BYTES = 1000

BUILD = f"""
import glob, os, signal, sys
from jaxprec.data import SequenceOptions
from jaxprec.data.cache import shards
from jaxprec.data.sequences.prepared import Prepared
from jaxprec.data.tokenizers import ByteTokenizer

shards.SHARD_BYTES = {SHARD_BYTES}

def build(cache="cache", workers=None):
    options = SequenceOptions(path="a.fa", seq_len=32, alphabet="dna", cache_dir=cache)
    return Prepared(options, ByteTokenizer(), workers).rows(masked=False)

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """A file of two shards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shards, "SHARD_BYTES", SHARD_BYTES)
    (tmp_path / "a.fa").write_text("".join(f">r\n{record}\n" for record in RECORDS))
    return tmp_path / "a.fa"


def build(cache="cache", path="a.fa", workers=None, alphabet="dna"):
    options = SequenceOptions(path=path, seq_len=32, alphabet=alphabet, cache_dir=cache)
    (prepared := Prepared(options, BYTES, workers)).rows(masked=False)
    return prepared


def documents(prepared):
    corpus = prepared.corpus
    return [
        corpus.tokens(start, length).tobytes().decode()
        for block in corpus.documents()
        for start, length in zip(block.starts.tolist(), block.lengths.tolist(), strict=True)
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*/*")}


def written(folder, pattern="*"):
    return {path: path.stat().st_mtime_ns for path in folder.glob(f"*/{pattern}")}


def test_a_finished_cache_is_only_read(tmp_path):
    assert documents(build()) == RECORDS
    before = written(tmp_path / "cache")
    assert documents(build()) == RECORDS
    assert written(tmp_path / "cache") == before


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(source):
    build()
    before = source.stat()
    source.write_text(source.read_text().replace(RECORDS[0], "A" * 20))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents(build()) == ["A" * 20, *RECORDS[1:]]


def test_a_folder_is_followed_as_files_come_and_go(tmp_path, source):
    # The cache lies within the folder, and is no part of the data.
    build(path=".")
    before = written(tmp_path / "cache", "part-*")
    (tmp_path / "b.fa").write_text(">b\n" + "ACGT" * 9)
    assert documents(build(path=".")) == [*RECORDS, "ACGT" * 9]
    assert before.items() < written(tmp_path / "cache", "part-*").items()
    source.unlink()
    assert documents(build(path=".")) == ["ACGT" * 9]


def test_a_file_that_changes_during_the_build_is_refused(source, monkeypatch):
    def append_afterwards(*arguments, map_tasks=cache.map_tasks, **options):
        yield from map_tasks(*arguments, **options)
        source.write_text(source.read_text() + ">late\nGG\n")

    with monkeypatch.context() as patch:
        patch.setattr(cache, "map_tasks", append_afterwards)
        with pytest.raises(ValueError, match="changed while it was being read"):
            build()
    assert documents(build()) == [*RECORDS, "GG"]


@pytest.mark.parametrize("name", ["corpus-*.json", "rows-train-*.json", "format.json"])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, name):
    folder = build().corpus.folder
    (summary,) = folder.glob(name)
    for other in {*folder.iterdir()} - {summary} if name == "format.json" else ():
        other.unlink()
    summary.write_text(json.dumps({"format": store.FORMAT + 1}))
    before = contents(tmp_path / "cache")
    with pytest.raises(ValueError, match=f"has format {store.FORMAT + 1}, .* Upgrade jaxprec"):
        build()
    assert contents(tmp_path / "cache") == before


@pytest.mark.parametrize("name", ["*.tokens", "*.index", "*.short", "corpus-*", "rows-*.json"])
def test_a_file_cut_short_is_written_again(tmp_path, name):
    damaged = min(build().corpus.folder.glob(name))
    whole = contents(tmp_path / "cache")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    build()
    assert contents(tmp_path / "cache") == whole


def test_a_summary_cannot_point_outside_its_folder(tmp_path):
    (summary,) = build().corpus.folder.glob("corpus-*")
    first = json.loads(summary.read_text())["tokens"][0][0]
    (tmp_path / "outside").write_bytes(b"T" * summary.with_name(first).stat().st_size)
    summary.write_text(summary.read_text().replace(first, "../../outside"))
    assert documents(build()) == RECORDS


def test_nothing_is_unpickled():
    build()
    refuse = """
import pickle
pickle.load = pickle.loads = pickle.Unpickler = None
print(len(build()[0].batch([0])["input_ids"][0]))
"""
    assert in_a_process("-c", BUILD + refuse).stdout == "32\n"


def test_after_a_kill_at_any_file_the_same_cache_is_finished(tmp_path):
    kill_at_each_rename = """
import itertools
for moment in itertools.count():
    if os.fork() == 0:
        renames, replace = itertools.count(), os.replace
        os.replace = lambda *paths: die() if next(renames) == moment else replace(*paths)
        build(f"killed{moment}")
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""
    in_a_process("-c", BUILD + kill_at_each_rename)
    build("unbroken")
    unbroken, killed = contents(tmp_path / "unbroken"), list(tmp_path.glob("killed*/"))
    # The search for overlap has three more files, which it removes.
    assert len(killed) == len(unbroken) + 3 + 1
    for folder in killed:
        finished = written(folder, "part-*.json")
        build(folder.name)
        assert contents(folder) == unbroken
        assert finished.items() <= written(folder).items()


def test_workers_end_with_a_killed_parent_and_the_build_goes_on(tmp_path):
    die_after_a_shard = """
from tqdm import tqdm
tqdm.update = lambda *_: glob.glob("cache/*/part-*.json") and die()
build(workers=2)
"""
    # This returns only once the workers too have closed their output.
    assert in_a_process("-c", BUILD + die_after_a_shard).returncode == -signal.SIGKILL
    finished = written(tmp_path / "cache", "part-*.json")
    build()
    build("unbroken")
    assert contents(tmp_path / "cache") == contents(tmp_path / "unbroken")
    assert finished
    assert finished.items() <= written(tmp_path / "cache").items()


def test_of_several_processes_one_builds(tmp_path):
    start_together = """
def replace(old, new, replace=os.replace):
    print(os.path.basename(new))
    replace(old, new)

os.replace = replace
print(flush=True)
sys.stdin.read()
build()
"""
    command, pipe = [sys.executable, "-c", BUILD + start_together], subprocess.PIPE
    processes = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    names = collections.Counter()
    for process in processes:
        with process:
            names.update(name for name in process.stdout.read().split() if ".tmp" not in name)
        assert process.returncode == 0
    assert names == dict.fromkeys(contents(tmp_path / "cache"), 1)


@pytest.mark.parametrize("workers", [None, 2])
def test_a_disk_that_is_full_is_named_and_the_next_build_is_whole(workers):
    limit = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (4500, 4500))
shards.SHARD_BYTES = 6000
build(workers={workers})
"""
    with open("a.fa", "a") as file:
        file.write((">long\n" + "ACGT" * 1500 + "\n") * 2)
    # Not the last line: on a busy machine, loky's resource tracker may warn after the exit.
    stderr = in_a_process("-c", BUILD + limit).stderr
    raised = stderr.rpartition("Traceback (most recent call last)")[2]
    assert "cannot be written: File too large. Free some space" in raised
    assert documents(build()) == [*RECORDS, *["ACGT" * 1500] * 2]


def test_a_failure_that_only_the_early_sync_sees_fails_the_build(tmp_path, monkeypatch):
    def fsync(_):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(arrays, "_SYNCED_EVERY", 1)
    with pytest.raises(ValueError, match="cannot be written: No space left on device"):
        build()
    assert list(contents(tmp_path / "cache")) == ["format.json"]


def test_a_workers_error_gives_the_line_of_the_whole_file(source):
    source.write_text(source.read_text() + ">bad\nAC?T\n")
    with pytest.raises(ValueError, match=r"a\.fa, line 82: '\?'"):
        build(workers=2)


def test_one_protein_file_among_genomes_is_refused(tmp_path):
    (tmp_path / "b.fa").write_text(">p\n" + "MKVLAAGIVGLTEEQWRS" * 6)
    with pytest.raises(ValueError, match=r"b\.fa does not look like DNA"):
        build(path="*.fa")


def test_parquet_is_divided_by_row_group(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    with open("a.parquet", "wb") as file:
        parquet.write_table(pyarrow.table({"text": RECORDS}), file, row_group_size=7)
    assert documents(prepared := build(path="a.parquet")) == RECORDS
    assert len(list(prepared.corpus.folder.glob("*.tokens"))) > 2
    assert prepared.corpus.fingerprint == build().corpus.fingerprint


@pytest.mark.parametrize("alphabet", [b"ACGTacgN", b"ACGTacr-"])
def test_a_chromosome_on_one_line_is_never_held_whole(tmp_path, alphabet):
    letters = np.random.default_rng(0).bytes(1 << 15).translate(alphabet * 32) * 1000
    (tmp_path / "big.fa.gz").write_bytes(gzip.compress(b">chr\n" + letters, compresslevel=0))
    options = SequenceOptions(path="big.fa.gz", seq_len=32, alphabet="dna", cache_dir="cache")
    tracemalloc.start()
    corpus = load_tokens(options.path, options, BYTES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(letters) / 2
    assert corpus.count == 1
    assert corpus.tokens(0, corpus.total).tobytes() == letters
    counts = {chr(byte): count / 1000 for byte, count in enumerate(corpus.histogram) if count}
    assert counts == collections.Counter(letters[: 1 << 15].decode().upper())


def test_offsets_past_32_bits(tmp_path):
    """One file, listed 2^11 times, stands for a record of 2^33 bases. A short one follows."""
    with arrays.new_array(tmp_path / "0.tokens") as tokens:
        tokens.write(b"C" * 2**22 + b"GATTACA")
    with arrays.new_array(tmp_path / "0.index") as index:
        index.write(np.array([(2**33, 1), (7, 2)], shards.INDEX).tobytes())
    extents = [("0.tokens", 0, 2**22)] * 2**11 + [("0.tokens", 2**22, 7)]
    summary = {"tokens": extents, "index": [("0.index", 0, 2)], "histogram": [], "fingerprint": ""}
    corpus = Corpus(tmp_path, summary, BYTES.dtype)
    assert [block.starts.tolist() for block in corpus.documents()] == [[0, 2**33]]
    assert corpus.tokens(2**33 - 2, 9).tobytes() == b"CCGATTACA"
