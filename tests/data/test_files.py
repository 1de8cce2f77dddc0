import bz2
import gzip
import json
import lzma

import pytest

from jaxprec import data
from jaxprec.data import chunks
from jaxprec.data.documents import Stretch, read_stretch
from jaxprec.data.sources import detect_format

FASTA = ">a first\nACGTN\nacgt\n>b\nGGCC\n>a second\nTT\n"
RECORDS = [("a", "ACGTNacgt"), ("b", "GGCC"), ("a", "TT")]

SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "gzip in members": lambda text: (
        gzip.compress(text[:9].encode(), mtime=0) + gzip.compress(text[9:].encode(), mtime=0)
    ),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
} | {
    encoding: lambda text, encoding=encoding: text.encode(encoding)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
}


@pytest.fixture(params=[5, 1 << 22], ids=["tiny chunks", "one chunk"])
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK", request.param)

    def write(content, name="file"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def documents(path, field=None):
    whole, found = Stretch(path, detect_format(path, "text"), 0, path.stat().st_size), [b""]
    for block in read_stretch(whole, field):
        found[-1] += b"".join(block.texts[: block.continues])
        found += block.texts[block.continues :]
    return [text.decode() for text in found if text]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_every_format_reads_the_same_however_it_was_saved(write, save):
    assert list(data.read_fasta(write(save(FASTA)))) == RECORDS
    assert documents(write(save("So it\n\nbegins, café.\n"))) == ["So it\n\nbegins, café.\n"]
    lines = '{"text": "one\\ntwo"}\n\n{"id": 2, "text": "é\u2028"}'
    assert documents(write(save(lines), "file.jsonl")) == ["one\ntwo", "é\u2028"]


@pytest.mark.parametrize(
    "text",
    [
        FASTA.rstrip(),
        FASTA.replace("\n", "\n\n"),
        FASTA.replace("\n", " \t\n  "),
        "Downloaded on Monday\n" + FASTA,
        "# genome\n" + FASTA.replace("acgt", "; note > this\n!another\n#third\nacgt"),
        FASTA.replace("ACGTN\nacgt", "  1 ACG\u00a0TN\n  6 acgt"),
        FASTA.replace(">b", "\ufeff> b x->y"),
        FASTA.replace("first", "caf\xe9").encode("cp1252"),
    ],
)
def test_fasta_as_people_type_it(write, text):
    assert list(data.read_fasta(write(text))) == RECORDS


def test_records_with_the_same_id_no_id_or_no_letters_are_all_kept(write):
    records = list(data.read_fasta(write(">a\nAC\n>a\nAC\n>\nGG\n>\n>a\nT")))
    assert records == [("a", "AC"), ("a", "AC"), ("", "GG"), ("", ""), ("a", "T")]
    assert (records[0].id, records[0].sequence) == ("a", "AC")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        ("\n\n", "no FASTA records"),
        ("ACGTACGTACGTACGT\n>b\nAC\n", "line 1: a sequence has no header"),
        (">a\nAC\n\nGT>b\nAC\n", "line 4: '>' .* line of its own"),
        (">a\nAC\n>b\nAC,GT\n", "line 4: ','"),
        (gzip.compress(FASTA.encode(), mtime=0)[:-12], "cut off or damaged"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (b"\x01\x02\x03\x00\x00\x07", "not text"),
    ],
)
def test_bad_fasta_is_refused_with_the_cause(write, content, message):
    with pytest.raises(ValueError, match=message):
        list(data.read_fasta(write(content)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b"\n', "line 2: .* not JSONL"),
        (json.dumps([{"text": "a"}], indent=1), "line 1: .* one whole object to a line"),
        ('{"text": "a"}\n{"body": "b"}\n', r"line 2: there is no field 'text', only \['body'\]"),
        ('{"text": null}\n', "must be a string"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: the byte 0xE9 is not UTF-8"),
    ],
)
def test_bad_jsonl_is_refused_with_the_line(write, content, message):
    with pytest.raises(ValueError, match=message):
        documents(write(content, "file.jsonl"))


@pytest.mark.parametrize(
    ("content", "field", "expected"),
    [
        (">seq1\nACGTACGTACGT\n", None, "ACGTACGTACGT"),
        ("> To be, or not\nthat is it\n", None, "> To be, or not\nthat is it\n"),
        ('{"sequence": "ACGT"}\n', None, "ACGT"),
        ('{"text": "no", "dna": "ACGT"}\n', "dna", "ACGT"),
    ],
)
def test_the_format_is_found_from_the_content(tmp_path, content, field, expected):
    (tmp_path / "download.txt").write_text(content)
    assert documents(tmp_path / "download.txt", field) == [expected]
