"""The token cache under damage, under changes to its files, and with no flock."""

import errno
import fcntl
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxprec.data import SequenceData, SequenceOptions
from jaxprec.data.cache import shards
from jaxprec.errors import JaxprecError

CACHE = Path("cache")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    add("m.fa")


def add(name, lengths=(2000, 700, 90, 40) * 8):
    random = np.random.default_rng(list(name.encode()))
    records = ("".join(random.choice(list("ACGT"), length)) for length in lengths)
    Path("data", name).write_text("".join(f">r\n{record}\n" for record in records))


def start(path="data", cache=CACHE, alphabet="dna"):
    options = SequenceOptions(path=path, seq_len=1024, alphabet=alphabet, cache_dir=str(cache))
    return SequenceData(options, batch_size=32)


def read(data):
    """Every row, since a batch holds more than an epoch."""
    batches = [data.train_batch(0), *data.eval_batches()]
    return data.describe(), data.fingerprint, [x.tobytes() for b in batches for x in b.values()]


def files(pattern="*"):
    return sorted(CACHE.glob(f"*/{pattern}"))


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("place", [0, 0.999])
def test_a_changed_byte_in_any_file_changes_no_batch(place):
    expected = read(start())
    for path in files():
        flip(path, int(place * path.stat().st_size))
        try:
            found = read(start())
        except JaxprecError as error:
            assert f"{path.name} is damaged" in str(error)  # noqa: PT017
            found = read(start())
        assert found == expected, path


def test_every_byte_of_a_summary_counts():
    data = start()
    (path,) = files("corpus-*")
    whole = path.read_bytes()
    for at in [whole.index(b"2"), whole.index(b"histogram") + 13, whole.index(b"finger") + 17]:
        flip(path, at)
        assert start().fingerprint == data.fingerprint
        assert path.read_bytes() == whole


def test_a_changed_token_is_named_and_then_rebuilt():
    expected = read(start())
    flip(*files("*.tokens"), 1000)
    with pytest.raises(JaxprecError, match=r"tokens is damaged .* Run the command again"):
        read(start())
    assert read(start()) == expected


def test_blocks_that_changed_places_are_damage():
    add("m.fa", [5000] * 8)
    start()
    (path,) = files("*.tokens")
    whole, block = path.read_bytes(), 1 << 13
    path.write_bytes(whole[block : 2 * block] + whole[:block] + whole[2 * block :])
    with pytest.raises(JaxprecError, match="is damaged"):
        read(start())


@pytest.mark.parametrize("kept", [0, 1 << 13, None], ids=["emptied", "cut", "deleted"])
def test_any_file_lost_during_a_run_gives_a_message_or_the_same_batches(kept):
    expected, stopped = read(start()), []
    for path in files():
        data = start()
        if kept is None:
            path.unlink()
        else:
            os.truncate(path, min(kept, path.stat().st_size - 1))
        try:
            found = read(data)
        except JaxprecError as error:
            stopped.append(str(error))
            found = read(start())
        assert found == expected, path
    assert all("Run the command again" in message for message in stopped)
    assert kept is None or any(".tokens" in message for message in stopped)


def test_a_cache_deleted_during_a_run_is_named():
    start()
    data = start()
    shutil.rmtree(CACHE)
    with pytest.raises(JaxprecError, match=r"cannot be read: No such file.* rebuilds"):
        read(data)


def test_an_io_error_is_not_damage(monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    data, before = start(), files()
    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(JaxprecError, match="cannot be read: Input/output error"):
        read(data)
    assert files() == before


@pytest.mark.parametrize("path", ["data", "data/**/*.fa"])
def test_an_added_file_is_the_only_one_tokenized(path, monkeypatch):
    def spy(source, *arguments, read_range=shards.read_range):
        tokenized.append(source.path.name)
        return read_range(source, *arguments)

    add("z.fa") if path == "data" else Path("data/below").mkdir()
    start(path)
    monkeypatch.setattr(shards, "read_range", spy)
    for name in ["p.fa", "a.fa"]:
        tokenized = []
        add(name, [300, 50])
        data = start(path)
        assert tokenized == [name]
    assert read(data) == read(start(path, "fresh"))


def test_a_file_that_is_linked_twice_is_read_twice():
    Path("data/below").mkdir()
    shutil.copy("data/m.fa", "data/below/m.fa")
    expected = read(start())
    Path("data/below/m.fa").unlink()
    Path("data/below/m.fa").symlink_to("../m.fa")
    assert read(start()) == expected


def test_superseded_shards_go_once_no_job_holds_them():
    start(cache="fresh")
    job, first = start(), set(files())
    for length in (500, 600):
        add("m.fa", [length] * 20)
        gc.collect()
        start()
    assert first < set(files())
    assert len(files("*.tokens")) == 2
    add("m.fa")
    assert read(job) == read(start(cache="fresh"))

    del job
    gc.collect()
    start()
    assert {path.name for path in files()} == {path.name for path in Path("fresh").glob("*/*")}


def test_without_flock_a_cache_is_read_but_not_built(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    expected = read(start())
    monkeypatch.setattr(fcntl, "flock", flock)
    assert read(start()) == expected
    add("new.fa")
    with pytest.raises(JaxprecError, match=r"needs flock.* data\.cache_dir"):
        start()


@pytest.mark.parametrize(
    ("alphabet", "recorded"), [("dna", "5f5b051496e17297"), ("text", "d54f60c48caceba1")]
)
def test_the_fingerprint_is_the_one_that_older_runs_recorded(alphabet, recorded, monkeypatch):
    Path("book.txt").write_text("".join(f"Line {n} of a book.\n" for n in range(500)))
    monkeypatch.setattr(shards, "SHARD_BYTES", 3000)
    assert (
        start("data" if alphabet == "dna" else "book.txt", CACHE, alphabet).fingerprint == recorded
    )
