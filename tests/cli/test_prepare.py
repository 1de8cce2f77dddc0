import numpy as np
import pytest

from jaxprec.data import SequenceData, SequenceOptions
from jaxprec.data.cache import shards
from support.cli import command


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix != ".lock"}


@pytest.mark.parametrize(
    ("recipe", "alphabet", "letters", "workers"),
    [("quickstart", "dna", "ACGT", 2), ("esm2-tiny", "protein", "MKLAVE", 1)],
)
def test_training_finds_all_that_it_needs(
    tmp_path, monkeypatch, recipe, alphabet, letters, workers
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    records = np.random.default_rng(0).choice(list(letters), (100, 50))
    (tmp_path / "a.fa").write_text("".join(f">r\n{''.join(record)}\n" for record in records))
    keys = {"path": "a.fa", "seq_len": 32, "overlap": 0, "eval_fraction": 0.1, "cache_dir": "mine"}
    overrides = [f"data.{key}={value}" for key, value in keys.items()]
    output = command("prepare", recipe, *overrides, "--workers", workers)
    assert "tokenizing: 100%" in output
    assert "4,500 tokens to train on; 500 held out" in output
    before = written(tmp_path / "mine")
    options = SequenceOptions(**keys, alphabet=alphabet)
    SequenceData(options, batch_size=2, masked=alphabet == "protein").train_batch(0)
    assert written(tmp_path / "mine") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quickstart data.path=bundled:swissprot.fa.gz", "does not look like DNA"),
        ("quickstart data.cache_dir=file/cache", "set data.cache_dir to another folder"),
        ("tpconv-tiny", "nothing to prepare"),
    ],
)
def test_a_mistake_gets_a_clear_error(tmp_path, arguments, message):
    (tmp_path / "file").touch()
    assert message in command("prepare", *arguments.split(), succeeds=False)
