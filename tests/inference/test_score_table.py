import csv
import errno
import os
import shutil

import numpy as np
import pytest

from jaxprec.data.tokenizers import ProteinTokenizer
from support import GOLDEN
from support.cli import command

CONVERTED = ["=1+1", "+A1", "-5", "@SUM(A1)", "007", "2310009E13", "1-2", "12:30", "5%", "1,000"]
CONVERTED += ["SEPT2", "MARCH1", "Dec-1", "2-Sep", "TRUE", "#N/A", "'tis", "2024-01-02"]
KEPT = ["chr1", "sp|P69905|HBA_HUMAN", "NC_000913.3", "1abc_A", "MARK2", 'a,b;"c"', "β-actin"]


@pytest.fixture(autouse=True)
def _model_and_records(tmp_path, _in_a_scratch_folder):
    shutil.copytree(GOLDEN / "esm2", "model")
    for name, content in ProteinTokenizer().files.items():
        (tmp_path / "model" / name).write_bytes(content)
    # With no letters to score, nothing is compiled.
    (tmp_path / "in.fa").write_bytes("".join(f">{id}\n" for id in CONVERTED + KEPT).encode())


def ids(name, delimiter):
    with open(name, encoding="utf-8", newline="") as file:
        return [row["id"] for row in csv.DictReader(file, delimiter=delimiter)]


def test_ids_that_a_spreadsheet_would_convert_are_marked_as_text():
    command("score", "model", "in.fa", "-o", "out.csv")
    assert ids("out.csv", ",") == [f"'{id}" for id in CONVERTED] + KEPT
    command("score", "model", "in.fa", "-o", "out.tsv", "--raw-ids")
    assert ids("out.tsv", "\t") == CONVERTED + KEPT


def test_a_full_disk_is_named_and_leaves_no_half_of_a_result(tmp_path, monkeypatch):
    def save(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np, "save", save)
    arguments = "score", "model", "in.fa", "-o", "out.csv", "--embeddings", "out.npy"
    assert "No space left on device. Free disk space" in command(*arguments, succeeds=False)
    assert not list(tmp_path.glob("out*"))
