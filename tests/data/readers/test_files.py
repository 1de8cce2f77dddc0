import bz2
import gzip
import io
import json
import lzma
import re
import struct
import zipfile
import zlib

import pytest
from xopen import zstd

from jaxprec import data
from jaxprec.data.readers import fasta, jsonl_parquet
from jaxprec.data.readers import text as chunks
from jaxprec.data.readers.documents import ByteRange, read_range
from jaxprec.data.readers.paths import detect_format, find_files

FASTA = ">a first\nACGTN\nacgt\n>b\nGGCC\n>a second\nTT\n"
RECORDS = [("a", "ACGTNacgt"), ("b", "GGCC"), ("a", "TT")]

FASTQ = "@a first\nACGTN\nacgt\n+\n@II+I\n+III\n@b\nGGCC\n+b\n#;>@\n@a second\nTT\n+\n@@\n"


def zipped(*texts):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for number, text in enumerate(texts):
            archive.writestr(zipfile.ZipInfo(f"{number}.fa"), text, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def bgzip(*texts):
    """A block for each text, as the SAM specification has it. A whole file's last is empty."""

    def block(text):
        packed = zlib.compress(text, wbits=-15)
        head = struct.pack("<4BI2BH2sHH", 31, 139, 8, 4, 0, 0, 255, 6, b"BC", 2, len(packed) + 25)
        return head + packed + struct.pack("<II", zlib.crc32(text), len(text))

    return b"".join(block(text.encode()) for text in texts)


SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "gzip in members": lambda text: (
        gzip.compress(text[:9].encode(), mtime=0) + gzip.compress(text[9:].encode(), mtime=0)
    ),
    "bgzip": lambda text: bgzip(text[:9], text[9:], ""),
    "zstd": lambda text: zstd.compress(text.encode()),
    "pzstd": lambda text: struct.pack("<3I", 0x184D2A50, 4, 0) + zstd.compress(text.encode()),
    "zip": zipped,
    "xz in streams": lambda text: b"".join(lzma.compress(x.encode()) for x in (text[:9], text[9:])),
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
    whole, found = ByteRange(path, detect_format(path, "text"), 0, path.stat().st_size), [b""]
    for block in read_range(whole, field, chunks.unwatched, None):
        found[-1] += b"".join(block.texts[: block.continues])
        found += block.texts[block.continues :]
    return [text.decode() for text in found if text]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_every_format_reads_the_same_however_it_was_saved(write, save):
    assert list(data.read_fasta(write(save(FASTA)))) == RECORDS
    assert list(data.read_fasta(write(save(FASTQ)))) == RECORDS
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
        ("  1 acgtacgtac gtacgtacgt\n>b\nAC\n", "line 1: a sequence has no header"),
        ('">a, whole"\nAC\n>b\nAC\n', "line 1: .* quotation marks"),
        ('>a\nAC\n">b, whole"\nAC\n', "line 3: .* quotation marks"),
        ("\x1b[32m>a\x1b[0m\nAC\n>b\nAC\n", "line 1: .* colour codes"),
        (bgzip(FASTA), "lacks bgzip's last block"),
        (zstd.compress(FASTA.encode())[:-4], "cut off or damaged"),
        (gzip.compress(lzma.compress(FASTA.encode()), mtime=0), "holds a .xz file"),
        (zipped(FASTA, FASTA), "zip archive of 2 files"),
        ("{\\rtf1\\ansi >a", "holds a .rtf file"),
        ("version https://git-lfs", "git lfs pull"),
        ("@a\nACGT\n+\nIII\n@b\nAC\n+\nII\n", "line 1: .* not as many as its 4 letters"),
        ("@a\nAC\n+\nII\n@b\nAC\n@c\nAC\n+\nII\n", "line 5: this record has no '\\+' line"),
        ("@a\nAC\n+\nII\n@b\nAC", "line 5: the file ends within this record"),
        ("@a\nAC\n+\nII\nII\n", "line 5: a FASTQ record opens with '@'"),
        (b"PK\x03\x04 and so on", "not a zip file"),
        (b"\x01\x02\x03\x00\x00\x07", "not text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_bad_fasta_or_fastq_is_refused_with_the_cause(write, content, message):
    with pytest.raises(ValueError, match=message):
        list(data.read_fasta(write(content)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b"\n', "line 2: .* not JSONL"),
        (json.dumps([{"text": "a"}], indent=1), "line 1: .* one whole object to a line"),
        ('{"text": "a"}\n{"body": "b"}\n', r"line 2: there is no field 'text', only \['body'\]"),
        ('{"text": "a", "b": ' + "9" * 5000 + "}", "line 1: .* not JSONL .*5000 digits"),
        ('{"text": "a", "b": ' + "[" * 200_000, "line 1: .* not JSONL .*recursion"),
        ('{"text": null}\n', "must be a string"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: the byte 0xE9 is not UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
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


@pytest.mark.parametrize(
    ("name", "opening", "module", "limit"),
    [
        ("a.fa", ">", fasta, "LONGEST_HEADER"),
        ("a.jsonl", '{"text": "', jsonl_parquet, "_LONGEST_LINE"),
    ],
)
def test_a_line_past_its_limit_is_refused_before_its_end(
    tmp_path, monkeypatch, name, opening, module, limit
):
    monkeypatch.setattr(module, limit, 1 << 20)
    # The zero byte would be another error.
    (tmp_path / name).write_text(opening + "A" * (4 << 20) + "\0")
    with pytest.raises(ValueError, match=r"line 1: .* may have up to 1 MiB"):
        documents(tmp_path / name)


def test_parquet_is_read_by_its_field(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"sequence": ["AC", "é\r\n", "GT"], "note": ["x", "y", None]}
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "download", row_group_size=2)
    assert documents(path) == columns["sequence"]
    with pytest.raises(ValueError, match="row 3: 'note' must be a string"):
        documents(path, "note")
    with pytest.raises(ValueError, match=r"no field 'dna', only \['sequence', 'note'\]"):
        documents(path, "dna")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="cut off or damaged"):
        documents(path)


@pytest.mark.parametrize("kind", ["binary", "large_string", "string_view"])
@pytest.mark.parametrize("name", ["text", "Sequence", "TEXT "])
def test_parquet_is_read_as_other_programs_write_it(tmp_path, kind, name):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    column = pyarrow.array(["café", "two"], getattr(pyarrow, kind)())
    parquet.write_table(pyarrow.table({"id": [1, 2], name: column}), tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet") == ["café", "two"]


def test_parquet_that_is_damaged_or_no_text_is_refused_with_the_cause(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table, path = pyarrow.table({"text": [b"one", b"caf\xe9"]}), tmp_path / "a.parquet"
    parquet.write_table(table, path, compression="none", write_page_checksum=True)
    for content, message in [
        (path.read_bytes(), "row 2: 'text' must be a string"),
        (path.read_bytes().replace(b"caf\xe9", b"cafe"), "damaged .*checksum"),
        (b"version https://git-lfs", "git lfs pull"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            documents(path)


def test_a_folder_or_a_pattern_gives_its_data_in_order_of_name(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    (tmp_path / "sub" / "c.fa").write_text(">c\nC")
    (tmp_path / "b[1].FASTA").write_text(">b\nG")
    (tmp_path / "a.fq.gz").write_bytes(gzip.compress(b"@a\nA\n+\nI\n"))
    for clutter in ("._c.fa", "c.fa.fai", "Thumbs.db", "README.md"):
        (tmp_path / clutter).write_text("not data")

    def ids(path):
        return [record.id for record in data.read_fasta(path)]

    with pytest.warns(UserWarning, match=r"1 file\(s\) .* not read: README.md"):
        assert ids(tmp_path) == ["a", "b", "c"]
    assert ids(tmp_path / "[ab]*") == ["a", "b"]
    assert ids(tmp_path / "b[1].FASTA") == ["b"]
    with pytest.raises(ValueError, match="has no file to read"):
        ids(tmp_path / "*.fna")


def test_a_list_gives_its_files_in_its_own_order_and_each_once(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.fa").write_text(f">{name}\nAC\n")
    records = data.read_fasta([tmp_path / "c.fa", str(tmp_path / "*.fa")])
    assert [record.id for record in records] == ["c", "a", "b"]
    with pytest.raises(ValueError, match="list of files is empty"):
        data.read_fasta([])


ROWS = '{"text": "one"}\n{"text": "two"}\n'


@pytest.mark.filterwarnings("ignore:.*not named as data")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"shard.json": ROWS, "LICENSE.txt": "MIT" * 99}, ["shard.json"]),
        ({"shard.json": '{"text": "one"}', "about.txt": "x" * 99}, ["shard.json"]),
        ({"a.jsonl": ROWS, "b.json": ROWS, "info.json": '{"rows": 4}'}, ["a.jsonl", "b.json"]),
        ({"book.txt": "x" * 99, "README.txt": "x", "info.json": '{"a": 1}'}, ["book.txt"]),
        ({"book.md": "x", "LICENSE.txt": "MIT" * 99}, ["book.md"]),
        ({"a.json": ROWS, "b.json": json.dumps({"x": "y" * 10**6}) + "\n{}"}, ["a.json", "b.json"]),
        ({"query.a3m": FASTA, "log.txt": "x" * 99}, ["query.a3m"]),
        ({"book.md": "x" * 99, "requirements.txt": "jax"}, "requirements.txt or book.md"),
    ],
)
def test_a_folders_notes_are_not_taken_for_its_data(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    if isinstance(expected, list):
        assert [path.name for path in find_files(tmp_path)] == expected
        return
    with pytest.raises(ValueError, match=expected) as refusal:
        find_files(tmp_path)
    assert find_files(str(refusal.value).split("'")[1]) == [tmp_path / "book.md"]


@pytest.mark.parametrize(
    "opening",
    [
        "# My book\n> An epigraph\nIntroduction\n",
        "> An epigraph\nINTRODUCTION\n",
        ">seq1\nACGTACGTACGT\n",
        "@reader\nThank you\n+1\n",
        "@reader\nTHANKS\n+1\n",
        '{"title": "A book"}\n',
    ],
)
def test_prose_that_opens_like_another_format_is_read_whole(write, opening):
    text = opening + "It was a dark night\nand the rain fell\n# Two\n> said she\nThe end\n" * 3
    assert documents(write(text, "book.txt")) == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *[
            (f"pep1\n{peptide}\n>b\nMKLV\n", "line 2: a sequence has no header")
            for peptide in ("MKTAYIAK", "mktay", "GIVEQCCTSI CSL*", "--MKtaY-", "ACGU", "M K T A Y")
        ],
        *[
            (f">a\nACGTACGT\n{words}\n{more}", "line 3: .* is words")
            for words in ("Found 1 sequence in 3 seconds", "3 sequences", "END OF FILE", "chr2")
            for more in ("", ">b\nAC\n")
        ],
        (">a\nMKLV\n\nDone.", "line 4: 'Done.' is words"),
        (">a\nMKLV\ninsulin\nGIVEQ\n>c\nMK\n", "line 3: 'insulin' is words"),
        (">a\nmklv\nMet Lys Leu\n", "line 3: .* is words"),
    ],
)
def test_no_record_is_lost_and_no_word_becomes_residues(tmp_path, content, message):
    (tmp_path / "a.fa").write_text(content)
    with pytest.raises(ValueError, match=message):
        list(data.read_fasta(tmp_path / "a.fa"))


@pytest.mark.parametrize("case", [str.upper, str.lower, str.title], ids=lambda f: f.__name__)
@pytest.mark.parametrize("line", ["ACGTTGCAAC" * 6, "MKTAYIAKQE" * 6], ids=["dna", "protein"])
@pytest.mark.parametrize("place", ["between lines", "after a short line", "at a chunk's end"])
def test_a_lone_word_anywhere_does_not_become_residues(tmp_path, monkeypatch, case, line, place):
    lines = f"{case(line)}\n" * 1000
    above = ">a\n" + lines + (f"{case(line)[:55]}\n" if "short" in place else "")
    below = ("" if "short" in place else lines) + ">b\n" + lines
    number = above.count("\n") + 1
    for word in ["Done", "draft", "check", "note", "seq2", "  end "]:
        if "chunk" in place:
            monkeypatch.setattr(chunks, "_CHUNK", len(above) + len(word) + 1)
        (tmp_path / "a.fa").write_text(f"{above}{word}\n{below}")
        with pytest.raises(ValueError, match=f"line {number}: '{word}' is words"):
            list(data.read_fasta(tmp_path / "a.fa"))


@pytest.mark.parametrize("width", [10, 60, 10_000])
def test_real_proteins_in_lower_case_or_soft_masked_have_no_words(tmp_path, width):
    def masked(letters):
        runs = (letters[at : at + 47] for at in range(0, len(letters), 47))
        return "".join(run.lower() if n % 3 == 1 else run for n, run in enumerate(runs))

    proteins = [record.sequence for record in data.read_fasta("bundled:swissprot.fa.gz")]
    proteins = proteins[:200] if width == 10 else proteins
    for expected in ([*map(str.lower, proteins)], [*map(masked, proteins)]):
        wrapped = (re.sub(f".{{{width}}}", "\\g<0>\n", letters) for letters in expected)
        (tmp_path / "a.fa").write_text("".join(f">p\n{lines}\n" for lines in wrapped))
        assert [record.sequence for record in data.read_fasta(tmp_path / "a.fa")] == expected


def test_the_masked_end_of_one_protein_among_many_is_no_word(tmp_path):
    others = ">b\nMKTeeeeeeeAYIAK\n" * 2000
    (tmp_path / "a.fa").write_text(f">a\nMKTAY\npeep\n{others}")
    assert next(data.read_fasta(tmp_path / "a.fa")).sequence == "MKTAYpeep"


@pytest.mark.parametrize(
    "lines",
    [
        "        1 mktayiakqr qisfvkshfs rqleerlgli\n       31 evq",
        "MKTAYIAKQR qisfvkshfs   20\nrqle   24",
        "m k t a y i",
        "MKT AYI AKQ",
        "mktayiakqr\nqisf",
        "MKTAyiakqr\nQisf",
        "acgtr yacg\nnnn",
        "ACGT4\nACGT8",
    ],
)
def test_letters_in_blocks_or_in_lower_case_are_not_words(write, lines):
    letters = "".join(filter(str.isalpha, lines))
    for title in ("Proteins", "MY TEST DATA", "=====", "seq1"):
        assert list(data.read_fasta(write(f"{title}\n>a\n{lines}\n"))) == [("a", letters)]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_damage_to_a_later_stream_is_refused_or_harmless(tmp_path, compress):
    first, second, refused = compress(b">a\nACGT\n"), compress(b">b\nGGCC\n"), 0
    for at in range(len(second)):
        flipped = second[:at] + bytes([second[at] ^ 0x55]) + second[at + 1 :]
        # zstd has no checksum by default, so only its header can be seen to be damaged.
        for damaged in [second[: at or 1], flipped][: 1 if compress is zstd.compress else 2]:
            (tmp_path / "a.fa").write_bytes(first + damaged)
            try:
                assert list(data.read_fasta(tmp_path / "a.fa")) == [("a", "ACGT"), ("b", "GGCC")]
            except ValueError:
                refused += 1
    assert refused >= len(second)


def test_an_alignment_may_end_in_a_zero_byte_but_hold_no_run_of_them(write):
    first, second = ">101\nMKTAYI\n>hit\n-KTaaAY-\n", ">102\nGIVEQ\n"
    expected = [("101", "MKTAYI"), ("hit", "-KTaaAY-"), ("102", "GIVEQ")]
    for text in (f"#6,5\t1,1\n{first}{second}\0", f"{first}\0{second}\0\n"):
        assert list(data.read_fasta(write(text, "a.a3m"))) == expected
    for damaged in (first + "\0" * 512, "Some prose\0\nand more"):
        with pytest.raises(ValueError, match="zero bytes"):
            documents(write(damaged))


def test_no_header_is_taken_for_words_wherever_it_lies(tmp_path):
    header = ">b some protein of note\n"
    for length in range(fasta._NEARBY - len(header) - 14, fasta._NEARBY + 2):
        (tmp_path / "a.fa").write_text(f">a\nMK\n{header}{'M' * length}\n>c\nmkle")
        assert len(list(data.read_fasta(tmp_path / "a.fa"))) == 3
