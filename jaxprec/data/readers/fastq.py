"""The FASTQ reader. Qualities are checked for their length, and dropped."""

from collections.abc import Iterator

from jaxprec.data.readers.fasta import LONGEST_HEADER, clean_letters
from jaxprec.data.readers.remote import File
from jaxprec.data.readers.text import LineError, Texts, whole_lines

_BLOCK = 1 << 18
_PADDING = b" \t\f\x1a\xc2\xa0"
Lines = Iterator[tuple[int, bytes]]


def parse_fastq(path: File, chunks: Iterator[bytes]) -> Iterator[Texts]:
    """A record's sequence and qualities may be wrapped."""
    lines = _lines(path, chunks)
    sequences, headers, size = [], [], 0
    for number, header in lines:
        if header[0] in b";#":
            continue
        if not header.startswith(b"@"):
            raise LineError(
                path,
                number,
                f"a FASTQ record opens with '@', not {header[:30].decode(errors='replace')!r}. "
                "Remove the line, or check that the record above has one quality for each letter.",
            )
        sequences.append(_read_sequence(path, lines, number))
        headers.append(header[1:])
        if (size := size + len(header) + len(sequences[-1])) >= _BLOCK:
            yield Texts(sequences, False, headers)
            sequences, headers, size = [], [], 0
    yield Texts(sequences, False, headers)


def _lines(path: File, chunks: Iterator[bytes]) -> Lines:
    """Those that are not blank."""
    for first, text in whole_lines(path, chunks, LONGEST_HEADER, "Give such sequences as FASTA."):
        for number, line in enumerate(text.split(b"\n"), first):
            # A header's last letter may end in a byte of a no-break space.
            if bare := line.strip(_PADDING):
                yield number, bare if line.isascii() else line.lstrip(_PADDING)


def _read_sequence(path: File, lines: Lines, header_line: int) -> bytes:
    pieces = []
    for number, line in lines:
        if line.startswith(b"+"):
            break
        if line.startswith(b"@"):
            raise LineError(path, header_line, "this record has no '+' line. Mend or remove it.")
        pieces.append(line if line.isalpha() else clean_letters(path, line, number))
    else:
        raise LineError(path, header_line, "the file ends within this record. Get a new copy.")
    sequence, qualities = b"".join(pieces), 0
    while qualities < len(sequence) and (found := next(lines, None)):
        qualities += len(found[1].rstrip(_PADDING))
    if qualities != len(sequence):
        raise LineError(
            path,
            header_line,
            f"this record's qualities are not as many as its {len(sequence):,} letters. "
            "Mend or remove it, or get a new copy if the file is cut off.",
        )
    return sequence
