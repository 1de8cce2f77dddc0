"""The FASTA reader."""

import itertools
import re
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxprec.data.readers.text import LineError, Texts
from jaxprec.errors import InputError

# NCBI's nr joins the titles of identical proteins into headers of some megabytes.
LONGEST_HEADER = 64 << 20
_LONGEST_PREAMBLE = 1 << 20
_TAIL = 1 << 14

# `*` is a stop codon, `-` and `.` are gaps, and OpenGenome2 joins contigs with `@` and `#`.
_RESIDUES = (string.ascii_letters + "*-.@#").encode()
# Digits are the position numbers of GenBank-style listings; 0x1A ends a DOS file.
_SPACES, _DIGITS = string.whitespace.encode() + b"\x1a", string.digits.encode()
_UNSEEN = rb"\xc2\xa0|\xa0|\xe2\x80[\x80-\x8b\xaf]"
_INVISIBLE = re.compile(_UNSEEN)
_INDENT = re.compile(rb"\n(?:[ \t\f]|%s)++(?=[>;#!])" % _UNSEEN)
_COMMENT = re.compile(rb"\n[;#!].*")
_COMMENT_OR_CONTIG = re.compile(rb"\n#[ACGTNacgtn]{20}")
_OPENS_SEQUENCE = re.compile(rb"[ \t]*+[A-Za-z0-9*.@-]")
_BARE_SEQUENCE = re.compile(
    rb"""(?mx) ^[ \t\d]*+ (?:
        (?: (?:[ACGTUNacgtun]\ ?){12,} | [A-Za-z]{25,} | (?:[A-Za-z]{10}\ ){2,}[A-Za-z]*+ ) \d*+
        # Or a few bases or residues, but no title, such as "Data" or "seq1".
        | (?![A-Z][a-z]+\b) (?i: [ACGTUN]++ | (?:[A-Z]{10}\ |(?:[A-Z]\ ){3,})?
            (?:-*+[AC-IK-NP-TV-Y])++ -*+ ) (?!\d)
    ) [*\d \t]*+$"""
)
# Nearly every phrase has one of these. No base is written so, and hardly any residue in capitals.
_OF_WORDS = b"efijlopqzJO"
_PLAIN = _RESIDUES.translate(None, _OF_WORDS)
# Several words, which are not letters spaced singly, in tens or in long runs.
_PHRASE = re.compile(
    rb"\n(?![ \t\d]*+(?:(?:\S|\S{10}|\S{20,}+)[ \t]++)*+[^\s\d]*+[ \t\d]*+(?:\n|$))"
    rb"(?=.*[%s])(?=.*[A-Za-z\d][ \t]++\S)" % _OF_WORDS
)
# One word, or a name that has lost its ">", below a sequence that is written otherwise.
_WORD = re.compile(
    rb"\n[A-Zacgtun*.-]++\s*\n(?=[ \t\d]*+(?:(?=.*[%s])[A-Z]?[a-z]{2,15}\.?|[A-Za-z]{1,15}\d)"
    rb"[ \t\d]*+(?:\n|$))" % _OF_WORDS
)
# A spreadsheet quotes a header that has a comma, and a terminal colours one.
_HIDDEN_HEADER = re.compile(rb"""^(["']|\x1b\[[\d;]*+m)++>""", re.MULTILINE)
_FIRST_HEADER = re.compile(rb"^(?:[ \t\f]|%s)*+>" % _UNSEEN, re.MULTILINE)


def parse_fasta(path: Path, chunks: Iterator[bytes]) -> Iterator[Texts]:
    """The records' letters, a chunk at a time, so that no record need fit in memory."""
    line, first = _pass_preamble(path, chunks)
    held, in_sequence_line, tail = bytearray(), False, b"\n"
    for chunk in itertools.chain([first], chunks, [b"\n"]):
        ends_line = chunk.endswith(b"\n")
        if not (ends_line or in_sequence_line or (not held and _OPENS_SEQUENCE.match(chunk))):
            held += chunk
            if len(held) > LONGEST_HEADER:
                raise LineError(
                    path,
                    line,
                    f"a header may have up to {LONGEST_HEADER >> 20} MiB. "
                    "Put the sequence on the line below it.",
                )
            continue
        # With a newline in front, the first line is like any other.
        front = b"" if in_sequence_line else b"\n"
        block, line = _parse(path, b"".join([front, held, chunk]), line - len(front))
        tail = (tail + held[-_TAIL:] + chunk[-_TAIL:])[-_TAIL:]
        held.clear()
        in_sequence_line = not ends_line
        yield block
    # Among lower-case residues, a word such as "Done" passes unseen. Such words mostly come last.
    tail = _COMMENT.sub(b"\n", _INDENT.sub(b"\n", _INVISIBLE.sub(b"", tail)))
    _check_no_words(path, re.sub(rb"\n>.*", b"\n>", tail), line - tail.count(b"\n"))


def clean_letters(path: Path, lines: bytes, first_line: int) -> bytes:
    """Lines of a sequence without their spaces and digits. Any other stray is an error."""
    if not lines.isascii():
        lines = _INVISIBLE.sub(b"", lines)
    letters = lines.translate(None, _SPACES)
    if not (unusual := letters.translate(None, _PLAIN)):
        return letters
    if strays := unusual.translate(None, _RESIDUES + _DIGITS):
        _check_no_header_is_hidden(path, lines, first_line)
        at = lines.index(strays[:1])
        stray = lines[at : at + 4].decode(errors="replace")[0]
        raise LineError(
            path,
            first_line + lines.count(b"\n", 0, at),
            f"{stray!r} cannot be part of a sequence. "
            + ("Start each header on a line of its own." if stray == ">" else "Remove it."),
        )
    _check_no_words(path, lines, first_line, in_phrases=not unusual.isdigit())
    return letters.translate(None, _DIGITS)


def _parse(path: Path, text: bytes, first_line: int) -> tuple[Texts, int]:
    """Also gives the number of the line on which the text ends."""
    unwrapped = text.replace(b"\n", b"")
    last_line = first_line + len(text) - len(unwrapped)
    starts, ends, lines = _find_headers(text)
    # A header on line n has had n newlines taken from before it.
    block = _around(unwrapped, starts - lines, ends - lines)
    if not _are_plain(block.joined):
        text = _without_comments(path, text, first_line)
        starts, ends, lines = _find_headers(text)
        bodies = zip(_around(text, starts, ends).texts, [0, *lines.tolist()], strict=True)
        letters = [clean_letters(path, body, first_line + line) for body, line in bodies]
        block = Texts(letters, continues=True)
    block.headers = (text[start + 1 : end] for start, end in zip(starts, ends, strict=True))
    return block, last_line


def _find_headers(text: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's start, end and line. A header follows a newline, and ends in one."""
    codes = np.frombuffer(text if b">" in text else b"", np.uint8)
    (newlines,) = (codes == ord("\n")).nonzero()
    (before,) = (codes[1:].take(newlines[:-1]) == ord(">")).nonzero()
    return newlines[before] + 1, newlines[before + 1], before + 1


def _around(text: bytes, starts: np.ndarray, ends: np.ndarray) -> Texts:
    firsts, lasts = np.append(0, ends), np.append(starts, len(text))
    spans = zip(firsts.tolist(), lasts.tolist(), strict=True)
    block = Texts([text[first:last] for first, last in spans], continues=True)
    block.lengths = lasts - firsts
    return block


def _are_plain(letters: bytes) -> bool:
    """Residues, with no `#`, which may open a comment, and no sign of a word."""
    codes = np.frombuffer(letters, np.uint8)
    # Where nearly all are capitals, going by a sample, a lower-case vowel may be a word's.
    if np.count_nonzero(codes[::509] >= ord("a")) <= 1:
        if ord("A") <= codes.min(initial=255) and codes.max(initial=0) <= ord("Z"):
            return True
        if any(map(letters.__contains__, b"eio")):
            return False
    from_a = codes | np.uint8(ord("a") - ord("A"))
    from_a -= np.uint8(ord("a"))
    if from_a.max(initial=0) < 26:
        return True
    return b"#" not in letters and not letters.translate(None, _RESIDUES)


def _without_comments(path: Path, text: bytes, first_line: int) -> bytes:
    """Every line keeps its number."""
    text = _INDENT.sub(b"\n", text)
    if unclear := _COMMENT_OR_CONTIG.search(text):
        raise LineError(
            path,
            first_line + text.count(b"\n", 0, unclear.end()),
            "a line that opens with '#' is a comment, but this one holds bases. Join it to the "
            "line above, or open it with ';' to leave it out.",
        )
    return _COMMENT.sub(b"\n", text)


def _check_no_words(path: Path, lines: bytes, first_line: int, in_phrases: bool = True) -> None:
    if words := (in_phrases and _PHRASE.search(lines)) or _WORD.search(lines):
        found = lines[words.end() :][:40].partition(b"\n")[0].decode(errors="replace")
        raise LineError(
            path,
            first_line + lines.count(b"\n", 0, words.end()),
            f"{found!r} is words, not a sequence. Remove the line, or open it with '>' if it is a "
            "header. If the file is prose, set data.format=text.",
        )


def _check_no_header_is_hidden(path: Path, lines: bytes, first_line: int) -> None:
    if hidden := _HIDDEN_HEADER.search(lines):
        raise LineError(
            path,
            first_line + lines.count(b"\n", 0, hidden.start()),
            f"a header opens with '>', not {hidden[0][:20].decode()!r}. Remove the quotation marks "
            "or colour codes around it, which a spreadsheet or a terminal may have added.",
        )


def _pass_preamble(path: Path, chunks: Iterator[bytes]) -> tuple[int, bytes]:
    """The first header's line, and the rest of the chunk from there."""
    text, header = b"", None
    while not header and len(text) <= _LONGEST_PREAMBLE and (chunk := next(chunks, b"")):
        text += chunk
        header = _FIRST_HEADER.search(text)
    preamble = text[: header.start()] if header else text
    if re.match(rb"\s*@.*\n.*\n\+", preamble):
        raise InputError(f"{path} is FASTQ, not FASTA. Leave data.format unset.")
    _check_no_header_is_hidden(path, preamble, 1)
    if bare := _BARE_SEQUENCE.search(preamble):
        raise LineError(
            path,
            1 + preamble.count(b"\n", 0, bare.start()),
            "a sequence has no header. Put a line like '>name' above it, or ';' before a title.",
        )
    if not header:
        raise InputError(
            f"{path} has no FASTA records: it opens with {text[:30].decode(errors='replace')!r}. "
            "Each must open with a line like '>name', the first within 1 MiB."
        )
    return 1 + preamble.count(b"\n"), text[header.end() - 1 :]
