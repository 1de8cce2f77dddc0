"""The FASTA reader."""

import itertools
import re
import string
from collections.abc import Iterator

import numpy as np

from jaxprec.data.readers.remote import File
from jaxprec.data.readers.text import LineError, Texts
from jaxprec.errors import InputError

# NCBI's nr joins the titles of identical proteins into headers of some megabytes.
LONGEST_HEADER = 64 << 20
_LONGEST_PREAMBLE = 1 << 20
_NEARBY = 1 << 8
# A line of so many letters is no word.
_WIDE = 20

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
# A line that may be one word, or a name that has lost its ">".
_WORD = re.compile(rb"\n[ \t\d]*+([A-Z]?[a-z]{2,15}+\.?(?!\d)|[A-Za-z]{1,15}+\d)[ \t\d]*+(?=\n)")
_SOFT_MASKED = re.compile(rb"\n(?:[A-Z*-]{2,}+[a-z]|[A-Z]?[a-z]{16})")
# A spreadsheet quotes a header that has a comma, and a terminal colours one.
_HIDDEN_HEADER = re.compile(rb"""(?m)^(["']|\x1b\[[\d;]*+m)++>""")
_FIRST_HEADER = re.compile(rb"(?m)^(?:[ \t\f]|%s)*+>" % _UNSEEN)

_IS_WORDS = (
    "{!r} is words, not a sequence. Remove the line, open it with '>' if it is a header, or join "
    "it to its neighbour if it is residues. If the file is prose, set data.format=text."
)
_IS_HIDDEN = (
    "a header opens with '>', not as {!r} does. Remove the quotation marks or colour codes around "
    "it, which a spreadsheet or a terminal may have added."
)


def parse_fasta(path: File, chunks: Iterator[bytes]) -> Iterator[Texts]:
    """The records' letters, a chunk at a time, so that no record need fit in memory."""
    line, first = _pass_preamble(path, chunks)
    held, in_sequence_line, tail, was_suspect = bytearray(), False, b"\n", False
    for chunk in itertools.chain([first], chunks, [b"\n"]):
        ends_line = chunk.endswith(b"\n")
        if not (ends_line or in_sequence_line or (not held and _OPENS_SEQUENCE.match(chunk))):
            held += chunk
            if len(held) > LONGEST_HEADER:
                limit = f"a header may have up to {LONGEST_HEADER >> 20} MiB"
                raise LineError(path, line, f"{limit}. Put the sequence on the line below it.")
            continue
        # With a newline in front, the first line is like any other.
        front = b"" if in_sequence_line else b"\n"
        block, line, suspect = _parse(path, b"".join([front, held, chunk]), line - len(front))
        # A word that ended the chunk before is judged again, with the line below it.
        if suspect or was_suspect:
            _check_no_notes(path, b"".join([tail, held, chunk]), len(tail) - 4 * _WIDE, line)
        tail, was_suspect = (tail + held[-_NEARBY:] + chunk[-_NEARBY:])[-_NEARBY:], suspect
        held.clear()
        in_sequence_line = not ends_line
        yield block


def clean_letters(path: File, lines: bytes, first_line: int) -> bytes:
    """Lines of a sequence without their spaces and digits. Any other stray is an error."""
    if not lines.isascii():
        lines = _INVISIBLE.sub(b"", lines)
    letters = lines.translate(None, _SPACES)
    if not (unusual := letters.translate(None, _PLAIN)):
        return letters
    if strays := unusual.translate(None, _RESIDUES + _DIGITS):
        _refuse(path, first_line, _HIDDEN_HEADER.search(lines), _IS_HIDDEN)
        at = lines.index(strays[:1])
        stray = lines[at : at + 4].decode(errors="replace")[0]
        fix = "Start each header on a line of its own" if stray == ">" else "Remove it"
        line = first_line + lines.count(b"\n", 0, at)
        raise LineError(path, line, f"{stray!r} cannot be part of a sequence. {fix}.")
    if not unusual.isdigit():
        _refuse(path, first_line, _PHRASE.search(lines), _IS_WORDS)
    return letters.translate(None, _DIGITS)


def _parse(path: File, text: bytes, first_line: int) -> tuple[Texts, int, bool]:
    """Also gives the number of the line on which the text ends, and whether it may have words."""
    unwrapped = text.replace(b"\n", b"")
    last_line = first_line + len(text) - len(unwrapped)
    starts, ends, lines = _find_headers(text)
    # A header on line n has had n newlines taken from before it.
    block = _around(unwrapped, starts - lines, ends - lines)
    codes = np.frombuffer(block.joined, np.uint8)
    if codes.max(initial=0) <= ord("Z") and ord("A") <= codes.min(initial=255):
        suspect = False
    elif _are_residues(block.joined):
        width = text.find(b"\n", 1)  # Where all lines are that wide, none is a word.
        is_even = width > _WIDE and text[::width] == b"\n" * (last_line - first_line)
        suspect = not is_even and any(map(block.joined.__contains__, _OF_WORDS))
    else:
        # Every line keeps its number.
        text = _INDENT.sub(b"\n", text)
        unclear = (
            "a line that opens with '#' is a comment, but this one holds bases. Join it to the "
            "line above, or open it with ';' to leave it out."
        )
        _refuse(path, first_line, _COMMENT_OR_CONTIG.search(text), unclear)
        starts, ends, lines = _find_headers(text := _COMMENT.sub(b"\n", text))
        bodies = zip(_around(text, starts, ends).texts, [0, *lines.tolist()], strict=True)
        letters = [clean_letters(path, body, first_line + line) for body, line in bodies]
        block, suspect = Texts(letters, continues=True), True
    block.headers = (text[start + 1 : end] for start, end in zip(starts, ends, strict=True))
    return block, last_line, suspect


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


def _are_residues(letters: bytes) -> bool:
    """And have no `#`, which may open a comment."""
    from_a = np.frombuffer(letters, np.uint8) | np.uint8(ord("a") - ord("A"))
    from_a -= np.uint8(ord("a"))
    return int(from_a.max()) < 26 or not (b"#" in letters or letters.translate(None, _RESIDUES))


def _check_no_notes(path: File, text: bytes, start: int, last_line: int) -> None:
    text = text if text.isascii() else _INVISIBLE.sub(b"", text)
    if note := next(filter(_is_a_note, _WORD.finditer(text, start)), None):
        _refuse(path, last_line - text.count(b"\n"), note, _IS_WORDS)


def _is_a_note(match: re.Match[bytes]) -> bool:
    """Whether a short line breaks with the letters, the case or the wrapping of its record."""
    text, word, (start, end) = match.string, match[1], match.span()
    above = _COMMENT.sub(b"", text[max(start - _NEARBY, 0) : start]).translate(None, b" \t").split()
    below = _COMMENT.sub(b"", text[end : end + _NEARBY]).translate(None, b" \t").split()
    # The first line above may be the end of a header.
    before, last, following = (
        b"" if line.translate(None, _RESIDUES + _DIGITS) else line.strip(_DIGITS)
        for line in map(b"".join, [above[1:][-2:-1], above[-1:], below[:1]])
    )
    if word[-1] in _DIGITS:
        return bool(last) and last == above[-1]
    return bool(word.strip(_PLAIN)) and (
        b"o" in word.lower()
        or set(b"cg") <= set(last.lower()) <= set(b"acgtun-")
        or (last.islower() and word.istitle())
        or (last.isupper() and not _SOFT_MASKED.search(text))
        or 0 < len(last) < len(before) >= _WIDE
        or len(following) >= _WIDE
    )


def _refuse(path: File, first_line: int, match: re.Match[bytes] | None, problem: str) -> None:
    """Raises at the line on which `match` ends, if there is one. `problem` may quote that line."""
    if match:
        text, start = match.string, match.string.rfind(b"\n", 0, match.end()) + 1
        quoted = text[start : start + 40].partition(b"\n")[0].decode(errors="replace")
        raise LineError(path, first_line + text.count(b"\n", 0, start), problem.format(quoted))


def _pass_preamble(path: File, chunks: Iterator[bytes]) -> tuple[int, bytes]:
    """The first header's line, and the rest of the chunk from there."""
    text, header = b"", None
    while not header and len(text) <= _LONGEST_PREAMBLE and (chunk := next(chunks, b"")):
        text += chunk
        header = _FIRST_HEADER.search(text)
    preamble = text[: header.start()] if header else text
    if re.match(rb"\s*@.*\n.*\n\+", preamble):
        raise InputError(f"{path} is FASTQ, not FASTA. Leave data.format unset.")
    _refuse(path, 1, _HIDDEN_HEADER.search(preamble), _IS_HIDDEN)
    bare = "a sequence has no header. Put a line like '>name' above it, or ';' before a title."
    _refuse(path, 1, _BARE_SEQUENCE.search(preamble), bare)
    if not header:
        raise InputError(
            f"{path} has no FASTA records: it opens with {text[:30].decode(errors='replace')!r}. "
            "Each must open with a line like '>name', the first within 1 MiB."
        )
    return 1 + preamble.count(b"\n"), text[header.end() - 1 :]
