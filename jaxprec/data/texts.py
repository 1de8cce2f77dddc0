"""What every reader yields, and how long documents are cut for a tokenizer."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxprec.data.chunks import start_of_character

_LONGEST_PIECE = 1 << 18
_SEARCHED = 1 << 12
# Subword tokenizers merge nothing across the start of a word, and little across that of a line.
_SEAMS = re.compile(rb"( )(?<=\S )(?=\S)"), re.compile(rb"\n(?<=\S\n)(\S)")


@dataclasses.dataclass
class Texts:
    """Neighbouring documents, in UTF-8 or as the bytes of their ids.

    Attributes:
      continues: Whether the first text is more of the document before.
      headers: Those of the FASTA or FASTQ records that open here.
    """

    texts: list[bytes]
    continues: bool = False
    headers: Iterable[bytes] = ()

    @functools.cached_property
    def joined(self) -> bytes:
        return b"".join(self.texts)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """A reader that knows them may set them."""
        return np.fromiter(map(len, self.texts), np.int64, len(self.texts))


def cut_evenly(blocks: Iterable[Texts]) -> Iterator[Texts]:
    """Short documents whole, and long ones in pieces that depend on their content alone.

    A tokenizer then gives the same ids however the file was saved, and in bounded memory.
    """
    held, continues = b"", False
    for block in filter(lambda block: block.texts, blocks):
        texts = (
            [held + block.texts[0], *block.texts[1:]] if block.continues else [held, *block.texts]
        )
        if max(map(len, texts)) > _LONGEST_PIECE + _SEARCHED:
            short: list[bytes] = []
            for text in texts:
                *pieces, rest = _pieces(text)
                for piece in pieces:
                    yield Texts([*short, piece], continues)
                    short, continues = [], True
                short.append(rest)
            texts = short
        held = texts.pop()
        if texts:
            yield Texts(texts, continues)
            continues = False
    yield Texts([held], continues)


def _pieces(text: bytes) -> Iterator[bytes]:
    start = 0
    while len(text) - start > _LONGEST_PIECE + _SEARCHED:
        at = start + _LONGEST_PIECE
        seam = next(filter(None, (s.search(text, at, at + _SEARCHED) for s in _SEAMS)), None)
        end = seam.start(1) if seam else start_of_character(text, at)
        yield text[start:end]
        start = end
    yield text[start:]
